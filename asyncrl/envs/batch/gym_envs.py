"""A group of ordinary Gymnasium envs."""

import traceback
from typing import Any

import numpy as np

from asyncrl.core.spaces import MASK
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.step_writer import Row
from asyncrl.envs.outputs import LARGEST_REWARD, read_reward, read_score, seed_spaces
from asyncrl.system.heartbeat import beat


class GymEnvBatch(SingleAgentBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._returns = [0.0] * len(self._indices)
        self._lengths = [0] * len(self._indices)
        self._showing_final = [False] * len(self._indices)

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return self._spaces.decode_actions(actions)

    def _step_members(self, actions: list[Any], row: Row, next_row: Row) -> dict[int, str]:
        """A cheap env's step takes a few microseconds, so the usual case here makes almost no call of its own."""
        faults, rewards = {}, [0.0] * len(actions)
        returns, lengths, showing_final, infos = (
            self._returns,
            self._lengths,
            self._showing_final,
            self._env_spec.info_keys,
        )
        leaf, ndarray = self._spaces.obs_leaves[0], np.ndarray
        one_array, shape, dtype = not (leaf.path or self._spaces.masked), leaf.shape, leaf.space.dtype
        observations = next_row[leaf.name]
        for i, (env, action) in enumerate(zip(self._members, actions, strict=True)):
            beat()
            try:
                if showing_final[i]:
                    row["valid"][i] = False
                    self._start(i, next_row)
                    continue
                obs, reward, terminated, truncated, info = env.step(action)
                if type(reward) is not float or not -LARGEST_REWARD < reward < LARGEST_REWARD:
                    reward = read_reward(reward)
                rewards[i] = reward
                returns[i] += reward
                lengths[i] += 1
                if infos:
                    self._keeper.note_info(i, info)
                if terminated or truncated:
                    self._end_episode(i, obs, terminated, info, row, next_row)
                elif one_array and type(obs) is ndarray and obs.shape == shape and obs.dtype is dtype:
                    observations[i] = obs
                else:
                    self._observe(i, obs, info, next_row)
            except Exception:
                faults[i] = traceback.format_exc()
        row["reward"][:] = rewards
        return faults

    def _end_episode(self, i: int, obs: Any, terminated: bool, info: dict[str, Any], row: Row, next_row: Row) -> None:
        row["episode_length"][i] = self._lengths[i]
        row["episode_return"][i] = self._returns[i] * self._reward_scale
        row["episode_score"][i] = read_score(info, self._env_spec.score_key, self._returns[i])
        if terminated:
            row["terminated"][i] = True
            self._start(i, next_row)
        else:
            self._showing_final[i] = True
            self._observe(i, obs, info, next_row)

    def _start(self, i: int, row: Row, seed: int | None = None) -> None:
        if seed is not None:
            seed_spaces(self._members[i], seed)
        obs, info = self._members[i].reset(seed=seed)
        self._returns[i], self._lengths[i], self._showing_final[i] = 0.0, 0, False
        row["first"][i] = True
        self._observe(i, obs, info, row)

    def _observe(self, i: int, obs: Any, info: dict[str, Any], row: Row) -> None:
        self._spaces.write_obs(obs, row, i)
        if self._spaces.masked:
            read = self._spaces.read_final_mask if self._showing_final[i] else self._spaces.read_mask
            row[MASK][i] = read(self._spaces.find_mask(obs, info))
