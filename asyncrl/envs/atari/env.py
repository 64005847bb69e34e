"""Atari games on ALE's native vector env."""

from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from asyncrl.envs.atari.protocol import FRAME_SKIP, AtariProtocol

_FRAMES_PER_SECOND = 60


class AtariGames(VectorEnv[Any, Any, Any]):
    """Rewards are raw and an episode is a whole game. `info["life_lost"]` marks the end of a training episode.

    ALE's own `episodic_life` would restart the game. To render, a second emulator plays the same games in colour.
    """

    def __init__(self, protocol: AtariProtocol, num_envs: int = 1, render_mode: str | None = None) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._protocol, self.num_envs, self.render_mode = protocol, num_envs, render_mode
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": _FRAMES_PER_SECOND / FRAME_SKIP,
        }
        size = protocol.frame_size
        self._games = self._make_emulators(img_height=size, img_width=size, stack_num=protocol.frame_stack)
        self._render_games = (
            self._make_emulators(img_height=210, img_width=160, stack_num=1, grayscale=False) if render_mode else None
        )
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self._games, name))
        self._num_actions = len(self._games.ale.get_action_set())
        self._blank = np.zeros((num_envs, protocol.frame_stack), bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seeds = self.np_random.integers(2**31 - 1, size=self.num_envs)  # from one integer, ALE would count upwards
        obs, info = self._games.reset(seed=seeds)
        if self._render_games:
            self._render_frames = self._render_games.reset(seed=seeds)[0]
        self._lives = info["lives"]
        self._blank[:] = False
        return self._flicker(obs), {"lives": self._lives}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = np.asarray(actions, np.int64)
        if actions.min() < 0 or actions.max() >= self._num_actions:  # ALE would hang
            raise ValueError(f"{self._protocol.game} has actions 0 to {self._num_actions - 1}, and got {actions}")
        obs, rewards, terminated, truncated, info = self._games.step(actions)
        if self._render_games:
            self._render_frames = self._render_games.step(actions)[0]
        # Some games count down to 0 lives a little before they end.
        lost = (info["lives"] < self._lives) & (info["lives"] > 0) & self._protocol.episodic_life
        self._lives = info["lives"]
        return self._flicker(obs), rewards, terminated, truncated, {"lives": self._lives, "life_lost": lost}

    def render(self) -> Any:
        return tuple(self._render_frames[:, 0].repeat(2, axis=1).repeat(2, axis=2)) if self._render_games else None

    def close_extras(self, **kwargs: Any) -> None:
        vars(self).pop("_games", None)  # their threads end with them
        self._render_games = None

    def _make_emulators(self, **image_options: Any) -> AtariVectorEnv:
        p = self._protocol
        return AtariVectorEnv(
            p.game,
            self.num_envs,
            num_threads=1,  # each worker has one core
            max_num_frames_per_episode=p.max_frames,
            repeat_action_probability=p.sticky_actions,
            full_action_space=p.full_action_space,
            frameskip=FRAME_SKIP,
            noop_max=p.noop_max and p.noop_max + 1,  # its bound is exclusive
            reward_clipping=False,
            use_fire_reset=False,
            **image_options,
        )

    def _flicker(self, obs: np.ndarray) -> np.ndarray:
        """A frame that is blanked stays blank as it moves down the stack."""
        if self._protocol.flicker:
            self._blank[:, :-1] = self._blank[:, 1:]
            self._blank[:, -1] = self.np_random.random(self.num_envs) < self._protocol.flicker
            obs[self._blank] = 0
        return obs
