"""A tensor env: thousands of cart-poles, stepped together with torch.

    asyncrl train --env examples/tensor_env.py:CartPoles --num_envs 1024 --stop_at_score 475

Add --device cuda to keep the env, the policy and the learner on a GPU.
"""

import numpy as np
import torch
from gymnasium.spaces import Box

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, MAX_FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE, MAX_STEPS = 2.4, 0.21, 500


class CartPoles:
    """The cart-pole of Barto, Sutton and Anderson (1983), with a continuous force."""

    single_observation_space = Box(-np.inf, np.inf, (4,), np.float32)
    single_action_space = Box(-1.0, 1.0, (1,), np.float32)

    def __init__(self, num_envs=1024, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator(device)

    def reset(self, seed=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.steps = self.random_states(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, actions):
        _, velocity, angle, spin = self.state.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), CART_MASS + POLE_MASS
        push = (MAX_FORCE * actions[:, 0] + POLE_MASS * HALF_LENGTH * spin**2 * sin) / mass
        spin_change = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
        acceleration = push - POLE_MASS * HALF_LENGTH * spin_change * cos / mass
        final = self.state + SECONDS * torch.stack((velocity, acceleration, spin, spin_change), 1)

        self.steps += 1
        terminated = (final[:, 0].abs() > MAX_POSITION) | (final[:, 2].abs() > MAX_ANGLE)
        truncated = self.steps >= MAX_STEPS
        ended = terminated | truncated  # these envs start again within this step
        self.state = torch.where(ended.unsqueeze(1), self.random_states(), final)
        self.steps *= ~ended
        return self.state, torch.ones_like(self.steps), terminated, truncated, {"final_obs": final}

    def random_states(self):
        return 0.1 * torch.rand(self.num_envs, 4, generator=self.generator, device=self.device) - 0.05
