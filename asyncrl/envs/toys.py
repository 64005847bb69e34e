"""Tiny envs, one for each skill, whose best score is known."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

_Reset = tuple[Any, dict[str, Any]]
_Step = tuple[Any, float, bool, bool, dict[str, Any]]


class _Toy(gymnasium.Env[Any, Any]):
    """Shows a cue, and rewards the action that matches it. The best score is 1."""

    length = 4
    cues = 4

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        super().reset(seed=seed)
        self.t = 0
        self.cue = self.sample_cue()
        return self.observe(), {}

    def step(self, action: Any) -> _Step:
        reward = self.reward_for(action) / self.length
        self.t += 1
        self.cue = self.sample_cue()
        return self.observe(), reward, self.t == self.length, False, {}

    def sample_cue(self) -> Any:
        return int(self.np_random.integers(self.cues))

    def observe(self) -> Any:
        return np.eye(self.cues, dtype=np.float32)[self.cue]

    def reward_for(self, action: Any) -> float:
        return float(action == self.cue)


class DiscreteToy(_Toy):
    """Name the cue"""

    observation_space = Box(0, 1, (4,))
    action_space = Discrete(4)


class MultiHeadToy(_Toy):
    """Name the cue with two heads, both of which must be right"""

    cues = 6
    observation_space = Box(0, 1, (6,))
    action_space = MultiDiscrete([2, 3])

    def reward_for(self, action: Any) -> float:
        return float(tuple(action) == divmod(self.cue, 3))


class ContinuousToy(_Toy):
    """Repeat a number between 0 and 5"""

    observation_space = action_space = Box(0, 5, (1,))

    def sample_cue(self) -> Any:
        return self.np_random.uniform(0, 5, 1).astype(np.float32)

    def observe(self) -> Any:
        return self.cue.copy()

    def reward_for(self, action: Any) -> float:
        return 1 - abs(float(action[0] - self.cue[0])) / 2.5


class ImageToy(_Toy):
    """Name the lit corner of a picture, or the opposite one when a flag is up"""

    cues = 8
    observation_space = Dict(flag=Box(0, 1, (1,)), picture=Box(0, 255, (16, 16, 3), np.uint8))
    action_space = Discrete(4)

    def observe(self) -> Any:
        picture = np.zeros((16, 16, 3), np.uint8)
        row, column = divmod(self.cue % 4, 2)
        picture[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = 255
        return {"flag": np.array([self.cue // 4], np.float32), "picture": picture}

    def reward_for(self, action: Any) -> float:
        return float(action == (self.cue if self.cue < 4 else 7 - self.cue))


class MemoryToy(_Toy):
    """Name a cue that was shown only on the first of five steps"""

    length = 5
    observation_space = Box(0, 1, (4,))
    action_space = Discrete(4)

    def sample_cue(self) -> Any:
        return self.cue if self.t else super().sample_cue()

    def observe(self) -> Any:
        return super().observe() * np.float32(self.t == 0)

    def reward_for(self, action: Any) -> float:
        return self.length * super().reward_for(action) if self.t == self.length - 1 else 0.0


class TimeLimitToy(gymnasium.Env[Any, Any]):
    """Stay for 1 a step until a hidden limit of 3, or leave with 4. Staying is right only if limits bootstrap"""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        super().reset(seed=seed)
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> _Step:
        self.t += 1
        leaves = bool(action == 1)
        return np.ones(1, np.float32), 4.0 if leaves else 1.0, leaves, not leaves and self.t == 3, {}


TOY_ENVS: dict[str, type[gymnasium.Env[Any, Any]]] = {
    "toy_discrete": DiscreteToy,
    "toy_multi_head": MultiHeadToy,
    "toy_continuous": ContinuousToy,
    "toy_image": ImageToy,
    "toy_memory": MemoryToy,
    "toy_time_limit": TimeLimitToy,
}
