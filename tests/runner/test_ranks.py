"""Jobs of several ranks, each in a network namespace of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import rank_updates
import torch
from helpers import QUICK, REPLAY_ALGORITHMS, ROOT, Training, load, on_loopback_alone, read_json, read_lines, wait_until

import asyncrl
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.prefetcher import PrefetchedSample
from asyncrl.runner.plan import make_plan
from asyncrl.system.ranks import Rank

SMALL = {"env": "CartPole-v1", "num_envs": 4, "batch_size": 128, "device": "cpu", "experiment_summaries_interval": 0.2}
STOPPED_BY_TORCHRUN = 1  # its own status after it has passed a SIGTERM on
ENDLESS = SMALL | {"train_for_steps": "1B", "save_every_sec": 1}


def torchrun(ranks=2, restarts=0):
    """The start of a command line."""
    flags = f"--nproc-per-node={ranks} --max-restarts={restarts} --master-addr=127.0.0.1 --log-dir=torchrun --no-python"
    return [*on_loopback_alone(), sys.executable, "-m", "torch.distributed.run", *flags.split()]


def job(ranks=2, restarts=0, **settings):
    return Training(torchrun(ranks, restarts), {"TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}, **settings)


def train(ranks=2, **settings):
    with job(ranks, **settings) as training:
        assert training.finish() == 0, training.output
    return read_json(training.run_dir / "summary.json")


def runner_of(training, rank):
    [runner] = [p for p in psutil.Process(training.process.pid).children() if p.environ()["RANK"] == str(rank)]
    return runner


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([*torchrun(), sys.executable, rank_updates.__file__, folder], check=True, timeout=200, cwd=folder)
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def test_two_ranks_keep_identical_weights_which_are_those_of_one_learner_on_the_joined_batch(updated):
    assert {result[algo]["mode"] for result in updated for algo in ("ppo", "pqn")} == {"graph"}
    for algo in rank_updates.CASES:
        first, second = (result[algo] for result in updated)
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert sum(first["counts"]) >= 2, algo

        torch.manual_seed(0)
        model, learner, acted = rank_updates.build(algo, Communicator(), 2 * rank_updates.WIDTH)
        start = {name: x.clone() for name, x in model.state_dict().items()}
        if algo in REPLAY_ALGORITHMS:  # a replay draws at random, so it is given what the ranks drew
            batches = zip(first["sampled"], second["sampled"], strict=True)
            fed = (
                PrefetchedSample(None, *(rank_updates.join(x, torch.cat) for x in zip(*both, strict=True)), 1)
                for both in batches
            )
            learner.source._prefetcher.next = lambda _, fed=fed: next(fed)
        for (left, right), count in zip(acted, first["counts"], strict=True):
            learner.add(rank_updates.join([left, right | {"env": right["env"] + rank_updates.WIDTH}]))
            for _ in range(count):
                learner.update(0.01)
        torch.testing.assert_close(
            first["weights"], rank_updates.learnt(model), rtol=0, atol=1e-5, msg=f"{algo}: {{}}".format
        )
        assert max((x - start[name]).abs().max() for name, x in model.named_parameters()) > 1e-3, algo


def test_with_soaps_default_sides_two_ranks_keep_identical_weights_and_gather_the_joined_batchs_covariances(updated):
    """From the second update on, rounding chooses the axes that no gradient spans, so one learner may differ."""
    (after_one, last), (_, other_last) = (result["default soap"] for result in updated)
    torch.testing.assert_close(last, other_last, rtol=0, atol=0)
    alone, _ = rank_updates.with_default_soap(Communicator(), 2 * rank_updates.WIDTH, rank_updates.join)
    assert any(x.shape == (6, 6) and x.any() for name, x in alone["optimizer"].items() if name.startswith("cov"))
    torch.testing.assert_close(after_one, alone, rtol=1e-4, atol=1e-6)


@pytest.mark.full
def test_two_ranks_learn_cartpole_and_one_process_resumes_the_run():
    # Until it is solved, the policy swings far from the mean of its last episodes.
    summary = train(env="CartPole-v1", seed=0, stop_at_score=475, train_for_steps="1M")
    assert summary["score_mean"] >= 475
    assert len(summary["steps_by_rank"]) == 2 and sum(summary["steps_by_rank"]) == summary["steps"]
    assert min(summary["steps_by_rank"]) > 0.45 * summary["steps"]
    assert [path.name for path in Path("train_dir").iterdir()] == ["run"]
    assert asyncrl.evaluate_run("train_dir/run", episodes=10)["mean"] > 400
    more = {"stop_at_score": 1000, "train_for_steps": summary["steps"] + 1000}
    after = asyncrl.run(experiment="run", **more).summary
    assert after["updates"] > summary["updates"] and after["steps"] == sum(after["steps_by_rank"]) > summary["steps"]


@pytest.mark.full
@pytest.mark.parametrize("algo", ["impala", "ppo", "pqn", "dqn", "apex", "r2d2"])
def test_each_kind_of_learner_learns_on_two_ranks_and_resumes_on_three(algo):
    settings = {"env": "toy_discrete", "algo": algo, "seed": 0}
    before = train(**settings, stop_at_score=0.85, train_for_steps="300K")
    assert before["score_mean"] >= 0.85
    after = train(3, **settings, stop_at_score=2, train_for_steps=before["steps"] + 20_000)
    assert len(after["steps_by_rank"]) == 3 and min(after["steps_by_rank"]) > 0
    assert after["updates"] > before["updates"]
    assert asyncrl.evaluate_run("train_dir/run", deterministic=True)["mean"] > 0.9


@pytest.mark.full
def test_a_lost_rank_ends_the_job_with_a_message_and_a_restart_resumes_it():
    with job(restarts=1, restart_behavior="overwrite", **ENDLESS) as training:
        training.wait_for_updates()
        cores = [runner_of(training, rank).cpu_affinity() for rank in (0, 1)]
        assert len(os.sched_getaffinity(0)) == 1 or not set(cores[0]) & set(cores[1])
        steps = read_lines(training.run_dir)[-1]["steps"]
        launcher = psutil.Process(training.process.pid)
        launcher.suspend()  # or its SIGTERM may stop rank 0 before that has missed the other
        runner_of(training, 1).kill()
        wait_until(lambda: re.search("Lost contact with another rank|Rank 1 is stopping", training.output))
        launcher.resume()
        training.wait_for("Resuming")
        assert int(re.search(r"Resuming.* ([\d,]+) steps", training.output)[1].replace(",", "")) >= steps
        training.wait_for_updates()
        training.process.terminate()
        assert training.finish() == STOPPED_BY_TORCHRUN, training.output
    assert load(training.run_dir)["progress"]["steps"] == read_json(training.run_dir / "summary.json")["steps"] > steps


@pytest.mark.full
def test_a_rank_replaces_its_own_workers():
    with job(**ENDLESS) as training:
        training.wait_for_updates()
        max(runner_of(training, 1).children(recursive=True), key=lambda p: (p.create_time(), p.pid)).kill()
        training.wait_for("Rank 1: ")
        training.wait_for_updates()
        training.process.terminate()
        assert training.finish() == STOPPED_BY_TORCHRUN, training.output
    summary = read_json(training.run_dir / "summary.json")
    assert summary["outcome"] == "stopped" and load(training.run_dir)["progress"]["steps"] == summary["steps"]


@pytest.mark.full
def test_a_refusal_ends_every_rank_and_writes_nothing():
    with job(**SMALL, algo="a3c") as training:
        assert training.finish() == 1
    assert "impala" in training.output and not Path("train_dir").exists()


@pytest.mark.full
def test_the_slurm_example_trains_on_two_machines():
    """Here srun is a script that starts its task twice, and both machines are this one."""
    Path("bin").mkdir()
    for name, text in {"srun": '"$@" & "$@" && wait $!', "scontrol": "echo 127.0.0.1"}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    slurm = {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_GPUS_ON_NODE": "1"}
    path = f"{Path('bin').absolute()}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    line = ["bash", ROOT / "examples/slurm.sh", "--env=CartPole-v1", "--train_for_steps=5K", "--device=cpu"]
    variables = {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    subprocess.run([*on_loopback_alone(), *line], env=os.environ | slurm | variables, check=True, timeout=200)
    assert len(read_json("train_dir/job_7/summary.json")["steps_by_rank"]) == 2


@pytest.mark.parametrize(
    ("usable", "local_count", "expected"),
    [(4, 2, [[4, 5], [6, 7]]), (2, 2, [[4], [5]]), (4, 5, [[4], [5], [6], [7], [4]])],
)
def test_ranks_split_the_cores_of_their_machine(usable, local_count, expected):
    ranks = [Rank(i, 8, i, local_count, "", 0, False) for i in range(local_count)]
    assert [rank.local_cores([4, 5, 6, 7], usable) for rank in ranks] == expected


def test_ranks_share_the_memory_and_the_steps_that_fill_their_replays():
    given = {"env": "CartPole-v1", "algo": "dqn", "train_for_steps": 8000}
    assert make_plan(given, None, rank=Rank(0, 8, 0, 1, "", 0, False)).config.replay_start == 100
    with pytest.raises(asyncrl.SettingsError, match="each of this machine's 100000 ranks"):
        make_plan(given, None, rank=Rank(0, 10**5, 0, 10**5, "", 0, False))


def test_pbt_is_refused_because_only_rank_0_has_checkpoints():
    with pytest.raises(asyncrl.SettingsError, match="only rank 0 has those"):
        make_plan({"env": "toy_discrete", "with_pbt": True}, None, rank=Rank(0, 2, 0, 1, "", 0, False))


def test_variables_that_make_no_job_are_refused(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(asyncrl.SettingsError, match="RANK=2 must be"):
        asyncrl.run(**QUICK, env="toy_discrete")
