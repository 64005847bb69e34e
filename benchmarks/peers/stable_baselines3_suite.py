"""Stable-Baselines3 with its default settings on one task. It prints a line of JSON for each budget.

Its defaults do not depend on the budget, so one run passes through all the budgets. It computes on one thread, and
its time is the CPU's, start-up included.
"""

import argparse
import json
import time

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def make_env(name):
    if name.startswith("MiniGrid"):
        from minigrid.wrappers import ImgObsWrapper

        return gymnasium.wrappers.FlattenObservation(ImgObsWrapper(gymnasium.make(name)))
    if name.startswith("MinAtar") and name not in gymnasium.registry:
        import minatar.gym

        minatar.gym.register_envs()
    module = {"popgym": "popgym:", "dm_con": "shimmy:"}.get(name[:6], "")
    env = gymnasium.make(module + name)
    return env if name.startswith("popgym") else gymnasium.wrappers.FlattenObservation(env)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", default="PPO")
    parser.add_argument("--env", required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--episodes", type=int, required=True)
    parser.add_argument("--budgets", type=int, nargs="+", required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = getattr(stable_baselines3, args.algo)("MlpPolicy", make_env(args.env), seed=args.seed, device="cpu")
    seconds = time.process_time()
    for budget in args.budgets:
        start = time.process_time()
        model.learn(budget - model.num_timesteps, reset_num_timesteps=False)
        seconds += time.process_time() - start
        envs = make_vec_env(lambda: make_env(args.env), n_envs=10, seed=10_000 + args.seed)
        returns, _ = evaluate_policy(model, envs, args.episodes, deterministic=False, return_episode_rewards=True)
        score = round(float(np.mean(returns)), 3)
        print(json.dumps({"steps": budget, "seconds": round(seconds, 1), "score": score}), flush=True)


if __name__ == "__main__":
    main()
