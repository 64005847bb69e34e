"""Executors, which run the jobs of a run in worker processes or serially."""
