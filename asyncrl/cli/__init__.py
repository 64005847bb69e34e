"""What the commands share. Private: the public names are in `asyncrl`."""
