"""The base class of env batches: building envs, setting their attributes, and replacing those that fail."""

import contextlib
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncrl.core.seeds import derive_seed
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.outputs import set_attributes
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.wrappers import adapt
from asyncrl.system.heartbeat import beat

_RETRY_SEC = 0.5

Results = Counter[tuple[str, str, float]]
"""Game counts by (player, opponent, outcome), where the outcome is 1, 0.5 or 0."""


class EnvBatch(ABC):
    """Steps the envs of one shard. Each policy in the shard has a `PolicyAgents`, with separate timesteps.

    An instance is one env, or one vector env of `width` envs. An instance that raises, or returns a value outside its
    spaces, is reported to `on_fault` and then rebuilt. Its failed step and unfinished episodes are dropped. To give up,
    `on_fault` raises.
    """

    waited: np.ndarray | None = None
    """Which envs waited for the others in the last step. None if this batch's envs never wait."""

    def __init__(
        self, env_spec: EnvSpec, indices: range, width: int, seed: int, on_fault: Callable[[str], None]
    ) -> None:
        self._env_spec, self._indices, self._width = env_spec, indices, width
        self._seed, self._on_fault = seed, on_fault
        self._rebuild_counts = [0] * (len(indices) // width)
        self._instances: list[Any] = []
        self._attributes: dict[str, Any] = {}
        try:
            for i in range(len(self._rebuild_counts)):
                self._instances.append(self._build(i))
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def reset_groups(self, timesteps: Sequence[Timestep]) -> None:
        """Start every env's first episode. `timesteps` has one timestep per policy group."""

    @abstractmethod
    def step_groups(self, timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]) -> None:
        """Take the actions in `timesteps`. Write the results there, and the next policy inputs in `next_timesteps`."""

    @abstractmethod
    def set_shaping(self, group: int, shaping: Mapping[str, float]) -> None:
        """Set the `reward_shaping` of one policy group's agents."""

    def take_results(self) -> Results:
        """The results of the games between different players that have ended since the last call."""
        return Results()

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set attributes on every env, including envs that are rebuilt later."""
        self._attributes |= attributes
        for instance in self._instances:
            set_attributes(instance, attributes)

    def close(self, on_closed: Callable[[range, str | None], None] = lambda *_: None) -> None:
        """Close the instances, last first. `on_closed` gets each one's env indices, and the error if it raised one."""
        while self._instances:
            beat()
            error = None
            try:
                self._instances.pop().close()
            except Exception as raised:  # one env that cannot close must not keep the others open
                error = repr(raised)
            on_closed(self._env_indices(len(self._instances)), error)

    def _env_indices(self, i: int) -> range:
        return self._indices[i * self._width :][: self._width]

    def _build(self, i: int) -> Any:
        beat()
        if self._env_spec.native:
            return adapt(self._env_spec.native(self._width))
        return self._env_spec.build(self._indices[i * self._width] // self._width, self._instance_seed(i))

    def _replace(self, i: int, cause: str, start: Callable[[int], None]) -> None:
        """Rebuild instance `i`, retrying until it works. `start(seed)` resets the new instance."""
        envs = self._env_indices(i)
        name = f"env {envs[0]}" if len(envs) == 1 else f"the vector env of envs {envs[0]} to {envs[-1]}"
        while True:
            self._on_fault(f"{name} broke: {cause.rstrip()}")
            with contextlib.suppress(Exception):
                self._instances[i].close()
            self._rebuild_counts[i] += 1
            try:
                self._instances[i] = self._build(i)
                set_attributes(self._instances[i], self._attributes)
                beat()
                start(self._instance_seed(i))
                return
            except Exception:
                cause = traceback.format_exc()
                time.sleep(_RETRY_SEC)

    def _instance_seed(self, i: int) -> int:
        return derive_seed(self._seed, "env", self._indices[i * self._width], self._rebuild_counts[i])
