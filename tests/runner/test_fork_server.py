"""Workers from the fork server are as spawned ones, and a run does not depend on the server."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import user_envs
from helpers import PROCESSES, USER_ENVS, Training, script, wait_until

from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.runner.executors.fork_server import ForkServer

SCRIPT = """
import atexit, json, os, resource, sys
import asyncrl, gymnasium, numpy, psutil

IMPORTED_BY, DRAWN = os.getpid(), numpy.random.random()

def make():
    if os.getpid() == int(os.environ.setdefault("MAIN", str(os.getpid()))):  # the probe, once the server has started
        os.environ[sys.argv[1]] = "late"
        del os.environ["EARLY"]
        os.chdir("elsewhere")
        sys.path.append("/added")
        resource.setrlimit(resource.RLIMIT_NOFILE, (777, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    else:
        server = psutil.Process().parent()
        seen = {
            "variables": [os.environ.get(name) for name in (sys.argv[1], "EARLY", "OMP_NUM_THREADS")],
            "path": sys.path[-1],
            "open files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            "imported here": sys.modules["__main__"].IMPORTED_BY == os.getpid(),
            "server threads": server.num_threads(),
            "named sockets": [c.laddr for c in server.net_connections("all") if c.laddr],
            "server's variable": server.environ().get(sys.argv[1]),
            "drawn": sys.modules["__main__"].DRAWN,
        }
        atexit.register(lambda: open(f"seen_{os.getpid()}.json", "w").write(json.dumps(seen)))
    return gymnasium.make("CartPole-v1")

if __name__ == "__main__":
    os.environ["EARLY"] = "early"
    asyncrl.run(env=make, num_workers=2, num_envs=2, train_for_steps=64, device="cpu")
    print([p.cmdline() for p in psutil.Process().children(True) if "resource_tracker" not in " ".join(p.cmdline())])
"""


@pytest.mark.parametrize(
    ("variable", "in_server"), [("LATE", None), pytest.param("LD_LIBRARY_PATH", "late", marks=pytest.mark.full)]
)
def test_workers_get_the_callers_state_and_no_process_is_left(variable, in_server):
    Path("elsewhere").mkdir()
    result = script(SCRIPT, variable)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["[]"]), result.stderr
    first, second = (json.loads(path.read_text()) for path in Path("elsewhere").glob("seen_*.json"))
    assert first.pop("drawn") != second.pop("drawn")
    expected = {"variables": ["late", None, "1"], "path": "/added", "open files": 777, "imported here": True}
    assert first == second == expected | {"server threads": 1, "named sockets": [], "server's variable": in_server}


def test_a_worker_takes_more_descriptors_than_one_message_holds_and_its_status_is_reported():
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(300)]
    program = f"[end.send(i) for i, end in enumerate(ends)]; import os; os.kill(os.getpid(), {signal.SIGKILL:d})"
    arguments = program, {"ends": [write for _, write in pipes]}
    with closing(ForkServer()) as server:
        server.start()
        wait_until(lambda: not server.importing)
        with closing(server.fork(multiprocessing.get_context("spawn").Process(target=exec, args=arguments))) as worker:
            worker.join()
            assert worker.exitcode == -signal.SIGKILL
    assert [read.recv() for read, _ in pipes] == list(range(300))


@pytest.mark.full
def test_a_run_outlives_its_server_and_spawns_its_restarts():
    with Training(env=f"{USER_ENVS}:Counter", **PROCESSES | {"num_workers": 1}) as training:
        training.wait_for("First update")
        server = training.worker("learner").parent()
        assert server.pid != training.process.pid
        server.kill()
        training.wait_for_updates()
        training.worker("rollout 0").kill()
        training.wait_for("rollout 0 is process", 2, where="log")
        training.wait_for_updates()
        assert training.worker("rollout 0").ppid() == training.process.pid
        assert training.stop()["restarts"] == 1


@pytest.mark.parametrize("when", ["importing", pytest.param("training", marks=pytest.mark.full)])
def test_sigkill_to_the_main_process_leaves_no_server(when):
    with Training(env=f"{USER_ENVS}:WithAnEngine", **PROCESSES) as training:
        main = psutil.Process(training.process.pid)
        wait_until(lambda: any("fork_server" in " ".join(child.cmdline()) for child in main.children()))
        if when == "training":
            training.wait_for("First update")
        main.kill()
        assert training.finish() == -signal.SIGKILL
    assert "Traceback" not in training.output


@pytest.mark.full
def test_a_server_that_hangs_in_its_imports_is_given_up():
    with Training(env=f"{USER_ENVS}:Counter", **PROCESSES, stall_timeout_sec=15, train_for_steps=64) as training:
        main = psutil.Process(training.process.pid)
        [server] = wait_until(lambda: [x for x in main.children() if "fork_server" in " ".join(x.cmdline())])
        server.suspend()
        assert training.finish() == 0
    assert "The fork server is slow" in training.output


def test_a_process_that_grows_during_the_probe_is_not_counted_as_the_envs_memory():
    program = "input(); memory = b'x' * 2**27; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:

        def make():
            os.write(other.stdin.fileno(), b"\n")
            other.stdout.readline()
            return user_envs.Counter()

        nbytes = probe(find_env_spec(make, {}), trial=True).costs.nbytes
        other.kill()
    assert nbytes < 2**26
