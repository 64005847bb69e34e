"""Doom tasks."""
