"""Processes, cores, memory, signals and files."""
