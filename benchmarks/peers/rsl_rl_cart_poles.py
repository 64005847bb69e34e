"""rsl_rl's PPO on the example's cart-poles. It prints the steps trained on after each round of updates."""

import runpy
from pathlib import Path

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples/tensor_env.py"))
ENVS, ROLLOUT = 4096, 24
NETWORK = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "elu", "obs_normalization": True}
GAUSSIAN = {"class_name": "GaussianDistribution", "init_std": 1.0}
PPO = {"class_name": "PPO", "num_learning_epochs": 5, "num_mini_batches": 4, "schedule": "fixed"}


class CartPoles(VecEnv):
    def __init__(self):
        self.num_envs, self.num_actions, self.max_episode_length, self.device, self.cfg = ENVS, 1, 500, "cpu", {}
        self.env = EXAMPLE["CartPoles"](ENVS)
        self.env.reset(0)
        self.episode_length_buf = self.env.steps

    def get_observations(self):
        return TensorDict({"policy": self.env.state}, [ENVS])

    def step(self, actions):
        _, reward, terminated, truncated, _ = self.env.step(actions.clamp(-1, 1))
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated & ~terminated}


def report(runner, iteration, *_):
    print(f"Total num frames: {(iteration + 1) * ROLLOUT * ENVS}", flush=True)


if __name__ == "__main__":
    settings = {
        "num_steps_per_env": ROLLOUT,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": NETWORK | {"distribution_cfg": GAUSSIAN},
        "critic": dict(NETWORK),
        "algorithm": PPO | {"rnd_cfg": None, "symmetry_cfg": None},
    }
    torch.manual_seed(0)
    runner = OnPolicyRunner(CartPoles(), settings)
    runner.iteration_callbacks.append(report)
    runner.learn(10**9)
