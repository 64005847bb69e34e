"""The base class for batches of single-agent envs, which fill timesteps as `asyncrl.core.trajectory` lays them out."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncrl.core.spaces import BadValue, Spaces
from asyncrl.envs.batch.base import EnvBatch
from asyncrl.envs.batch.step_writer import StepWriter, Timestep
from asyncrl.envs.outputs import SHAPING
from asyncrl.envs.spec import EnvSpec
from asyncrl.system.heartbeat import beat


class SingleAgentBatch(EnvBatch):
    """Steps its instances in turn. One policy controls all the envs, which are its agents `agent_indices`."""

    def __init__(
        self,
        env_spec: EnvSpec,
        spaces: Spaces,
        indices: range,
        agent_indices: range,
        width: int,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float,
    ) -> None:
        self._spaces, self._reward_scale = spaces, reward_scale
        self._writer = StepWriter(agent_indices, env_spec.info_keys, reward_scale)
        self._spans = [slice(start, start + width) for start in range(0, len(indices), width)]
        super().__init__(env_spec, indices, width, seed, on_fault)

    def reset_groups(self, timesteps: Sequence[Timestep]) -> None:
        self.reset(timesteps[0])

    def step_groups(self, timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]) -> None:
        self.step(timesteps[0], next_timesteps[0])

    def set_shaping(self, group: int, shaping: Mapping[str, float]) -> None:
        self.set_attributes({SHAPING: dict(shaping)})

    def reset(self, timestep: Timestep) -> None:
        self._writer.begin(timestep)
        for i in range(len(self._instances)):
            beat()
            self._start(i, timestep, self._instance_seed(i))
        for env, problem in self._spaces.invalid_observations(timestep).items():
            raise BadValue(f"env {self._indices[env]}: {problem}")

    def step(self, timestep: Timestep, next_timestep: Timestep) -> None:
        actions = self._decode(timestep["action"])
        self._writer.before_step(timestep, next_timestep)
        for i, cause in self._step_instances(actions, timestep, next_timestep).items():
            self._rebuild(i, cause, timestep, next_timestep)
        while problems := self._spaces.invalid_observations(next_timestep):
            for i, problem in {env // self._width: problem for env, problem in problems.items()}.items():
                self._rebuild(i, problem, timestep, next_timestep)
        self._writer.after_step(timestep, next_timestep)

    @abstractmethod
    def _decode(self, actions: np.ndarray) -> list[Any]:
        """The argument for each instance's `step`."""

    @abstractmethod
    def _start(self, i: int, timestep: Timestep, seed: int) -> None:
        """Reset an instance, and write its first observations to `timestep`."""

    @abstractmethod
    def _step_instances(self, actions: list[Any], timestep: Timestep, next_timestep: Timestep) -> dict[int, str]:
        """Step each instance, after a heartbeat. Returns the traceback of each one that raised."""

    def _rebuild(self, i: int, cause: str, timestep: Timestep, next_timestep: Timestep) -> None:
        self._writer.drop(timestep, self._spans[i])
        self._replace(i, cause, lambda seed: self._start(i, next_timestep, seed))
