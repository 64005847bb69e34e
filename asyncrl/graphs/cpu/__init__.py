"""The CPU's counterpart of a CUDA graph: a tape, lowered to C kernels over fixed buffers."""
