"""Planning, launching, supervising and stopping a run. Private: the public names are in `asyncrl`."""
