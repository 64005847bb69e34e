"""The commands, and the code that they share. Private: the public names are in `asyncrl`."""
