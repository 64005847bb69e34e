"""Env specs, built-in envs and env batches. Private: the public names are in `asyncrl`."""
