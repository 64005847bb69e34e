"""Stable-Baselines3's DQN on the benchmark's work. It prints the frames trained on after each pair of updates."""

import ale_py  # noqa: F401
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


class Counting(DQN):
    def train(self, *arguments, **keywords):
        super().train(*arguments, **keywords)
        print(f"Total num frames: {4 * self.num_timesteps}", flush=True)


if __name__ == "__main__":
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=8), 4)
    work = {"batch_size": 32, "train_freq": 1, "gradient_steps": 2, "target_update_interval": 10_000}
    Counting("CnnPolicy", envs, buffer_size=100_000, learning_starts=1000, device="cpu", **work).learn(10**7)
