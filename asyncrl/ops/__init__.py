"""The maths, as pure functions of tensors. Private: the public names are in `asyncrl`."""
