"""Data sources, which turn trajectories into training batches."""
