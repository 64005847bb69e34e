"""Running a grid of settings and seeds. Private: the public names are in `asyncrl`."""
