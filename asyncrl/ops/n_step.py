"""n-step returns, in NumPy, since the replay needs them to know which timesteps to fetch."""

import numpy as np


def n_step(
    rewards: np.ndarray, terminated: np.ndarray, valid: np.ndarray, length: int, n: int, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the discounted reward, the bootstrap discount and the bootstrap timestep, each [length, B].

    The inputs are [T, B]. A return covers `n` steps, or stops sooner: after a termination, before an invalid timestep,
    or at timestep T.
    """
    starts = np.arange(length)[:, None]
    if n == 1:
        valid = valid[:length]
        return rewards[:length] * valid, rewards.dtype.type(gamma) * ~terminated[:length], starts + valid
    timesteps = np.arange(n)[:, None] + starts.T
    inside = timesteps < len(rewards)
    timesteps = np.where(inside, timesteps, 0)
    ends, taken = terminated[timesteps], valid[timesteps] & inside[..., None]  # [n, length, B]
    taken[1:] &= ~ends[:-1]
    taken = np.logical_and.accumulate(taken)
    powers, count = (gamma ** np.arange(n + 1)).astype(rewards.dtype), taken.sum(axis=0)
    returns = (powers[:n, None, None] * rewards[timesteps] * taken).sum(axis=0)
    return returns, powers[count] * ~(ends & taken).any(axis=0), starts + count
