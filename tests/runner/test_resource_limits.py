"""Runs in containers, under limits, and where parts of Linux are missing."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from helpers import PROCESSES, Training, read_json

import asyncrl
from asyncrl.system import machine

DOOM = PROCESSES | {"env": "doom_battle", "train_for_steps": 512}
can_mount = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", "/dev/shm"]).returncode,
    reason="needs a mount namespace",
)


def after(commands, unshared=False):
    prefix = ["unshare", "-rm"] if unshared else []
    return [*prefix, "sh", "-ec", f'{commands}; exec "$@"', "sh"]


@pytest.mark.full
@can_mount
def test_doom_trains_with_64_mb_of_shm_and_with_home_and_the_working_directory_read_only(tmp_path):
    Path("home").mkdir()
    launcher = after("mount -t tmpfs -o size=64m x /dev/shm; mount -t tmpfs -o ro x home; cd home", unshared=True)
    settings = DOOM | {"num_envs": 32, "inference": "central", "train_dir": tmp_path / "train_dir"}
    with Training(launcher, {"HOME": str(tmp_path / "home")}, **settings) as training:
        assert training.finish() == 0, training.output
    assert read_json(training.run_dir / "summary.json")["restarts"] == 0


@can_mount
@pytest.mark.parametrize(
    ("mount", "message"),
    [
        ("-o size=2m x /dev/shm", r"MiB in /dev/shm.*--shm-size"),
        ("-o size=64k x /dev/shm", r"MiB in /dev/shm.*--shm-size"),
        ("-o size=4k x train_dir; cp /bin/sh train_dir 2>&- || true", "No space left on device. Free some"),
    ],
    ids=["small shm", "no shm", "full disk"],
)
def test_too_little_space_is_refused_with_the_fix(mount, message):
    Path("train_dir").mkdir()
    with Training(after(f"mount -t tmpfs {mount}", unshared=True), **DOOM | {"num_envs": 32}) as training:
        assert training.finish() == 2, training.output
    assert re.search(message, training.output)


@pytest.mark.full
def test_two_runs_share_one_core_with_no_terminal_and_odd_paths(tmp_path):
    launcher = ["taskset", "-c", str(core := machine.allowed_cores()[-1])]
    settings = {"env": "doom_basic", "num_envs": 2, "batch_size": 64, "train_for_steps": 512, "device": "cpu"}
    odd = tmp_path / "mes expériences" / "run 1"
    closed = [*launcher, *after("exec <&- >&- 2>&-")]
    with (
        Training(launcher, **settings) as first,
        Training(closed, {"LC_ALL": "C"}, train_dir=odd, **settings) as second,
    ):
        first.wait_for("Training.")
        assert [worker.cpu_affinity() for worker in first.workers()] == [[core]] * 2
        assert (first.process.wait(120), second.finish(), first.finish()) == (0, 0, 0)
    assert read_json(odd / "run/summary.json")["steps"] >= 512


def files_kept_open(process):
    """Leaves out those that are open for a moment, as /proc's are while the runner measures memory."""
    counts = []
    for _ in range(20):
        counts.append(process.num_fds())
        time.sleep(0.05)
    return min(counts)


@pytest.mark.full
def test_the_open_file_limit_that_is_asked_for_is_enough_even_with_restarts():
    settings = PROCESSES | {"env": "toy_discrete", "num_workers": 4, "inference": "central", "train_for_steps": 10**9}
    with Training(after("ulimit -n 40"), **settings) as training:
        assert training.finish() == 2
    needed = re.search(r"needs (\d+) open files, and the limit is 40", training.output)[1]
    with Training(after(f"ulimit -n {needed}"), **settings) as training:
        training.wait_for("First update")
        counts = []
        for count in range(1, 4):
            training.worker("rollout 0").kill()
            training.wait_for("has recovered", count, "log")
            counts.append(files_kept_open(training.worker("rollout 0").parent()))
        assert training.stop()["restarts"] == 3
    assert counts[1] == counts[2]


def test_without_faster_fifo_or_linux_calls_the_standard_library_serves(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import fcntl, os, psutil, sys\n"
        "sys.modules['faster_fifo'] = None\n"
        "del os.memfd_create, os.sched_getaffinity, os.sched_setaffinity, fcntl.F_SETSIG, psutil.Process.cpu_affinity\n"
    )
    settings = DOOM | {"inference": "central", "policy_workers_per_policy": 2, "train_for_steps": 10**9}
    with Training(environment={"PYTHONPATH": str(tmp_path / "site")}, **settings) as training:
        training.wait_for("First update")
        mapped = " ".join(region.path for region in training.worker("inference 0").memory_maps())
        assert "site-packages/faster_fifo" not in mapped and "memfd:asyncrl" not in mapped
        training.worker("inference 1").kill()
        training.wait_for("has recovered", where="log")
        training.wait_for_updates(2)
        assert training.stop()["restarts"] == 1


@pytest.mark.full
def test_an_output_that_nobody_reads_any_more_does_not_end_the_run():
    launcher = ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "bash"]
    with Training(launcher, env="toy_discrete", train_for_steps=5000, **PROCESSES) as training:
        assert training.finish() == 0, training.output
    assert read_json(training.run_dir / "summary.json")["steps"] >= 5000


@pytest.mark.parametrize("name", ["encoder_mlp_layers", "q_head_layers", "rnn_size"])
def test_absurd_layers_are_refused_by_name_before_they_are_built(name, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 16 << 30)
    with pytest.raises(asyncrl.SettingsError, match=f"--{name}=.* needs over .* Use smaller layers"):
        asyncrl.run(
            algo="r2d2", env="toy_discrete", device="cpu", **{name: 2**14 if name == "rnn_size" else [2**16] * 3}
        )
