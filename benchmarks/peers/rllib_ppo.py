"""RLlib's PPO on `pong` or `cartpole`. It prints the frames trained on after each round of updates.

It samples and learns in one process, since remote workers would only take turns on two cores.
"""

import sys

import gymnasium
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune import register_env
from vector_envs import ROLLOUT, WORK, report

TASK = sys.argv[1]
NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
MODELS = {
    "pong": DefaultModelConfig(conv_filters=NATURE, head_fcnet_hiddens=[512], vf_share_layers=True),
    "cartpole": DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False),
}

if __name__ == "__main__":
    work = WORK[TASK]
    torch.set_num_threads(torch.get_num_threads() if TASK == "pong" else 1)
    register_env("pong", lambda _: wrap_atari_for_new_api_stack(gymnasium.make("PongNoFrameskip-v4"), 84, 4, 4))
    algorithm = (
        PPOConfig()
        .environment("pong" if TASK == "pong" else "CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=work["envs"], rollout_fragment_length=ROLLOUT)
        .training(train_batch_size_per_learner=ROLLOUT * work["envs"], minibatch_size=work["batch"], num_epochs=1)
        .rl_module(model_config=MODELS[TASK])
        .build_algo()
    )
    while True:
        report(TASK, int(algorithm.train()["num_env_steps_sampled_lifetime"]))
