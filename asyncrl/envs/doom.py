"""A Doom task as a Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np
import vizdoom
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from asyncrl.envs.doom_engine import start_engine
from asyncrl.envs.doom_tasks import DOOM_TASKS

FRAME_SKIP = 4
_TICS_PER_SECOND = 35
_HEIGHT, _WIDTH = 72, 128
_MEASUREMENTS = 23
_ROWS = np.arange(_HEIGHT) * 120 // _HEIGHT
_HOLDING_STEPS = 5
_EPISODES_PER_ENGINE = 2000  # an engine leaks 1.5 KiB for each


def _shrink(frame: np.ndarray) -> np.ndarray:
    """A 160x120 RGB frame by nearest neighbour. That keeps four pixels of every five, which are copied as one value."""
    fours = np.ndarray(_HEIGHT * _WIDTH // 4, "V12", frame.take(_ROWS, axis=0).data, strides=15)
    return fours.copy().view(np.uint8).reshape(_HEIGHT, _WIDTH, 3)


class DoomEnv(gymnasium.Env[Any, Any]):
    """`info` holds the episode's `score` so far: kills on the battle maps, else the unshaped reward.

    To render, a second engine plays the same game at 640x480, from the same seed and the same buttons, so the
    policy's own frames are untouched. `rgb_array_list` gives every tic, and `rgb_array` one frame a step.
    """

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        task = self._task = DOOM_TASKS[name]
        self.render_mode = render_mode
        fps = _TICS_PER_SECOND if render_mode == "rgb_array_list" else _TICS_PER_SECOND / FRAME_SKIP
        self.metadata = {"render_modes": ["rgb_array", "rgb_array_list"], "render_fps": fps}

        screen = Box(0, 255, (_HEIGHT, _WIDTH, 3), np.uint8)
        measurements = Box(0, np.inf, (_MEASUREMENTS,), np.float32)
        self.observation_space = Dict(measurements=measurements, screen=screen) if task.measurements else screen
        sizes = [len(head) for head in task.heads]
        self.action_space = MultiDiscrete(sizes) if len(sizes) > 1 else Discrete(sizes[0])

        self._buttons = list(dict.fromkeys(choice[0] for head in task.heads for choice in head if choice))
        self._presses = [[c and (self._buttons.index(c[0]), c[1]) for c in head] for head in task.heads]
        self._frames: list[np.ndarray] = []
        self._start_engines()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._episodes >= _EPISODES_PER_ENGINE:
            self.close()
            self._start_engines()
        self._episodes += 1
        episode_seed = int(self.np_random.integers(2**31))
        for game in filter(None, (self._game, self._twin)):
            game.set_seed(episode_seed)
            game.new_episode()
        self._steps, self._unshaped, self._held_for = 0, 0.0, 0
        self._frames.clear()
        self._keep_twin_frame()
        self._read_state()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        pressed = [0.0] * len(self._buttons)
        for presses, choice in zip(self._presses, np.ravel(action).tolist(), strict=True):
            if press := presses[choice]:
                pressed[press[0]] = press[1]
        reward = self._game.make_action(pressed, FRAME_SKIP) * self._task.reward_scale
        self._follow_with_twin(pressed)
        self._steps += 1
        self._unshaped += reward

        terminated = self._game.is_episode_finished()
        limit = self._task.limit_tics
        truncated = not terminated and limit is not None and self._steps * FRAME_SKIP >= limit
        weapon, health = self._weapon, self._health
        if not terminated:  # there is no frame after the end, and nothing is learnt from one
            self._read_state()
        else:
            self._kills = self._game.get_game_variable(vizdoom.GameVariable.USER2)
        if not (terminated or truncated):
            reward += self._shaping(weapon, health)
        score = self._kills if self._task.battle_map else self._unshaped
        return self._observation(), reward, terminated, truncated, {"score": score}

    def render(self) -> Any:
        if self.render_mode == "rgb_array_list":
            frames, self._frames = self._frames, []
            return frames
        return self._frames[-1] if self._frames else None

    def close(self) -> None:
        for game in filter(None, (self._game, self._twin)):
            game.close()

    def _start_engines(self) -> None:
        self._episodes = 0
        self._game = start_engine(self._task, self._buttons, "RES_160X120")
        self._twin = start_engine(self._task, self._buttons, "RES_640X480") if self.render_mode else None

    def _read_state(self) -> None:
        state = self._game.get_state()
        assert state is not None and state.game_variables is not None
        self._screen = state.screen_buffer
        self._weapon, self._ammo, self._health, self._kills = (max(v, 0.0) for v in state.game_variables.tolist())

    def _observation(self) -> Any:
        screen = _shrink(self._screen)
        if not self._task.measurements:
            return screen
        # The layout is shared with deathmatches. Armour and the inventory stay 0, and there is one player.
        measurements = np.zeros(_MEASUREMENTS, np.float32)
        measurements[:7] = self._weapon, min(self._ammo / 15, 5), self._health / 30, 0, self._kills / 10, 0, 1 / 5
        return {"measurements": measurements, "screen": screen}

    def _shaping(self, weapon_before: float, health_before: float) -> float:
        gain = self._health - health_before
        if self._task.shaping == "health":
            return float(gain > 0)
        if self._task.shaping != "battle":
            return 0.0
        self._held_for = self._held_for + 1 if self._weapon == weapon_before else 1
        holding = 0.002 if self._held_for >= _HOLDING_STEPS and self._ammo > 0 else 0.0
        return 0.0 if self._steps == 1 else holding + gain * (0.005 if gain > 0 else 0.003)

    def _follow_with_twin(self, pressed: list[float]) -> None:
        if self._twin:
            for _ in range(FRAME_SKIP):
                self._twin.make_action(pressed, 1)
                self._keep_twin_frame()

    def _keep_twin_frame(self) -> None:
        if self._twin and (state := self._twin.get_state()):
            if self.render_mode != "rgb_array_list":
                self._frames.clear()
            self._frames.append(state.screen_buffer)
