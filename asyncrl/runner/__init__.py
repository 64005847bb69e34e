"""Planning, placing, watching and stopping a run. Private: the public names are in `asyncrl`."""
