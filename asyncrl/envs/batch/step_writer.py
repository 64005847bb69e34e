"""The columns that every kind of group fills in the same way."""

from typing import Any

import numpy as np

from asyncrl.core.trajectory import ENV
from asyncrl.envs.outputs import read_info

Row = dict[str, np.ndarray]
"""One row of a trajectory: for each column, an array with an entry for each agent."""


class StepWriter:
    """For the agents of one policy in one group. `ids` are their numbers among all of that policy's."""

    def __init__(self, ids: range, info_keys: tuple[str, ...], reward_scale: float) -> None:
        self._ids, self._reward_scale = ids, reward_scale
        self._infos = {key: np.full(len(ids), np.nan) for key in info_keys}

    def begin(self, row: Row) -> None:
        row[ENV][:] = self._ids
        row["prev_action"][:] = 0
        row["prev_reward"][:] = 0

    def before_step(self, row: Row, next_row: Row) -> None:
        row["reward"][:] = 0
        row["valid"][:] = True
        row["terminated"][:] = False
        row["episode_length"][:] = 0
        next_row["first"][:] = False
        next_row[ENV][:] = row[ENV]

    def note_info(self, column: int, info: Any) -> None:
        for key, latest in self._infos.items():
            if (value := read_info(info, key)) is not None:
                latest[column] = value

    def drop(self, row: Row, columns: slice | int) -> None:
        """Their step broke."""
        for name in ("valid", "terminated", "reward", "episode_length"):
            row[name][columns] = 0
        for latest in self._infos.values():
            latest[columns] = np.nan

    def after_step(self, row: Row, next_row: Row) -> None:
        for key, latest in self._infos.items():
            row[f"episode_info/{key}"][:] = latest
            latest[row["episode_length"] > 0] = np.nan
        if self._reward_scale != 1:
            row["reward"] *= self._reward_scale
        going_on = ~next_row["first"]
        np.multiply(row["action"], going_on[:, None], out=next_row["prev_action"])
        np.multiply(row["reward"], going_on, out=next_row["prev_reward"])
