"""Tensor envs: batches of envs that live on a device, and take and return torch tensors."""
