"""Reading the action masks of a batch of envs."""

from typing import Any

import numpy as np

from asyncrl.core.spaces import MASK, BadValue, Spaces


def read_masks(spaces: Spaces, masks: Any, acting: np.ndarray) -> np.ndarray:
    """[B, choices] of bool, from one mask per env, or from a tuple with a [B, ...] array for each action head.

    `acting` is [B] of bool. The other envs are at a final observation, so their masks may be missing or invalid.
    """
    count, choices = len(acting), spaces.action_choices
    if isinstance(masks, tuple) and all(isinstance(x, np.ndarray) and x.ndim > 1 and len(x) == count for x in masks):
        masks = np.concatenate([head.reshape(count, -1) for head in masks], axis=1)
    if not hasattr(masks, "__len__") or getattr(masks, "ndim", 1) == 0 or len(masks) != count:
        raise BadValue(f"{MASK} must have one mask for each of the {count} envs")
    if (rows := _as_numbers(masks)) is not None and rows.shape[1] == sum(choices):
        flat = rows > 0
        has_choice = np.logical_or.reduceat(flat, np.cumsum((0, *choices[:-1])), axis=1)
        unusual = acting & ~(has_choice.all(axis=1) & (rows >= 0).all(axis=1))
    else:
        flat, unusual = np.empty((count, sum(choices)), bool), np.ones(count, bool)
    for i in np.flatnonzero(unusual).tolist():
        flat[i] = spaces.read_mask(masks[i]) if acting[i] else spaces.read_final_mask(masks[i])
    return flat


def _as_numbers(masks: Any) -> np.ndarray | None:
    """The masks as one row of numbers each. None if some are missing, or have heads of different sizes."""
    try:
        rows = np.asarray(masks)
    except ValueError:
        return None
    return rows.reshape(len(rows), -1) if rows.dtype.kind in "biuf" else None
