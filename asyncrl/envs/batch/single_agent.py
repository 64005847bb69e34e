"""A group of envs with one agent each, which fills trajectory rows as `asyncrl.core.trajectory` lays them out."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncrl.core.spaces import BadValue, Spaces
from asyncrl.envs.batch.base import EnvBatch
from asyncrl.envs.batch.step_writer import Row, StepWriter
from asyncrl.envs.outputs import SHAPING
from asyncrl.envs.spec import EnvSpec
from asyncrl.system.heartbeat import beat


class SingleAgentBatch(EnvBatch):
    """Steps its members in turn. One policy plays them all, and knows them as `ids`."""

    def __init__(
        self,
        env_spec: EnvSpec,
        spaces: Spaces,
        indices: range,
        ids: range,
        width: int,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float,
    ) -> None:
        self._spaces, self._reward_scale = spaces, reward_scale
        self._keeper = StepWriter(ids, env_spec.info_keys, reward_scale)
        self._spans = [slice(start, start + width) for start in range(0, len(indices), width)]
        super().__init__(env_spec, indices, width, seed, on_fault)

    def reset_parts(self, rows: Sequence[Row]) -> None:
        self.reset(rows[0])

    def step_parts(self, rows: Sequence[Row], next_rows: Sequence[Row]) -> None:
        self.step(rows[0], next_rows[0])

    def set_shaping(self, part: int, shaping: Mapping[str, float]) -> None:
        self.set_attributes({SHAPING: dict(shaping)})

    def reset(self, row: Row) -> None:
        self._keeper.begin(row)
        for i in range(len(self._members)):
            beat()
            self._start(i, row, self._member_seed(i))
        for env, problem in self._spaces.bad_rows(row).items():
            raise BadValue(f"env {self._indices[env]}: {problem}")

    def step(self, row: Row, next_row: Row) -> None:
        actions = self._decode(row["action"])
        self._keeper.before_step(row, next_row)
        for i, cause in self._step_members(actions, row, next_row).items():
            self._rebuild(i, cause, row, next_row)
        while problems := self._spaces.bad_rows(next_row):
            for i, problem in {env // self._width: problem for env, problem in problems.items()}.items():
                self._rebuild(i, problem, row, next_row)
        self._keeper.after_step(row, next_row)

    @abstractmethod
    def _decode(self, actions: np.ndarray) -> list[Any]:
        """What each member's `step` takes."""

    @abstractmethod
    def _start(self, i: int, row: Row, seed: int) -> None:
        """Reset a member, and show its first observations in `row`."""

    @abstractmethod
    def _step_members(self, actions: list[Any], row: Row, next_row: Row) -> dict[int, str]:
        """Step each, with a beat before it. The result has the traceback of each one that raised."""

    def _rebuild(self, i: int, cause: str, row: Row, next_row: Row) -> None:
        self._keeper.drop(row, self._spans[i])
        self._replace(i, cause, lambda seed: self._start(i, next_row, seed))
