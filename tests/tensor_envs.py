"""Tensor envs as users would write them."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete


class Cue:
    """Each step pays for naming the cue. Env i is cut off after 2 + i % 3 steps. It overwrites its tensors."""

    single_observation_space = Box(-np.inf, np.inf, (3,), np.float32)
    single_action_space = Discrete(2)
    built, closed = [], []

    def __init__(self, num_envs=16, device="cpu", final="final_obs", fails_at=None):
        self.num_envs, self.device, self.final, self.fails_at = num_envs, device, final, fails_at
        self.limits, self.obs = 2 + torch.arange(num_envs, device=device) % 3, torch.zeros(num_envs, 3, device=device)
        self.generator, self.calls, self.prize = torch.Generator(device), 0, 1.0
        self.built.append(num_envs)

    def reset(self, seed=None):
        self.generator.manual_seed(seed)
        self.obs.zero_()
        return self.observe(), {}

    def observe(self):
        """The cue, the episode's steps so far, and the env's number."""
        self.obs[:, 0] = torch.randint(2, (self.num_envs,), generator=self.generator, device=self.device)
        self.obs[:, 2] = torch.arange(self.num_envs)
        return self.obs

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.shape == (self.num_envs,)
        self.calls += 1
        reward = self.prize * (actions == self.obs[:, 0])
        self.obs[:, 1] += 1
        final, truncated = self.observe().clone(), self.obs[:, 1] >= self.limits
        self.obs[:, 1] *= ~truncated
        if self.calls == self.fails_at:
            self.obs[3, 0] = torch.nan
        info = {"steps": final[:, 1]} | ({self.final: final} if self.final else {})
        return self.obs, reward, torch.zeros_like(truncated), truncated, info

    def render(self):
        return self.obs[:, :1, None, None].expand(-1, 32, 32, 3).mul(255).byte()

    def close(self):
        self.closed.append(self.num_envs)


class Privileged(Cue):
    """Isaac Lab's groups, and a mask that forbids one of three actions."""

    single_observation_space = Dict(policy=Cue.single_observation_space, critic=Box(-1, 1, (5,)))
    single_action_space = Discrete(3, start=-1)

    def reset(self, seed=None):
        return self.grouped(super().reset(seed)[0]), self.mask()

    def step(self, actions):
        assert not self.calls or (actions >= 0).all()
        obs, reward, terminated, truncated, _ = super().step(actions)
        return self.grouped(obs), reward, terminated, truncated, self.mask()

    def grouped(self, obs):
        return {"policy": obs, "critic": torch.zeros(self.num_envs, 5)}

    def mask(self):
        return {"action_mask": torch.tensor([0, 1, 1]).expand(self.num_envs, 3)}


def rsl_rl_target(num_envs=64):
    """Episodes of 4 steps, each of which costs the action's distance from the observation."""
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Target(VecEnv):
        def __init__(self):
            self.num_envs, self.num_actions, self.max_episode_length, self.device, self.cfg = num_envs, 1, 4, "cpu", {}
            self.episode_length_buf, self.target = torch.zeros(num_envs, dtype=torch.long), torch.zeros(num_envs, 1)

        def get_observations(self):
            return TensorDict({"policy": self.target, "critic": self.target.repeat(1, 2)}, [num_envs])

        def step(self, actions):
            reward, self.target = -(actions - self.target).abs().sum(1), 4 * torch.rand(num_envs, 1) - 2
            self.episode_length_buf += 1
            done = self.episode_length_buf >= self.max_episode_length
            self.episode_length_buf[done] = 0
            return self.get_observations(), reward, done.long(), {"time_outs": done}

    return Target()


def vmas_navigation(num_envs=64, **options):
    import vmas

    return vmas.make_env("navigation", num_envs, max_steps=20, n_agents=2, collisions=False, **options)
