"""Doom envs, on ViZDoom."""
