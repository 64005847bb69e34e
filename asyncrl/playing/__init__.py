"""Using a trained policy: acting, scoring and watching. Private: the public names are in `asyncrl`."""
