"""The Python API for training: `run`, `Sampler` and `register_*`."""
