"""A group of ordinary Gymnasium envs."""

from typing import Any

import numpy as np

from asyncrl.envs.group import EnvGroup, Row
from asyncrl.envs.values import read_info, read_reward
from asyncrl.spaces import MASK


class SingleGroup(EnvGroup):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._returns = [0.0] * len(self._indices)
        self._lengths = [0] * len(self._indices)
        self._showing_final = [False] * len(self._indices)

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return self._spaces.decode_actions(actions)

    def _step_member(self, i: int, action: Any, row: Row, next_row: Row) -> None:
        if self._showing_final[i]:
            row["valid"][i] = False
            self._start(i, next_row)
            return
        obs, reward, terminated, truncated, info = self._members[i].step(action)
        reward = read_reward(reward)
        row["reward"][i] = reward
        self._returns[i] += reward
        self._lengths[i] += 1
        for key, latest in self._infos.items():
            if (value := read_info(info, key)) is not None:
                latest[i] = value
        if terminated or truncated:
            row["episode_length"][i] = self._lengths[i]
            row["episode_return"][i] = self._returns[i] * self._reward_scale
            row["episode_score"][i] = info[self._task.score_key] if self._task.score_key else self._returns[i]
        if terminated:
            row["terminated"][i] = True
            self._start(i, next_row)
        else:
            self._showing_final[i] = bool(truncated)
            self._observe(i, obs, info, next_row)

    def _start(self, i: int, row: Row, seed: int | None = None) -> None:
        obs, info = self._members[i].reset(seed=seed)
        self._returns[i], self._lengths[i], self._showing_final[i] = 0.0, 0, False
        row["first"][i] = True
        self._observe(i, obs, info, row)

    def _observe(self, i: int, obs: Any, info: dict[str, Any], row: Row) -> None:
        self._spaces.write_obs(obs, row, i)
        if self._spaces.masked:
            read = self._spaces.read_final_mask if self._showing_final[i] else self._spaces.read_mask
            row[MASK][i] = read(self._spaces.find_mask(obs, info))
