"""Runs a function of tensors without its Python: as a CUDA graph on a GPU, and as a fused program on a CPU."""
