"""The trajectory format: named fields of shape [T+1, B, ...], for T+1 timesteps and B agents.

- Timestep T is the next trajectory's timestep 0. It is only bootstrapped from, and has no loss.
- Recurrent state is reset on entering a `first` timestep, and nowhere else.
- A timestep that is not `valid` has no loss, is not a step and stops every trace.
- A truncated episode is followed by an invalid timestep that holds its final observation, so its last step bootstraps
  from the next timestep like any other. Termination needs no extra timestep, so a lost Atari life can be `terminated`.
- When an env fails, the last timestep that was filled becomes the invalid final one.

`STATE` has no time axis: it is the [B, S] recurrent state from before timestep 0.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.core.spaces import MASK, Spaces

STATE = "state"
ENV = "env"
"""The field with each agent's index among all the agents of its policy."""


class FieldSpec(NamedTuple):
    shape: tuple[int, ...] = ()
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def input_fields(spaces: Spaces) -> dict[str, FieldSpec]:
    """The fields of a timestep that are filled before the policy acts."""
    fields = {leaf.name: FieldSpec(leaf.shape, leaf.dtype) for leaf in spaces.obs_leaves}
    fields |= {f"info/{key}": FieldSpec(shape) for key, shape in spaces.info_shapes.items()}
    if spaces.masked:
        fields[MASK] = FieldSpec((sum(spaces.action_choices),), "bool")
    return fields | {
        ENV: FieldSpec((), "int32"),
        "first": FieldSpec((), "bool"),
        "prev_action": FieldSpec((spaces.action_size,)),
        "prev_reward": FieldSpec((), spaces.reward_dtype),
    }


def step_fields(spaces: Spaces, info_keys: tuple[str, ...] = ()) -> dict[str, FieldSpec]:
    """All fields of a timestep, except those that an algorithm adds."""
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


def empty_timestep(fields: Mapping[str, FieldSpec], width: int) -> dict[str, np.ndarray]:
    return {name: np.zeros((width, *spec.shape), spec.dtype) for name, spec in fields.items()}
