"""Curves and tables from runs. Private: the public names are in `asyncrl`."""
