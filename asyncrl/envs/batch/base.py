"""The envs of a group: building them, setting their attributes, and replacing those that break."""

import contextlib
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncrl.core.seeds import derive_seed
from asyncrl.envs.batch.step_writer import Row
from asyncrl.envs.outputs import set_attributes
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.wrappers import adapt
from asyncrl.system.heartbeat import beat

_RETRY_SEC = 0.5

Results = Counter[tuple[str, str, float]]
"""How often one player got 1, 0.5 or 0 against another."""


class EnvBatch(ABC):
    """A member is one env, or a vector env of `width`. Each policy in the group has a part, with its own rows.

    A member that raises, or gives a value that its spaces forbid, is reported to `on_fault` and then rebuilt.
    Its broken step and unfinished episodes are dropped. To give up, `on_fault` raises.
    """

    waited: np.ndarray | None = None
    """In a group whose envs can wait for one another, those that did so in the last step."""

    def __init__(
        self, env_spec: EnvSpec, indices: range, width: int, seed: int, on_fault: Callable[[str], None]
    ) -> None:
        self._env_spec, self._indices, self._width, self._seed, self._on_fault = (
            env_spec,
            indices,
            width,
            seed,
            on_fault,
        )
        self._builds = [0] * (len(indices) // width)
        self._members: list[Any] = []
        self._attributes: dict[str, Any] = {}
        try:
            for i in range(len(self._builds)):
                self._members.append(self._build(i))
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def reset_parts(self, rows: Sequence[Row]) -> None:
        """Start every env's first episode, in `rows`."""

    @abstractmethod
    def step_parts(self, rows: Sequence[Row], next_rows: Sequence[Row]) -> None:
        """Take the actions in `rows`. What came of them goes there, and what the policies see next in `next_rows`."""

    @abstractmethod
    def set_shaping(self, part: int, shaping: Mapping[str, float]) -> None:
        """The `reward_shaping` of that part's agents."""

    def take_results(self) -> Results:
        """Of the games between different players that have ended since the last call."""
        return Results()

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Of every env, and of those that are rebuilt later."""
        self._attributes |= attributes
        for member in self._members:
            set_attributes(member, attributes)

    def close(self, on_closed: Callable[[range, str | None], None] = lambda *_: None) -> None:
        """From the last to the first. `on_closed` gets each member's envs, and the error if it raised one."""
        while self._members:
            beat()
            error = None
            try:
                self._members.pop().close()
            except Exception as raised:  # one env that cannot close must not keep the others open
                error = repr(raised)
            on_closed(self._envs_of(len(self._members)), error)

    def _envs_of(self, i: int) -> range:
        return self._indices[i * self._width :][: self._width]

    def _build(self, i: int) -> Any:
        beat()
        if self._env_spec.native:
            return adapt(self._env_spec.native(self._width))
        return self._env_spec.build(self._indices[i * self._width] // self._width, self._member_seed(i))

    def _replace(self, i: int, cause: str, start: Callable[[int], None]) -> None:
        """`start` resets the new one, from a seed."""
        envs = self._envs_of(i)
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
                start(self._member_seed(i))
                return
            except Exception:
                cause = traceback.format_exc()
                time.sleep(_RETRY_SEC)

    def _member_seed(self, i: int) -> int:
        return derive_seed(self._seed, "env", self._indices[i * self._width], self._builds[i])
