"""Stable-Baselines3's PPO on CartPole. It prints the steps trained on after each round of updates."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


class Counting(PPO):
    def train(self):
        super().train()
        print(f"Total num frames: {self.num_timesteps}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    envs = make_vec_env("CartPole-v1", n_envs=256)
    Counting("MlpPolicy", envs, n_steps=32, batch_size=2048, n_epochs=1, device="cpu").learn(10**9)
