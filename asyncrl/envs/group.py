"""The one vector interface: a group of envs that fills trajectory rows, as `asyncrl.trajectory` lays them out."""

import contextlib
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asyncrl.envs.task import Task
from asyncrl.envs.values import set_attributes
from asyncrl.pulse import beat
from asyncrl.seeds import derive_seed
from asyncrl.spaces import BadValue, Spaces
from asyncrl.trajectory import ENV

_RETRY_SEC = 0.5

Row = dict[str, np.ndarray]
"""One row of a trajectory: for each column, an array with an entry for each env."""


class EnvGroup(ABC):
    """Steps its members in turn. A member is one env, or a vector env of `width`.

    A member that raises, or gives a value that its spaces forbid, is reported to `on_fault` and then rebuilt.
    Its broken step and unfinished episodes are dropped. To give up, `on_fault` raises.
    """

    def __init__(
        self,
        task: Task,
        spaces: Spaces,
        indices: range,
        width: int,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float,
    ) -> None:
        self._task, self._spaces, self._indices, self._width, self._seed = task, spaces, indices, width, seed
        self._on_fault, self._reward_scale = on_fault, reward_scale
        self._spans = [slice(start, start + width) for start in range(0, len(indices), width)]
        self._builds = [0] * len(self._spans)
        self._infos = {key: np.full(len(indices), np.nan) for key in task.info_keys}
        self._members: list[Any] = []
        self._attributes: Mapping[str, Any] = {}
        try:
            for i in range(len(self._spans)):
                self._members.append(self._build(i))
        except BaseException:
            self.close()
            raise

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Of every env, and of those that are rebuilt later."""
        self._attributes = attributes
        for member in self._members:
            set_attributes(member, attributes)

    def reset(self, row: Row) -> None:
        """Start every env's first episode, in `row`."""
        row[ENV][:] = self._indices
        row["prev_action"][:] = 0
        row["prev_reward"][:] = 0
        for i in range(len(self._members)):
            beat()
            self._start(i, row, self._member_seed(i))
        for env, problem in self._spaces.bad_rows(row).items():
            raise BadValue(f"env {self._indices[env]}: {problem}")

    def step(self, row: Row, next_row: Row) -> None:
        """Take `row["action"]`. What came of it goes in `row`, and what the policy sees next in `next_row`."""
        actions = self._decode(row["action"])
        row["reward"][:] = 0
        row["valid"][:] = True
        row["terminated"][:] = False
        row["episode_length"][:] = 0
        next_row["first"][:] = False
        next_row[ENV][:] = row[ENV]
        for i, cause in self._step_members(actions, row, next_row).items():
            self._rebuild(i, cause, row, next_row)
        while problems := self._spaces.bad_rows(next_row):
            for i, problem in {env // self._width: problem for env, problem in problems.items()}.items():
                self._rebuild(i, problem, row, next_row)
        for key, latest in self._infos.items():
            row[f"episode_info/{key}"][:] = latest
            latest[row["episode_length"] > 0] = np.nan
        if self._reward_scale != 1:
            row["reward"] *= self._reward_scale
        going_on = ~next_row["first"]
        np.multiply(row["action"], going_on[:, None], out=next_row["prev_action"])
        np.multiply(row["reward"], going_on, out=next_row["prev_reward"])

    def close(self) -> None:
        while self._members:
            beat()
            with contextlib.suppress(Exception):  # one env that cannot close must not keep the others open
                self._members.pop().close()

    @abstractmethod
    def _decode(self, actions: np.ndarray) -> list[Any]:
        """What each member's `step` takes."""

    @abstractmethod
    def _start(self, i: int, row: Row, seed: int) -> None:
        """Reset a member, and show its first observations in `row`."""

    @abstractmethod
    def _step_members(self, actions: list[Any], row: Row, next_row: Row) -> dict[int, str]:
        """Step each, with a beat before it. The result has the traceback of each one that raised."""

    def _build(self, i: int) -> Any:
        beat()
        if self._task.native:
            return self._task.native(self._width)
        return self._task.build(self._indices[i * self._width] // self._width, self._member_seed(i))

    def _rebuild(self, i: int, cause: str, row: Row, next_row: Row) -> None:
        span = self._spans[i]
        for column in ("valid", "terminated", "reward", "episode_length"):
            row[column][span] = 0
        for latest in self._infos.values():
            latest[span] = np.nan
        envs = self._indices[span]
        name = f"env {envs[0]}" if len(envs) == 1 else f"the vector env of envs {envs[0]} to {envs[-1]}"
        while True:
            self._on_fault(f"{name} broke: {cause.rstrip()}")
            with contextlib.suppress(Exception):
                self._members[i].close()
            self._builds[i] += 1
            try:
                self._members[i] = self._build(i)
                set_attributes(self._members[i], self._attributes)
                beat()
                self._start(i, next_row, self._member_seed(i))
                return
            except Exception:
                cause = traceback.format_exc()
                time.sleep(_RETRY_SEC)

    def _member_seed(self, i: int) -> int:
        return derive_seed(self._seed, "env", self._indices[i * self._width], self._builds[i])
