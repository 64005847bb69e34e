"""Env batches, which step several envs and write their timesteps into a trajectory."""
