"""Builds full trajectories for a group whose envs sometimes wait while another env returns its final observation.

The timesteps in which an env only waited are dropped from its trajectory, so they cut no trace and its recurrent state
never sees an observation twice. The envs' trajectories then fill at different rates, and an env's surplus starts its
next trajectory. An env that would fall more than `_MAX_AHEAD` timesteps behind keeps the timestep, as an invalid one.
"""

from collections.abc import Mapping

import numpy as np

from asyncrl.core.trajectory import STATE
from asyncrl.envs.batch.step_writer import Timestep

_MAX_AHEAD = 8


class Compactor:
    """`trajectory` is one of the group's slots. `live_state` is the recurrent state that inference advances."""

    def __init__(self, trajectory: Mapping[str, np.ndarray], live_state: np.ndarray) -> None:
        self._rollout, self._live_state, self._state = len(trajectory["valid"]) - 1, live_state, live_state.copy()
        self._max_ahead = min(_MAX_AHEAD, self._rollout)
        shapes = {name: x if name == STATE else x[0] for name, x in trajectory.items()}
        length = self._rollout + self._max_ahead + 1
        self._buffers = {name: np.zeros((length, *x.shape), x.dtype) for name, x in shapes.items()}
        self._envs, self._counts = np.arange(len(live_state)), np.zeros(len(live_state), int)

    @property
    def full(self) -> bool:
        return bool(self._counts.min() >= self._rollout)

    def add(self, timestep: Timestep, waited: np.ndarray) -> None:
        """Append the timestep that was just acted on."""
        self._write(timestep)
        self._counts += ~waited
        if waited.any():
            behind = self._counts.max() - self._counts
            # Between two episodes, an invalid timestep does no harm.
            kept = waited & (behind > np.where(timestep["first"], 0, self._max_ahead))
            self._counts += kept
            self._live_state[waited & ~kept] = self._state[waited & ~kept]
        self._state[:] = self._live_state

    def move_to(self, trajectory: Mapping[str, np.ndarray], next_inputs: Timestep) -> None:
        """Fill a slot. `next_inputs` has the current observations, which end each trajectory with no surplus."""
        self._write(next_inputs)
        for name, buffer in self._buffers.items():
            trajectory[name][:] = buffer[0] if name == STATE else buffer[: self._rollout + 1]
            buffer[: -self._rollout] = buffer[self._rollout :]
        self._counts -= self._rollout

    def _write(self, timestep: Timestep) -> None:
        for name, values in (*timestep.items(), (STATE, self._state)):
            self._buffers[name][self._counts, self._envs] = values
