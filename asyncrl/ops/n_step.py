"""n-step returns, in NumPy, since the replay needs them to know which rows to fetch."""

import numpy as np


def n_step(
    rewards: np.ndarray, terminated: np.ndarray, valid: np.ndarray, length: int, n: int, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the first `length` of [T, B] rows: the discounted reward, the bootstrap's discount, and its row (at most T).

    A return covers `n` steps, or stops sooner: after a termination, before an invalid row, or at row T.
    """
    starts = np.arange(length)[:, None]
    if n == 1:
        valid = valid[:length]
        return rewards[:length] * valid, rewards.dtype.type(gamma) * ~terminated[:length], starts + valid
    rows = np.arange(n)[:, None] + starts.T
    inside = rows < len(rewards)
    rows = np.where(inside, rows, 0)
    ends, taken = terminated[rows], valid[rows] & inside[..., None]  # [n, length, B]
    taken[1:] &= ~ends[:-1]
    taken = np.logical_and.accumulate(taken)
    powers, count = (gamma ** np.arange(n + 1)).astype(rewards.dtype), taken.sum(axis=0)
    total = (powers[:n, None, None] * rewards[rows] * taken).sum(axis=0)
    return total, powers[count] * ~(ends & taken).any(axis=0), starts + count
