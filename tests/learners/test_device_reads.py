"""An update reads no value back from the device, which would make a GPU wait.

The updates run on torch's meta device, where mixing in a CPU tensor or copying to the host raises.
"""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import DISCRETE_ALGORITHMS, Q_ALGORITHMS, REPLAY_ALGORITHMS, make_config, random_trajectory, rollouts_of
from torch.utils._python_dispatch import TorchDispatchMode
from user_envs import Nested

from asyncrl.core.spaces import Spaces
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data import prefetcher

ENVS, ROLLOUT = 2, 4
VECTORS = Spaces(Box(-1, 1, (3,)), Discrete(3))
FRAMES = Spaces(Box(0, 255, (4, 36, 36), np.uint8), Discrete(3))
MIXED = Spaces(Dict(a=Box(0, 255, (16, 16, 3), np.uint8), b=Box(-1, 1, (2,))), MultiDiscrete([2, 3]), masked=True)
NESTED = Spaces(Nested.observation_space, Nested.action_space, masked=True)


class CountReads(TorchDispatchMode):
    """Answers 1 to each read of a scalar on the meta device."""

    reads = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
            self.reads += 1
            return True if arguments[0].dtype == torch.bool else 1
        if function is torch.ops.aten._fused_adam_.tensor_lr:  # it has no meta kernel
            assert keywords["lr"].is_meta and keywords["found_inf"].is_meta
            return None
        return function(*arguments, **keywords or {})


@pytest.fixture(autouse=True)
def priorities_arrive(monkeypatch):
    """Their copy to pinned memory does not wait, but the meta device has no data to copy."""
    monkeypatch.setattr(prefetcher, "download", lambda x: torch.ones(x.shape))


def check_reads(algo, family, spaces, updates=1, **settings):
    sizes = {"num_envs": ENVS, "num_workers": 1, "rollout": ROLLOUT, "batch_size": ENVS * ROLLOUT, "serial_mode": True}
    if algo in REPLAY_ALGORITHMS:
        sizes |= {"replay_start": 0, "replay_capacity": 400, "sequence_length": ROLLOUT, "sequence_overlap": 0}
        sizes["actor_priorities"] = False  # they are computed on the host in `add`, and are no part of an update
    algorithm = make_algorithm(make_config(family, algo=algo, **sizes | settings), spaces)
    model = algorithm.build_model()
    stream = random_trajectory(algorithm, model, ENVS, rollouts=4)
    learner = build_learner(algorithm, model.place("meta", "fp32", trainable=True), Communicator())
    for trajectory in rollouts_of(stream, ROLLOUT):
        learner.add(trajectory)
    with CountReads() as counter:
        for _ in range(updates):
            assert all(x.is_meta for x in learner.update(1e-3).values())
    assert counter.reads == 0


@pytest.mark.parametrize("algo", DISCRETE_ALGORITHMS)
@pytest.mark.parametrize(("family", "spaces"), [("discrete", VECTORS), ("atari", FRAMES)], ids=["vectors", "atari"])
def test_no_algorithm_reads_from_the_device(algo, family, spaces):
    check_reads(algo, family, spaces)


@pytest.mark.parametrize("settings", [{}, {"preset": "reference"}, {"use_rnn": True, "prioritized": True}], ids=str)
@pytest.mark.parametrize(("family", "spaces"), [("continuous", VECTORS), ("pixels", MIXED)], ids=["vectors", "pixels"])
def test_sac(family, spaces, settings):
    check_reads("sac", family, Spaces(spaces.observation_space, Box(-1, 1, (2,))), **settings)


@pytest.mark.parametrize("form", ["impact", "clipped"])
def test_appo_with_every_option(form):
    options = {"use_rnn": True, "use_kl_loss": True, "kl_target": 0.1, "use_prev_action_reward": True}
    check_reads("appo", "discrete", NESTED, updates=3, appo_form=form, target_update_every=2, **options)


@pytest.mark.parametrize("core", ["mingru", "transformer"])
def test_an_adaptive_learning_rate_and_the_other_cores(core):
    check_reads("appo", "discrete", VECTORS, updates=3, lr_schedule="kl_adaptive_epoch", use_rnn=True, rnn_type=core)


@pytest.mark.parametrize("algo", ["impala", "a2c", "ppo"])
def test_actor_critics_with_a_resnet_and_rmsprop(algo):
    check_reads(algo, "discrete", NESTED, optimizer="rmsprop", encoder_conv_architecture="resnet_impala")


def test_spectral_normalisation():
    check_reads("a2c", "discrete", NESTED, encoder_conv_architecture="resnet_btr")


@pytest.mark.parametrize("algo", Q_ALGORITHMS)
def test_q_learners_with_every_option(algo):
    options = {"use_rnn": True, "value_rescaling": True, "dueling": True, "noisy": True, "q_head_layers": [5]}
    if algo in REPLAY_ALGORITHMS:
        options |= {"n_step": 3, "burn_in": 3, "prioritized": True, "optimizer": "centered_rmsprop"}
    else:
        options |= {"optimizer": "radam"}
    check_reads(algo, "discrete", MIXED, **options)
