"""Tasks, and the vector interface that steps them. Private: the public names are in `asyncrl`."""
