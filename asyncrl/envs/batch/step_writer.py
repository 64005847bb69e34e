"""Writing the trajectory fields that every env batch fills in the same way."""

from typing import Any

import numpy as np

from asyncrl.core.trajectory import ENV
from asyncrl.envs.outputs import read_info

Timestep = dict[str, np.ndarray]
"""One timestep of a trajectory: for each field, an array with an entry for each agent."""


class StepWriter:
    """Writes for one policy group. `agent_indices` are its agents' indices among all the agents of the policy."""

    def __init__(self, agent_indices: range, info_keys: tuple[str, ...], reward_scale: float) -> None:
        self._agent_indices, self._reward_scale = agent_indices, reward_scale
        self._infos = {key: np.full(len(agent_indices), np.nan) for key in info_keys}

    def begin(self, timestep: Timestep) -> None:
        timestep[ENV][:] = self._agent_indices
        timestep["prev_action"][:] = 0
        timestep["prev_reward"][:] = 0

    def before_step(self, timestep: Timestep, next_timestep: Timestep) -> None:
        timestep["reward"][:] = 0
        timestep["valid"][:] = True
        timestep["terminated"][:] = False
        timestep["episode_length"][:] = 0
        next_timestep["first"][:] = False
        next_timestep[ENV][:] = timestep[ENV]

    def record_info(self, agent: int, info: Any) -> None:
        for key, latest in self._infos.items():
            if (value := read_info(info, key)) is not None:
                latest[agent] = value

    def write_episode_infos(self, timestep: Timestep, agent: int) -> None:
        """For agents that do not step together: what `after_step` writes for one whose episode has ended."""
        for key, latest in self._infos.items():
            timestep[f"episode_info/{key}"][agent], latest[agent] = latest[agent], np.nan

    def drop(self, timestep: Timestep, agents: slice | int) -> None:
        """Invalidate the timestep of agents whose step failed."""
        for name in ("valid", "terminated", "reward", "episode_length"):
            timestep[name][agents] = 0
        for latest in self._infos.values():
            latest[agents] = np.nan

    def after_step(self, timestep: Timestep, next_timestep: Timestep) -> None:
        for key, latest in self._infos.items():
            timestep[f"episode_info/{key}"][:] = latest
            latest[timestep["episode_length"] > 0] = np.nan
        if self._reward_scale != 1:
            timestep["reward"] *= self._reward_scale
        continuing = ~next_timestep["first"]
        np.multiply(timestep["action"], continuing[:, None], out=next_timestep["prev_action"])
        np.multiply(timestep["reward"], continuing, out=next_timestep["prev_reward"])
