"""The one trajectory format: named columns of shape [T+1, B, ...], a row for each step and B agents.

- Row T is the next trajectory's row 0. It is there to bootstrap from, and has no loss.
- Recurrent state clears on entering a `first` row, and nowhere else.
- A row that is not `valid` has no loss, is not a step and stops every trace.
- A truncated episode is followed by an invalid row that holds its final observation, so its last step bootstraps
  from the next row like any other. A `terminated` row needs no such row, so a lost life can be one.
- Where an env breaks, the last row that was filled becomes the invalid final one.

Beside the rows, `STATE` is the [B, S] recurrent state from before row 0.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.core.spaces import MASK, Spaces

STATE = "state"
ENV = "env"
"""The column with each agent's number among all that its policy plays."""


class FieldSpec(NamedTuple):
    shape: tuple[int, ...] = ()
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def input_fields(spaces: Spaces) -> dict[str, FieldSpec]:
    """What a row holds before the policy acts."""
    columns = {leaf.name: FieldSpec(leaf.shape, leaf.dtype) for leaf in spaces.obs_leaves}
    if spaces.masked:
        columns[MASK] = FieldSpec((sum(spaces.action_choices),), "bool")
    return columns | {
        ENV: FieldSpec((), "int32"),
        "first": FieldSpec((), "bool"),
        "prev_action": FieldSpec((spaces.action_size,)),
        "prev_reward": FieldSpec((), spaces.reward_dtype),
    }


def step_fields(spaces: Spaces, info_keys: tuple[str, ...] = ()) -> dict[str, FieldSpec]:
    """A whole row, but for the columns that an algorithm adds."""
    return input_fields(spaces) | {
        "action": FieldSpec((spaces.action_size,)),
        "policy_version": FieldSpec((), "int64"),
        "reward": FieldSpec((), spaces.reward_dtype),
        "valid": FieldSpec((), "bool"),
        "terminated": FieldSpec((), "bool"),
        # Totals of the episode that this step ended. The length is 0 where none ended.
        "episode_length": FieldSpec((), "int32"),
        "episode_score": FieldSpec((), "float64"),
        "episode_return": FieldSpec((), "float64"),
        **{f"episode_info/{key}": FieldSpec((), "float64") for key in info_keys},
    }


def agents_of(trajectory: Mapping[str, np.ndarray], span: slice) -> dict[str, np.ndarray]:
    return {name: x[span] if name == STATE else x[:, span] for name, x in trajectory.items()}


def empty_timestep(columns: Mapping[str, FieldSpec], width: int) -> dict[str, np.ndarray]:
    return {name: np.zeros((width, *column.shape), column.dtype) for name, column in columns.items()}
