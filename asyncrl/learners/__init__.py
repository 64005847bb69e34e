"""The update loop, and the torch code of each algorithm. Specs and defaults are in `algorithms/`."""
