"""An env with a picture and a vector, and an encoder of your own for it.

python examples/own_encoder.py
asyncrl train --plugin examples/own_encoder.py --env two_lamps --encoder gated --train_for_steps 20K
"""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import asyncrl


class TwoLamps(gymnasium.Env):
    """One half of the picture is lit. The order says whether to choose that half or the dark one."""

    def __init__(self, render_mode=None):
        self.metadata, self.render_mode = {"render_modes": ["rgb_array"], "render_fps": 4}, render_mode
        self.observation_space = Dict(picture=Box(0, 255, (16, 16, 3), np.uint8), order=Box(-1, 1, (1,)))
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        reward, self.steps = float(action == self.right_choice), self.steps + 1
        return self.show(), reward, self.steps == 10, False, {}

    def show(self):
        lit, contrary = self.np_random.integers(2, size=2)
        self.right_choice, self.picture = lit ^ contrary, np.zeros((16, 16, 3), np.uint8)
        self.picture[:, 8 * lit : 8 * lit + 8] = 255
        return {"picture": self.picture, "order": np.float32([1 - 2 * contrary])}

    def render(self):
        return self.picture.repeat(16, 0).repeat(16, 1)


class Gated(nn.Module):
    """The order scales the picture's features."""

    def __init__(self, observation_space, size=32):
        super().__init__()
        self.see = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, size))
        self.gate = nn.Linear(observation_space["order"].shape[0], size)

    def forward(self, obs):  # the picture is [N, 3, 16, 16] floats, and the order [N, 1]
        return torch.tanh(self.see(obs["picture"]) * self.gate(obs["order"]))


asyncrl.register_env("two_lamps", TwoLamps)
asyncrl.register_encoder("gated", Gated)

if __name__ == "__main__":
    result = asyncrl.run(
        env="two_lamps", encoder="gated", seed=0, learning_rate=3e-3, gamma=0.5, train_for_steps=20_000
    )
    print(f"It scores {asyncrl.evaluate_run(result.run_dir, deterministic=True)['mean']:.0f} of 10.")
