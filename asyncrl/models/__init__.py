"""Networks: encoder, core and heads. Private: the public names are in `asyncrl`."""
