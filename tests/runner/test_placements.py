"""Serial mode, and each placement in real processes."""

import json
import os
import shutil
import sys

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    DISCRETE_ALGORITHMS,
    Q_ALGORITHMS,
    QUICK,
    REPLAY_ALGORITHMS,
    USER_ENVS,
    Training,
    load,
    read_json,
    script,
)

import asyncrl
from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.system import machine


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "train_for_steps": 1500},
        pytest.param(
            {"env": "Pendulum-v1", "train_for_steps": 1500, "inference": "central", "num_workers": 2, "use_rnn": True},
            marks=pytest.mark.full,
        ),
        pytest.param({"env": "doom_battle", "train_for_steps": 200}, marks=pytest.mark.full),
    ],
    ids=lambda settings: settings["env"],
)
def test_serial_mode_repeats_exactly_from_a_seed(settings):
    first, again, other = (load(asyncrl.run(**QUICK | settings | {"seed": seed}).run_dir) for seed in (1, 1, 2))
    assert first["learner"]["updates"] >= 5
    torch.testing.assert_close(first["model"], again["model"], rtol=0, atol=0)
    assert not torch.equal(first["model"]["action_head.weight"], other["model"]["action_head.weight"])


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo", "env": "Pendulum-v1", "use_rnn": True, "inference": "local"},
        {"algo": "a2c", "env": "CartPole-v1", "inference": "central", "policy_workers_per_policy": 2},
    ],
    ids=lambda settings: settings["algo"],
)
def test_a_synchronous_run_repeats_exactly_across_processes_and_matches_serial_mode(settings):
    settings = QUICK | settings | {"num_workers": 2, "num_envs": 5, "batch_size": 40, "train_for_steps": 2000}
    serial, first, again = (load(asyncrl.run(**settings | {"serial_mode": s}).run_dir) for s in (True, False, False))
    assert first["learner"]["updates"] >= 50
    for other in (again, serial):
        torch.testing.assert_close(other["model"], first["model"], rtol=0, atol=0)
        assert other["progress"]["recent"] == first["progress"]["recent"]


@pytest.mark.full
def test_every_algorithm_resumes_and_gives_the_same_greedy_actions_in_a_new_process():
    observations = np.random.default_rng(0).normal(size=(8, 4))
    np.save("observations.npy", observations)
    actions = {}
    for algo in ALGORITHMS:
        extra = {"env": "CartPole-v1"} if algo in Q_ALGORITHMS else {"env": "Pendulum-v1"}
        extra |= {"replay_ratio": 1} if algo in REPLAY_ALGORITHMS else {}
        before = asyncrl.run(**QUICK, **extra, algo=algo, use_rnn=True, experiment=algo, train_for_steps=200)
        after = asyncrl.run(experiment=algo, train_for_steps=400)
        assert load(after.run_dir)["learner"]["optimizer"]["steps"] == after.summary["updates"]
        assert after.summary["updates"] > before.summary["updates"] > 0
        policy = asyncrl.load_policy(after.run_dir)
        cut = observations[:, : policy.observation_space.shape[0]]
        actions[algo] = [np.array(policy.act(obs, deterministic=True)[0]).tolist() for obs in cut]
    result = script(
        "import asyncrl, json, sys, numpy\n"
        "policies = {algo: asyncrl.load_policy('train_dir/' + algo) for algo in sys.argv[1:]}\n"
        "cut = lambda p: numpy.load('observations.npy')[:, : p.observation_space.shape[0]]\n"
        "act = lambda p: [numpy.array(p.act(obs, deterministic=True)[0]).tolist() for obs in cut(p)]\n"
        "print(json.dumps({algo: act(policy) for algo, policy in policies.items()}))",
        *ALGORITHMS,
    )
    assert json.loads(result.stdout) == actions


@pytest.mark.parametrize("inference", ["local", pytest.param("central", marks=pytest.mark.full)])
def test_doom_trains_in_pinned_processes_and_leaves_nothing(inference):
    settings = {"num_workers": 2, "num_envs": 4, "batch_size": 64, "train_for_steps": 3000, "device": "cpu"}
    with Training(env="doom_battle", inference=inference, **settings) as training:
        training.wait_for("First update")
        workers = training.workers()
        assert len(workers) == 3 + (inference == "central")
        for worker in workers[-2:]:
            engines = worker.children()
            assert len(engines) == 2
            if machine.usable_cores() == len(machine.allowed_cores()):
                assert len({core for process in (worker, *engines) for core in process.cpu_affinity()}) == 1
        assert training.finish() == 0
    summary = read_json(training.run_dir / "summary.json")
    assert summary["frames"] == 4 * summary["steps"] >= 12_000
    assert summary["steps"] - summary["trained_steps"] < 64
    assert summary["target_updates"] == -(-summary["updates"] // 16)  # 4 batches, 4 times each


def test_the_main_process_forks_only_for_built_in_tasks_and_central_ones_never_import_torch():
    for env, forked in (("toy_discrete", not torch.cuda.is_available()), (f"{USER_ENVS}:Counter", False)):
        with Training(env=env, inference="central", num_workers=1, train_for_steps="1B") as training:
            training.wait_for("First update")
            rollout = training.workers()[-1]
            assert (training.worker("learner").ppid() == training.process.pid) == forked
            assert ("--multiprocessing-fork" not in rollout.cmdline()) == forked
            assert any("libtorch" in m.path for m in rollout.memory_maps()) == forked
        shutil.rmtree(training.run_dir)


@pytest.mark.full
def test_nested_spaces_with_several_inference_workers_and_an_odd_env_count():
    settings = {"serial_mode": False, "inference": "central", "policy_workers_per_policy": 2, "num_envs": 3}
    result = asyncrl.run(**QUICK | settings, env=f"{USER_ENVS}:Nested", num_workers=2, train_for_steps=500)
    assert (result.summary["score_mean"], result.summary["restarts"]) == (5, 0)


@pytest.mark.parametrize("algo", DISCRETE_ALGORITHMS)
def test_masked_actions_are_never_taken(algo):
    extra = {"replay_ratio": 1} if algo in REPLAY_ALGORITHMS else {}
    result = asyncrl.run(**QUICK, **extra, algo=algo, env=f"{USER_ENVS}:Masked", train_for_steps=500)
    assert (result.summary["score_mean"], result.summary["restarts"]) == (3, 0)
    assert asyncrl.evaluate_run(result.run_dir, env=f"{USER_ENVS}:Masked", episodes=20)["mean"] == 3


def test_a_run_leaves_its_callers_process_as_it_was():
    def state():
        process = psutil.Process()
        children = [child for child in process.children() if "resource_tracker" not in " ".join(child.cmdline())]
        return process.cpu_affinity(), process.nice(), children, torch.get_num_threads(), dict(os.environ), sys.stdout

    before, random_before = state(), torch.get_rng_state()
    for serial in (True, False):
        asyncrl.run(**QUICK | {"serial_mode": serial}, env="toy_image", train_for_steps=100)
        assert state() == before
        assert torch.equal(torch.get_rng_state(), random_before)
