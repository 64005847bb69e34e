"""rl_games' PPO on `pong` or `cartpole`. It prints the frames trained on after each round of updates."""

import sys

import gymnasium
import torch
from rl_games.common import env_configurations, vecenv
from rl_games.common.algo_observer import DefaultAlgoObserver
from rl_games.common.ivecenv import IVecEnv
from rl_games.torch_runner import Runner
from vector_envs import ROLLOUT, WORK, make_envs, report

TASK = sys.argv[1]
PLAIN = {"initializer": {"name": "default"}}
NATURE = [
    {"filters": f, "kernel_size": k, "strides": s, "padding": 0} for f, k, s in ((32, 8, 4), (64, 4, 2), (64, 3, 1))
]
NETWORKS = {
    "pong": {
        "separate": False,
        "cnn": {"type": "conv2d", "activation": "relu", "convs": NATURE, **PLAIN},
        "mlp": {"units": [512], "activation": "relu", **PLAIN},
    },
    "cartpole": {"separate": True, "mlp": {"units": [64, 64], "activation": "tanh", **PLAIN}},
}


class Envs(IVecEnv):
    """The vector env, with channels last as rl_games expects."""

    def __init__(self, *_, **__):
        self._envs = make_envs(TASK)

    def step(self, actions):
        obs, rewards, terminated, truncated, _ = self._envs.step(actions)
        return self._shown(obs), rewards, terminated | truncated, {}

    def reset(self):
        return self._shown(self._envs.reset()[0])

    def get_env_info(self):
        space = self._envs.single_observation_space
        seen = gymnasium.spaces.Box(0, 255, (84, 84, 4), "uint8") if TASK == "pong" else space
        return {"observation_space": seen, "action_space": self._envs.single_action_space}

    def _shown(self, obs):
        return obs.transpose(0, 2, 3, 1).copy() if TASK == "pong" else obs


class Counting(DefaultAlgoObserver):
    def after_print_stats(self, frame, epoch_num, total_time):
        report(TASK, epoch_num * ROLLOUT * WORK[TASK]["envs"])


if __name__ == "__main__":
    vecenv.register("OWN", Envs)
    env_configurations.register(TASK, {"vecenv_type": "OWN"})
    config = {"name": TASK, "env_name": TASK, "device": "cpu", "num_actors": WORK[TASK]["envs"], "print_stats": False}
    config |= {"horizon_length": ROLLOUT, "minibatch_size": WORK[TASK]["batch"], "mini_epochs": 1, "max_epochs": 10**9}
    config |= {"gamma": 0.99, "tau": 0.95, "learning_rate": 1e-4, "lr_schedule": None, "e_clip": 0.1, "critic_coef": 1}
    config |= {"entropy_coef": 0.01, "grad_norm": 4, "truncate_grads": True, "clip_value": True, "reward_shaper": {}}
    config |= {"normalize_advantage": True, "normalize_input": False, "torch_compile": False, "mixed_precision": False}
    config |= {"torch_threads": torch.get_num_threads() if TASK == "pong" else 1, "save_best_after": 10**9}
    network = {"name": "actor_critic", "space": {"discrete": None}, **NETWORKS[TASK]}
    runner = Runner(Counting())
    parts = {"algo": {"name": "a2c_discrete"}, "model": {"name": "discrete_a2c"}, "network": network, "config": config}
    runner.load({"params": parts})
    runner.run({"train": True})
