"""What every other package shares: spaces, trajectories, seeds, errors, logging and plug-ins."""
