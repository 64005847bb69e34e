"""Stable-Baselines3's PPO on the benchmark's work. It prints the frames trained on after each update."""

import ale_py  # noqa: F401
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


class Counting(PPO):
    def train(self):
        super().train()
        print(f"Total num frames: {4 * self.num_timesteps}", flush=True)


if __name__ == "__main__":
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=32), 4)
    Counting("CnnPolicy", envs, n_steps=32, batch_size=1024, n_epochs=1, device="cpu").learn(10**9)
