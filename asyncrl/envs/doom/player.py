"""Shared by all Doom envs: mapping actions to buttons, downsampling the screen and recording frames to render."""

from typing import Any

import numpy as np
import vizdoom
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from asyncrl.envs.doom.tasks import TICS_PER_SECOND, Head

MEASUREMENTS = 23
_HEIGHT, _WIDTH = 72, 128
_ROWS = np.arange(_HEIGHT) * 120 // _HEIGHT


def downsample(frame: np.ndarray) -> np.ndarray:
    """Resize a 160x120 RGB frame by nearest neighbour. That keeps four of every five pixels, copied as one value."""
    pixel_runs = np.ndarray(_HEIGHT * _WIDTH // 4, "V12", frame.take(_ROWS, axis=0).data, strides=15)
    return pixel_runs.copy().view(np.uint8).reshape(_HEIGHT, _WIDTH, 3)


def observation_space(measurements: bool) -> Box | Dict:
    screen = Box(0, 255, (_HEIGHT, _WIDTH, 3), np.uint8)
    return Dict(measurements=Box(0, np.inf, (MEASUREMENTS,), np.float32), screen=screen) if measurements else screen


class Buttons:
    def __init__(self, heads: tuple[Head, ...]) -> None:
        sizes = [len(head) for head in heads]
        self.space: Any = MultiDiscrete(sizes) if len(sizes) > 1 else Discrete(sizes[0])
        self.names = list(dict.fromkeys(choice[0] for head in heads for choice in head if choice))
        self._presses = [[c and (self.names.index(c[0]), c[1]) for c in head] for head in heads]

    def press(self, action: Any) -> list[float]:
        pressed = [0.0] * len(self.names)
        for presses, choice in zip(self._presses, np.ravel(action).tolist(), strict=True):
            if press := presses[choice]:
                pressed[press[0]] = press[1]
        return pressed


class FrameRecorder:
    """`rgb_array_list` gives every tic, and `rgb_array` one frame a step."""

    def __init__(self, render_mode: str | None, frame_skip: int) -> None:
        self._every_tic = render_mode == "rgb_array_list"
        fps = TICS_PER_SECOND if self._every_tic else TICS_PER_SECOND / frame_skip
        self.metadata = {"render_modes": ["rgb_array", "rgb_array_list"], "render_fps": fps}
        self._frames: list[np.ndarray] = []

    def restart(self, game: vizdoom.DoomGame | None) -> None:
        self._frames = []
        self.record(game)

    def record(self, game: vizdoom.DoomGame | None) -> None:
        if game and (state := game.get_state()):
            self._frames = [*self._frames, state.screen_buffer] if self._every_tic else [state.screen_buffer]

    def take(self) -> Any:
        if self._every_tic:
            frames, self._frames = self._frames, []
            return frames
        return self._frames[-1] if self._frames else None
