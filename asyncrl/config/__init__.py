"""Typed settings, presets and checks. Private: the public names are in `asyncrl`."""
