"""The vector interface: a group of envs that fills trajectory rows, as `asyncrl.trajectory` lays them out."""

import contextlib
import math
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from asyncrl.envs.task import Task
from asyncrl.seeds import derive_seed
from asyncrl.spaces import MASK, BadValue, Spaces

Row = dict[str, np.ndarray]
"""One row of a trajectory: for each column, an array with an entry for each env."""


class EnvGroup:
    """Steps ordinary Gymnasium envs in turn.

    An env that raises, or gives a value that its spaces forbid, is reported to `on_fault` and then rebuilt.
    Its broken step and unfinished episode are dropped. To give up, `on_fault` raises.
    """

    def __init__(
        self,
        task: Task,
        spaces: Spaces,
        indices: range,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float = 1.0,
    ) -> None:
        self._task, self._spaces, self._indices, self._seed = task, spaces, indices, seed
        self._on_fault, self._reward_scale = on_fault, reward_scale
        self._builds = [0] * len(indices)
        self._returns = [0.0] * len(indices)
        self._lengths = [0] * len(indices)
        self._showing_final = [False] * len(indices)
        self._envs: list[gymnasium.Env[Any, Any]] = []
        try:
            for i in range(len(indices)):
                self._envs.append(task.make(indices[i], self._env_seed(i)))
        except BaseException:
            self.close()
            raise

    def reset(self, row: Row) -> None:
        """Start every env's first episode, in `row`."""
        row["prev_action"][:] = 0
        row["prev_reward"][:] = 0
        for i in range(len(self._envs)):
            self._begin_episode(i, row, self._env_seed(i))
        for i, problem in self._spaces.bad_rows(row).items():
            raise BadValue(f"env {self._indices[i]}: {problem}")

    def step(self, row: Row, next_row: Row) -> None:
        """Take `row["action"]`. What came of it goes in `row`, and what the policy sees next in `next_row`."""
        actions = self._spaces.decode_actions(row["action"])
        row["reward"][:] = 0
        row["valid"][:] = True
        row["terminated"][:] = False
        row["episode_length"][:] = 0
        next_row["first"][:] = False
        for i, action in enumerate(actions):
            try:
                self._step_one(i, action, row, next_row)
            except Exception:
                self._rebuild(i, traceback.format_exc(), row, next_row)
        while problems := self._spaces.bad_rows(next_row):
            for i, problem in problems.items():
                self._rebuild(i, problem, row, next_row)
        if self._reward_scale != 1:
            row["reward"] *= self._reward_scale
        going_on = ~next_row["first"]
        np.multiply(row["action"], going_on[:, None], out=next_row["prev_action"])
        np.multiply(row["reward"], going_on, out=next_row["prev_reward"])

    def close(self) -> None:
        while self._envs:
            with contextlib.suppress(Exception):  # one env that cannot close must not keep the others open
                self._envs.pop().close()

    def _step_one(self, i: int, action: Any, row: Row, next_row: Row) -> None:
        if self._showing_final[i]:
            row["valid"][i] = False
            self._begin_episode(i, next_row)
            return
        obs, reward, terminated, truncated, info = self._envs[i].step(action)
        reward = read_reward(reward)
        row["reward"][i] = reward
        self._returns[i] += reward
        self._lengths[i] += 1
        if terminated or truncated:
            row["episode_length"][i] = self._lengths[i]
            row["episode_return"][i] = self._returns[i] * self._reward_scale
            row["episode_score"][i] = info[self._task.score_key] if self._task.score_key else self._returns[i]
        if terminated:
            row["terminated"][i] = True
            self._begin_episode(i, next_row)
        else:
            self._showing_final[i] = bool(truncated)
            self._observe(i, obs, info, next_row)

    def _begin_episode(self, i: int, row: Row, seed: int | None = None) -> None:
        obs, info = self._envs[i].reset(seed=seed)
        self._returns[i], self._lengths[i], self._showing_final[i] = 0.0, 0, False
        row["first"][i] = True
        self._observe(i, obs, info, row)

    def _observe(self, i: int, obs: Any, info: dict[str, Any], row: Row) -> None:
        self._spaces.write_obs(obs, row, i)
        if self._spaces.masked:  # nothing is done on a final observation, so its mask may allow nothing
            row[MASK][i] = self._showing_final[i] or self._spaces.read_mask(self._spaces.find_mask(obs, info))

    def _rebuild(self, i: int, cause: str, row: Row, next_row: Row) -> None:
        for column in ("valid", "terminated", "reward", "episode_length"):
            row[column][i] = 0
        while True:
            self._on_fault(f"env {self._indices[i]} broke: {cause.rstrip()}")
            with contextlib.suppress(Exception):
                self._envs[i].close()
            self._builds[i] += 1
            try:
                self._envs[i] = self._task.make(self._indices[i], self._env_seed(i))
                self._begin_episode(i, next_row, self._env_seed(i))
                return
            except Exception:
                cause = traceback.format_exc()

    def _env_seed(self, i: int) -> int:
        return derive_seed(self._seed, "env", self._indices[i], self._builds[i])


def read_reward(reward: Any) -> float:
    """A reward as a float that stays finite in float32."""
    value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.fabs(value) < 3e38:
        raise BadValue(f"the reward is {value}")
    return value
