"""The replay buffer: storage, priorities and saving. Private: the public names are in `asyncrl`."""
