"""A run's folder: settings, checkpoints and metrics. Private: the public names are in `asyncrl`."""
