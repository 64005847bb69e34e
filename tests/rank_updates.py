"""A few updates on known trajectories. As a program, it is one rank, and saves what came of them."""

import copy
import os
import sys

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from helpers import make_config, random_trajectory

from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import STATE
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.models.distributions import SquashedGaussian
from asyncrl.system.ranks import Rank
from asyncrl.workers.learner.distributed import DistributedCommunicator

WIDTH, ROLLOUT, ROUNDS = 3, 6, 3
SMALL = {"rollout": ROLLOUT, "encoder_mlp_layers": [6], "rnn_size": 4, "normalize_input": True, "adam_eps": 0.01}
REPLAY = {"replay_capacity": 600, "replay_start": 0, "replay_ratio": 1}
CASES = {
    "appo": {"use_rnn": True, "normalize_returns": True, "normalize_advantages": True},
    "impala": {"intrinsic_reward": "rnd", "intrinsic_reward_coeff": 0.1},
    # So few gradients do not span a longer side, and rounding would choose the rest of its axes.
    "a2c": {"optimizer": "soap", "soap_max_side": 3},
    "ppo": {"num_epochs": 2},
    "ppo, adaptive rate": {"num_epochs": 2, "lr_schedule": "kl_adaptive_epoch", "lr_schedule_kl_threshold": 1e-4},
    "pqn": {"num_epochs": 2},
    "double_dqn": REPLAY,
    "r2d2": REPLAY | {"sequence_length": ROLLOUT, "sequence_overlap": 0, "burn_in": 1, "n_step": 2},
    "sac": REPLAY | {"actor_layers": [5], "q_head_layers": [5], "num_atoms": 9, "actor_batch_stride": 3},
}


class FixedNoise(SquashedGaussian):
    def sample(self, generator):
        action = (self.mean + 0.5 * self.log_std.exp()).tanh()
        return action, self.log_prob(action)


def build(algo, communicator, width, **settings):
    settings = SMALL | (settings or CASES[algo])
    config = make_config(algo=algo.partition(",")[0], **settings, num_envs=width, batch_size=width * ROLLOUT)
    actions = Discrete(3) if config.spec.discrete_actions else Box(-1, 1, (2,))
    algorithm = make_algorithm(config, Spaces(Box(-1, 3, (3,)), actions))
    model = algorithm.build_model()
    acted = [[random_trajectory(algorithm, model, WIDTH, 2 * i + rank) for rank in (0, 1)] for i in range(ROUNDS)]
    if algo == "sac":  # a rank's random numbers are not those of its part of the joined batch
        policy = model.policy
        model.policy = lambda features: FixedNoise(**vars(policy(features)))
    return model, build_learner(algorithm, model.place("cpu", "fp32", trainable=True), communicator), acted


def learnt(model):
    """Each rank works out the exploration rate from its own steps."""
    return {name: x for name, x in model.state_dict().items() if name != "epsilon"}


def join(parts, cat=np.concatenate):
    """Side by side."""
    return {name: cat([x[name] for x in parts], int(name != STATE and parts[0][name].ndim > 1)) for name in parts[0]}


def as_rank(algo, communicator, index):
    torch.manual_seed(0)
    model, learner, acted = build(algo, communicator, WIDTH)
    sampled, counts = [], []
    if prefetcher := getattr(learner.source, "_prefetcher", None):
        sample = prefetcher.next
        prefetcher.next = lambda beta: sampled.append(sample(beta)) or sampled[-1]
    for trajectories in acted:
        learner.add(trajectories[index])
        counts.append(0)
        while communicator.all_reduce(torch.tensor(int(learner.ready()))) == communicator.size:
            learner.update(0.01)
            counts[-1] += 1
    return {
        "weights": learnt(model),
        "counts": counts,
        "mode": learner.capture.mode,
        "sampled": [(drawn.timesteps, drawn.steps) for drawn in sampled],
    }


def with_default_soap(communicator, width, choose):
    """SOAP's state after the first update, and the weights after the last. `choose` picks from each round's pair."""
    torch.manual_seed(0)
    model, learner, acted = build("a2c", communicator, width, optimizer="soap")
    states = []
    for trajectories in acted:
        learner.add(choose(trajectories))
        learner.update(0.01)
        states.append(copy.deepcopy({"model": model.state_dict(), "optimizer": learner.state_dict()["optimizer"]}))
    return states[0], states[-1]["model"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank = Rank.from_environment()
    store = rank.open_store(serve=rank.hosts_store)
    communicator = DistributedCommunicator(rank, make_config())
    results = {algo: as_rank(algo, communicator, rank.index) for algo in CASES}
    results["default soap"] = with_default_soap(communicator, WIDTH, lambda pair: pair[rank.index])
    torch.save(results, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    communicator.all_reduce(torch.zeros(1))
    communicator.close()
