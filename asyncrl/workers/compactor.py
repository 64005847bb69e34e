"""Whole trajectories from a group whose envs sometimes wait while another is shown its final observation.

The rows in which an env only waited are taken out of its column, so they cut no trace and its recurrent state never
sees an observation twice. The columns then fill at different rates, and what one is ahead by starts its next
trajectory. An env that would fall more than `_MOST_AHEAD` rows behind keeps its row of waiting, as an invalid one.
"""

from collections.abc import Mapping

import numpy as np

from asyncrl.core.trajectory import STATE
from asyncrl.envs.batch.step_writer import Row

_MOST_AHEAD = 8


class Compactor:
    """`trajectory` is one of the group's slots. `live_state` is the recurrent state that inference advances."""

    def __init__(self, trajectory: Mapping[str, np.ndarray], live_state: np.ndarray) -> None:
        self._rollout, self._live_state, self._state = len(trajectory["valid"]) - 1, live_state, live_state.copy()
        self._most_ahead = min(_MOST_AHEAD, self._rollout)
        shapes = {name: x if name == STATE else x[0] for name, x in trajectory.items()}
        length = self._rollout + self._most_ahead + 1
        self._rows = {name: np.zeros((length, *x.shape), x.dtype) for name, x in shapes.items()}
        self._envs, self._counts = np.arange(len(live_state)), np.zeros(len(live_state), int)

    @property
    def full(self) -> bool:
        return bool(self._counts.min() >= self._rollout)

    def add(self, row: Row, waited: np.ndarray) -> None:
        """Take the row that was just acted on."""
        self._write(row)
        self._counts += ~waited
        if waited.any():
            behind = self._counts.max() - self._counts
            # Between two episodes, an invalid row does no harm.
            kept = waited & (behind > np.where(row["first"], 0, self._most_ahead))
            self._counts += kept
            self._live_state[waited & ~kept] = self._state[waited & ~kept]
        self._state[:] = self._live_state

    def move_to(self, trajectory: Mapping[str, np.ndarray], next_inputs: Row) -> None:
        """Fill a slot. `next_inputs` is what the envs show now, which ends each column that is not ahead."""
        self._write(next_inputs)
        for name, rows in self._rows.items():
            trajectory[name][:] = rows[0] if name == STATE else rows[: self._rollout + 1]
            rows[: -self._rollout] = rows[self._rollout :]
        self._counts -= self._rollout

    def _write(self, row: Row) -> None:
        for name, values in (*row.items(), (STATE, self._state)):
            self._rows[name][self._counts, self._envs] = values
