"""The algorithms, which know nothing of processes. Private: the public names are in `asyncrl`."""
