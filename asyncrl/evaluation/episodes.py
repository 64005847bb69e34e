"""Playing whole episodes of a checkpoint, one after another, so that short ones are not favoured."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

from asyncrl.config.command_settings import PlaySettings
from asyncrl.core.seeds import derive_seed, seeded_globals
from asyncrl.core.spaces import Spaces
from asyncrl.core.user_threads import in_background
from asyncrl.envs.outputs import read_reward, read_score, seed_spaces
from asyncrl.envs.single_env_view import SingleEnvView
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.policy import Policy
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.system.heartbeat import beat
from asyncrl.system.threads import torch_threads


@dataclass(frozen=True)
class Episode:
    score: float
    steps: int
    capped: bool
    fingerprint: bytes
    """A hash of the episode's observations and rewards."""
    outcome: float | None = None
    """Against other players: 1 for a win, 0.5 for a draw and 0 for a loss."""


class Player:
    def __init__(self, checkpoint: Checkpoint, env_spec: EnvSpec, settings: PlaySettings, env_index: int = 0) -> None:
        self.env_spec, self._settings, self._env_index = env_spec, settings, env_index
        self.trained_steps: int = checkpoint["progress"]["steps"]
        self._spaces = Spaces.from_description(checkpoint["spaces"])
        self._policy = Policy(checkpoint, derive_seed(settings.seed, "playing actions"))

    def make_env(self, render_mode: str | None = None) -> Any:
        beat()
        seed = derive_seed(self._settings.seed, "playing env")
        with self.env_spec.wrap_errors(), seeded_globals(seed), in_background():
            return self.env_spec.make(self._env_index, seed, render_mode)

    @torch_threads(1)  # one observation is too small to parallelise, and idle threads would spin on the env's core
    def play(self, env: Any, index: int, after_step: Callable[[], None] = lambda: None) -> Episode:
        """Play the episode that `index` and the seed pick. `after_step` is called after the reset too."""
        with seeded_globals(derive_seed(self._settings.seed, "playing globals", index)), in_background():
            return self._play(env, index, after_step)

    def _play(self, env: gymnasium.Env[Any, Any], index: int, after_step: Callable[[], None]) -> Episode:
        s, env_spec = self._settings, self.env_spec
        beat()
        if isinstance(env, SingleEnvView):  # the envs of a vector env may differ, so episodes rotate through them
            env.followed = index % env.envs.num_envs
        with env_spec.wrap_errors():
            seed_spaces(env, seed := derive_seed(s.seed, "playing episode", index))
            obs, info = env.reset(seed=seed)
        after_step()
        fingerprint = hashlib.sha1(usedforsecurity=False)
        state, reward, reward_sum, steps, terminated, truncated = None, 0.0, 0.0, 0, False, False
        while not (terminated or truncated) and steps < s.max_episode_steps:
            beat()
            with env_spec.wrap_errors():
                for leaf in self._spaces.obs_leaves:
                    fingerprint.update(leaf.pick(obs).tobytes())
                action, state = self._policy.act(obs, state, s.deterministic, reward, self._spaces.find_mask(obs, info))
                obs, raw_reward, terminated, truncated, info = env.step(action)
                reward = read_reward(raw_reward)
            if env_spec.episode_end_key and info[env_spec.episode_end_key]:  # as in training
                state = None
            fingerprint.update(reward.hex().encode())
            reward_sum, steps = reward_sum + reward, steps + 1
            after_step()
        # An Atari game has no time limit of its own, so its truncation is a cap too.
        capped = not terminated and (not truncated or env_spec.protocol is not None)
        return Episode(read_score(info, env_spec.score_key, reward_sum), steps, capped, fingerprint.digest())
