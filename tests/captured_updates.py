"""Small learners of every kind, and a run of updates that has all that a graph must not freeze."""

import dataclasses
import math

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import DISCRETE_ALGORITHMS, REPLAY_ALGORITHMS, make_config, random_trajectory, rollouts_of

from asyncrl.core.spaces import Spaces
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator

ENVS, ROLLOUT = 3, 3
VECTORS = Spaces(Box(-1, 1, (3,)), Discrete(3), float64=True)
HYBRID = Spaces(Dict(a=Discrete(3), b=Box(-1, 1, (2,))), Tuple([MultiDiscrete([2, 3]), Box(-1, 1, (2,))]), masked=True)
PIXELS = Spaces(Box(0, 3, (16, 16, 2), np.uint8), Discrete(3))
GRIDS = Spaces(Dict(board=Box(0, 1, (3, 3, 2), np.int8), view=Box(0, 5, (5, 6, 2), np.uint8)), Discrete(3))
CONTINUOUS, SAC = Spaces(Box(-1, 1, (3,)), Box(-1, 1, (2,)), float64=True), {"algo": "sac", "actor_layers": [4]}
GRU, LSTM = ({"use_rnn": True, "rnn_type": core} for core in ("gru", "lstm"))
ADAPTIVE = {"adaptive_stddev": True, "lr_schedule": "kl_adaptive_epoch", "lr_schedule_kl_threshold": 1e-3}
CASES = {name: ("discrete", VECTORS, {"algo": name}) for name in DISCRETE_ALGORITHMS} | {
    "sac": ("continuous", CONTINUOUS, SAC),
    "sac, reference, gru": ("continuous", CONTINUOUS, SAC | GRU | {"preset": "reference"}),
    "appo, gru": ("discrete", VECTORS, GRU | {"use_kl_loss": True, "use_prev_action_reward": True}),
    "appo, clipped, lstm": ("discrete", VECTORS, LSTM | {"appo_form": "clipped", "optimizer": "radam"}),
    "appo, hybrid actions": ("continuous", HYBRID, {}),
    "ppo, uneven minibatches": ("discrete", VECTORS, {"algo": "ppo", "batch_size": 5}),
    "r2d2, gru": ("discrete", VECTORS, GRU | {"algo": "r2d2", "optimizer": "centered_rmsprop"}),
    "appo, grids": ("discrete", GRIDS, {"encoder_grid_filters": [3, 2]}),
    "appo, mingru": ("discrete", VECTORS, GRU | {"rnn_type": "mingru", "rnn_num_layers": 2}),
    "r2d2, transformer": ("discrete", VECTORS, {"algo": "r2d2", "rnn_type": "transformer", "rnn_window": 3}),
    "appo, privileged critic, adaptive": ("continuous", HYBRID, ADAPTIVE | {"critic_obs_keys": ["a"]}),
    "appo, int16 pixels": ("pixels", PIXELS, {"precision": "int16", "encoder_conv_mlp_layers": [16]}),
}


def build(case, mode, device="cpu", **more):
    family, spaces, settings = CASES[case]
    sizes = {"num_envs": ENVS, "num_workers": 1, "rollout": ROLLOUT, "batch_size": ENVS * ROLLOUT, "serial_mode": True}
    sizes |= {"encoder_mlp_layers": [8], "rnn_size": 4, "q_head_layers": [4], "target_update_every": 7}
    if settings.get("algo") in REPLAY_ALGORITHMS:
        sizes |= {"replay_start": 0, "replay_capacity": 400, "replay_ratio": 4, "num_quantiles": 3, "n_step": 2}
        sizes |= {"sequence_length": ROLLOUT, "sequence_overlap": 0, "burn_in": 1}
    torch.manual_seed(0)
    algorithm = make_algorithm(make_config(family, **sizes | settings | more, update_mode=mode), spaces)
    model = algorithm.build_model()
    trajectories = list(rollouts_of(random_trajectory(algorithm, model, ENVS, rollouts=4), ROLLOUT))
    model.place(device, algorithm.config.precision, trainable=True)
    return build_learner(algorithm, model, Communicator()), trajectories


def train(learner, trajectories, until):
    """With a decaying rate, a NaN and a mutation. Returns each update's metrics, and how many ran no Python."""
    metrics, replays, added, forwards = [], 0, 0, []
    learner.model.inputs.register_forward_hook(lambda *_: forwards.append(torch.is_grad_enabled()))
    while not until(len(metrics), replays):
        while not learner.ready():
            learner.add(trajectories[added % len(trajectories)])
            added += 1
        if len(metrics) == 15:
            learner.optimizers["optimizer"].gradient[0] = math.nan
        if len(metrics) == 25:
            mutated = {"gamma": 0.9, "max_grad_norm": 0.1, "exploration_loss_coeff": 0.1, "ppo_clip_ratio": 0.01}
            learner.set_hyperparameters(dataclasses.replace(learner.config, **mutated))
        forwards.clear()
        metrics.append(learner.update(0.01 * 0.97 ** len(metrics)))
        replays += not any(forwards)
    return metrics, replays
