"""The envs that an evaluation steps side by side: a list of ordinary envs, or the sub-envs of one vector env."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from asyncrl.core.seeds import derive_seed, seed_globals
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import empty_timestep, input_fields
from asyncrl.envs.outputs import autoreset_mode, final_info, read_reward, seed_spaces
from asyncrl.evaluation.masks import read_masks
from asyncrl.system.heartbeat import beat


class StepResult(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool
    resets_state: bool
    """The env's `episode_end_key` is set: training would start a new episode, while the game goes on."""


class EvalEnvs(Protocol):
    """An env is named by its position, from 0 to `num_envs` - 1."""

    num_envs: int

    def start(self, episodes: Mapping[int, int], others_playing: bool) -> list[int]:
        """Start these episodes, given by env, where possible, and return those envs. Call this before each `observe`.

        At least one starts, unless other envs are playing.
        """

    def observe(self, envs: list[int]) -> tuple[list[np.ndarray], np.ndarray | None]:
        """A batch of each observation leaf, and of the action masks if there are any."""

    def step(self, envs: list[int], actions: np.ndarray) -> list[StepResult]:
        """`actions` is [len(envs), action_size]."""

    def last_info(self, env: int) -> Mapping[str, Any]:
        """The info of the step just taken, from before any reset."""


def _seed_episode(seed: int, index: int) -> int:
    """Seed the global generators for an episode, and return the seed of its reset."""
    seed_globals(derive_seed(seed, "playing globals", index))
    return derive_seed(seed, "playing episode", index)


class EnvList:
    """Ordinary envs. Each episode is reset with its own seed, and an env with no episode to play is not stepped."""

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], spaces: Spaces, episode_end_key: str | None, seed: int
    ) -> None:
        self._envs, self._spaces, self._episode_end_key, self._seed = envs, spaces, episode_end_key, seed
        self.num_envs = len(envs)
        self._inputs = empty_timestep(input_fields(spaces), len(envs))
        self._masks = np.ones((len(envs), sum(spaces.action_choices)), bool)
        self._masked = spaces.masked
        self._infos: dict[int, Mapping[str, Any]] = {}

    def start(self, episodes: Mapping[int, int], others_playing: bool) -> list[int]:
        for env, index in episodes.items():
            beat()
            seed_spaces(self._envs[env], seed := _seed_episode(self._seed, index))
            self._store(env, *self._envs[env].reset(seed=seed))
        return list(episodes)

    def observe(self, envs: list[int]) -> tuple[list[np.ndarray], np.ndarray | None]:
        leaves = [self._inputs[leaf.name][envs] for leaf in self._spaces.obs_leaves]
        return leaves, self._masks[envs] if self._masked else None

    def step(self, envs: list[int], actions: np.ndarray) -> list[StepResult]:
        results, key = [], self._episode_end_key
        for env, action in zip(envs, self._spaces.decode_actions(actions), strict=True):
            beat()
            obs, reward, terminated, truncated, info = self._envs[env].step(action)
            self._infos[env] = dict(info)
            results.append(StepResult(read_reward(reward), bool(terminated), bool(truncated), bool(key and info[key])))
            if not (terminated or truncated):
                self._store(env, obs, info)
        return results

    def last_info(self, env: int) -> Mapping[str, Any]:
        return self._infos[env]

    def _store(self, env: int, obs: Any, info: Mapping[str, Any]) -> None:
        self._spaces.write_obs(obs, self._inputs, env)
        if (mask := self._spaces.find_mask(obs, info)) is not None or self._spaces.masked:
            self._masks[env], self._masked = self._spaces.read_mask(mask), True
        elif self._masked:
            self._masks[env] = True


class SubEnvs:
    """The sub-envs of a vector env, in any autoreset mode. Those with no episode to play take their first legal action.

    One sub-env cannot be reset at will. So after an episode is cut off, that sub-env waits until its env ends the
    episode, or until no other is playing and the whole vector env can be reset.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any], spaces: Spaces, episode_end_key: str | None, seed: int) -> None:
        self._envs, self._spaces, self._episode_end_key, self._seed = envs, spaces, episode_end_key, seed
        self.num_envs = envs.num_envs
        self._mode = autoreset_mode(envs)
        self._at_first_obs, self._at_final_obs = np.zeros((2, self.num_envs), bool)
        self._leaves: list[np.ndarray] = []
        self._masks: np.ndarray | None = None
        self._info: dict[str, Any] = {}

    def start(self, episodes: Mapping[int, int], others_playing: bool) -> list[int]:
        if self._mode == AutoresetMode.DISABLED and self._at_final_obs.any():
            self._reset_ended()
        elif not others_playing and self._at_final_obs[list(episodes)].any():  # next-step autoreset
            self.step([], np.zeros((0, self._spaces.action_size)))
        ready = [env for env in episodes if self._at_first_obs[env]]
        if ready or others_playing:
            return ready
        beat()
        seed = _seed_episode(self._seed, min(episodes.values()))
        for name in ("observation_space", "action_space"):
            getattr(self._envs, f"single_{name}").seed(derive_seed(seed, name))
        self._at_first_obs, self._at_final_obs = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._leaves, self._masks = self._read(*self._envs.reset(seed=seed), acting=self._at_first_obs)
        return list(episodes)

    def observe(self, envs: list[int]) -> tuple[list[np.ndarray], np.ndarray | None]:
        return [leaf[envs] for leaf in self._leaves], None if self._masks is None else self._masks[envs]

    def step(self, envs: list[int], actions: np.ndarray) -> list[StepResult]:
        beat()
        all_actions = self._first_legal_actions()
        all_actions[envs] = actions
        obs, rewards, terminated, truncated, self._info = self._envs.step(self._spaces.decode_batch(all_actions))
        ended = np.logical_or(terminated, truncated)
        if self._mode == AutoresetMode.SAME_STEP:
            self._at_first_obs = ended
        else:
            self._at_first_obs, self._at_final_obs = self._at_final_obs, ended & ~self._at_final_obs
        self._leaves, self._masks = self._read(obs, self._info, acting=~self._at_final_obs)
        key = self._episode_end_key
        return [
            StepResult(
                read_reward(rewards[env]),
                bool(terminated[env]),
                bool(truncated[env]),
                bool(key and not ended[env] and self._info[key][env]),
            )
            for env in envs
        ]

    def last_info(self, env: int) -> Mapping[str, Any]:
        return final_info(self._info, env)

    def _read(self, obs: Any, info: dict[str, Any], acting: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
        leaves = [leaf.pick(obs, (self.num_envs,)) for leaf in self._spaces.obs_leaves]
        masks = self._spaces.find_mask(obs, info)
        return leaves, None if masks is None else read_masks(self._spaces, masks, acting)

    def _reset_ended(self) -> None:
        """Only the entries of the sub-envs that were reset can be trusted in what a partial reset returns."""
        ended, leaves = self._at_final_obs, [leaf.copy() for leaf in self._leaves]
        new_leaves, masks = self._read(*self._envs.reset(options={"reset_mask": ended.copy()}), acting=ended)
        for leaf, new_leaf in zip(leaves, new_leaves, strict=True):
            leaf[ended] = new_leaf[ended]
        if masks is not None:
            self._masks = masks if self._masks is None else np.where(ended[:, None], masks, self._masks)
        self._leaves, self._at_first_obs, self._at_final_obs = leaves, ended, np.zeros(self.num_envs, bool)

    def _first_legal_actions(self) -> np.ndarray:
        actions = np.zeros((self.num_envs, self._spaces.action_size), np.float32)
        if self._masks is not None:
            heads = np.split(self._masks, np.cumsum(self._spaces.action_choices[:-1], dtype=int), axis=1)
            for head, masks in enumerate(heads):
                actions[:, head] = masks.argmax(axis=1)
        return actions
