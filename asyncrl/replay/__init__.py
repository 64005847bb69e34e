"""The replay: rows, priorities and their files. Private: the public names are in `asyncrl`."""
