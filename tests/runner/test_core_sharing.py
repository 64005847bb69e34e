"""How a run shares the machine with other runs and programs."""

import gc
import os
import subprocess
import sys
import types
import uuid
from pathlib import Path

import pytest
import torch
from helpers import PROCESSES, make_config, wait_until

from asyncrl.runner.placement import worker_niceness
from asyncrl.runner.plan import make_plan
from asyncrl.runner.rendezvous import rank_resources
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.system import core_claims, machine, thread_count
from asyncrl.system.core_claims import CoreClaim
from asyncrl.system.ranks import Rank
from asyncrl.system.threads import torch_threads


@pytest.fixture(autouse=True)
def apart_from_other_runs(monkeypatch):
    monkeypatch.setattr(core_claims, "_PREFIX", f"\0asyncrl-test-{uuid.uuid4().hex}")


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(machine, "allowed_cores", lambda: list(range(16)))
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)


def jobs_of(**settings):
    return wire(make_plan(PROCESSES | {"env": "toy_discrete"} | settings, None), RunFolder(Path()))


def worker_cores(jobs):
    return [core for job in jobs if job.name.startswith("rollout") for core in job.process.cores]


def test_runs_pin_to_different_cores_and_a_finished_run_frees_its_own(sixteen_cores):
    first, second = jobs_of(num_workers=4), jobs_of(num_workers=3)
    assert (worker_cores(first), worker_cores(second)) == ([0, 1, 2, 3], [4, 5, 6])
    assert first[0].process.cores == list(range(4, 16))
    assert worker_cores(second[-1].restart()) == [6]
    del first
    gc.collect()
    assert worker_cores(jobs_of(num_workers=6, num_envs=6)) == [0, 1, 2, 3, 7, 8]


def test_with_too_few_free_cores_the_least_used_are_shared():
    claims = [CoreClaim([2, 3, 4, 5], count) for count in (3, 3, 2, 9)]
    assert [claim.cores for claim in claims] == [[2, 3, 4], [5, 2, 3], [4, 5], [2, 3, 4, 5]]


def test_a_killed_run_frees_its_cores():
    program = (
        f"import sys; from asyncrl.system import core_claims as c; c._PREFIX = {core_claims._PREFIX!r}\n"
        "claim = c.CoreClaim([0, 1], 1); print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert CoreClaim([0, 1], 1).cores == [1]
        other.kill()
    assert CoreClaim([0, 1], 1).cores == [0]


def test_two_jobs_under_a_quota_give_their_ranks_different_cores(sixteen_cores, monkeypatch):
    pinned, rank = [], Rank(0, 2, 0, 2, "", 0, False)
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(machine, "pin", pinned.append)
    with rank_resources(rank, wants_gpu=False), rank_resources(rank, wants_gpu=False):
        assert pinned == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("cores", "settings", "expected"),
    [
        (2, {"num_workers": 2, "learner_threads": 1}, [0, 12]),
        (2, {"num_workers": 4, "learner_threads": 1}, [0, 12, 0, 12]),
        (4, {"num_workers": 4, "learner_threads": 1}, [0, 0, 0, 12]),
        (4, {"num_workers": 2, "learner_threads": 2}, [0, 0]),
        (4, {"num_workers": 3, "learner_threads": 4}, [0, 12, 12]),
        (1, {"num_workers": 1, "learner_threads": 1}, [0]),
        (2, {"num_workers": 5, "learner_threads": 1}, [0] * 5),
        (2, {"num_workers": 2, "learner_threads": 2, "algo": "ppo"}, [0, 0]),
    ],
)
def test_only_the_workers_on_the_learners_cores_have_a_low_priority(cores, settings, expected):
    assert worker_niceness(make_config(**settings), cores) == expected


def test_a_learner_drops_the_threads_that_wait_for_a_core_and_tries_them_again(monkeypatch):
    now = types.SimpleNamespace(seconds=0.0, waited=0.0)
    monkeypatch.setattr(thread_count, "clock", types.SimpleNamespace(read=lambda: now.seconds))
    monkeypatch.setattr(machine, "seconds_waited_for_cores", lambda: now.waited)
    adapter = thread_count.ThreadCount(4)

    def threads_after(seconds, waiting):
        with adapter.adapting():
            now.seconds, now.waited = now.seconds + seconds, now.waited + waiting * seconds
        return torch.get_num_threads()

    with torch_threads(4):
        windows = [(1, 0), (1, 0.2), (1, 0.5), (1, 0), (1, 5), (5, 1), (5, 0)]
        assert [threads_after(*window) for window in windows] == [4, 4, 3, 3, 1, 1, 4]


def test_only_an_asynchronous_learner_changes_its_thread_count(monkeypatch):
    """A synchronous or serial run must be reproducible from its seed."""
    made = []
    monkeypatch.setattr(
        "asyncrl.runner.wiring.ThreadCount", lambda maximum: made.append(maximum) or thread_count.ThreadCount(maximum)
    )
    for settings in ({"algo": "ppo"}, {"serial_mode": True, "num_workers": 1}):
        jobs_of(learner_threads=2, **settings)
    assert not made
    learner = jobs_of(learner_threads=2)[0]
    component = learner.build(print)
    component.close()
    assert made == [2]


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the scheduler's statistics")
def test_waiting_for_a_core_is_seen():
    with machine.pinned([min(os.sched_getaffinity(0))]):
        before = machine.seconds_waited_for_cores()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            try:
                wait_until(lambda: sum(range(10**6)) and machine.seconds_waited_for_cores() > before + 0.05)
            finally:
                loop.kill()
