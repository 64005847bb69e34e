"""What a run listens on. Each test has a network namespace of its own, which stands for the machine."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import Training, on_loopback_alone

import asyncrl
from asyncrl.system.ranks import Rank

AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
NO_NAMESPACES = ["sh", "-c", 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"', "sh"]
WITH_AN_ADDRESS = 'ip address add 192.0.2.1/24 dev lo && ip route add default dev lo src 192.0.2.1 && exec "$@"'
LISTENING = """
import ipaddress, json, os, psutil

def listening():
    sockets = [c for c in psutil.net_connections() if c.status in ("LISTEN", "NONE") and not c.raddr]
    found = [ipaddress.ip_address(c.laddr.ip) for c in sockets]
    return sorted({str(getattr(x, "ipv4_mapped", None) or x) for x in found})
"""
DUEL = """
import asyncrl, sys, threading

def identity():
    return [os.getuid(), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "user"))]

def blocked(process):
    return [line for line in open(f"/proc/{process.pid}/status") if line.startswith("SigBlk")][0].split()[1]

threading.Thread(target=threading.Event().wait, daemon=True).start()
before, env = identity(), asyncrl.make_env("doom_duel", **json.loads(sys.argv[1]))
env.reset(seed=0)
for _ in range(5):
    env.step({agent: env.action_space(agent).sample() for agent in env.agents})
engines = psutil.Process().children()
seen = {"listening": listening(), "unchanged": identity() == before, "engines": len(engines)}
seen["ignore_ctrl_c"] = all(int(blocked(engine), 16) & 2 for engine in engines)
env.close()
print(json.dumps(seen))
"""


def observe(program, *arguments, launcher=(), **variables):
    """What the program prints last."""
    line = [*on_loopback_alone(), *launcher, sys.executable, "-c", LISTENING + program, *arguments]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run(line, env=inherited | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def with_an_address():
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    return ["sh", "-c", WITH_AN_ADDRESS, "sh"]


@pytest.mark.parametrize("launcher", [pytest.param([], marks=pytest.mark.full), AS_A_USER], ids=["root", "user"])
def test_a_duel_listens_on_nothing_of_the_machine_and_its_caller_keeps_its_network(launcher):
    expected = {"listening": [], "unchanged": True, "engines": 2, "ignore_ctrl_c": True}
    assert observe(DUEL, "{}", launcher=launcher) == expected


@pytest.mark.full
def test_without_namespaces_a_duel_is_refused_unless_open_ports_are_asked_for():
    with Training([*on_loopback_alone(), *NO_NAMESPACES], env="doom_duel") as training:
        assert training.finish() == 2, training.output
    assert '{"open_ports": true}' in training.output and "Traceback" not in training.output
    assert not Path("train_dir").exists()
    assert observe(DUEL, '{"open_ports": true}', launcher=NO_NAMESPACES)["listening"] == ["0.0.0.0"]


def test_only_true_opens_the_ports():
    with pytest.raises(asyncrl.SettingsError, match="open_ports must be true or false"):
        asyncrl.make_env("doom_duel", open_ports="no")


@pytest.mark.parametrize(
    ("address", "local_count", "expected"),
    [("localhost", 1, "127.0.0.1"), ("::1", 1, "::1"), ("node-1", 2, "127.0.0.1"), ("node-1", 1, "node-1")],
)
def test_ranks_started_by_hand_on_one_machine_meet_on_loopback(address, local_count, expected, monkeypatch):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": local_count, "MASTER_ADDR": address, "MASTER_PORT": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    rank = Rank.from_environment()
    assert (rank.address, rank.on_one_machine) == (expected, expected != "node-1")


def test_one_machines_store_and_collectives_stay_on_loopback():
    program = """
import types, torch
from asyncrl.system.ranks import Rank
from asyncrl.workers.learner.distributed import DistributedCommunicator

other = os.fork()
os.environ["RANK"] = "0" if other else "1"
rank = Rank.from_environment()
store = rank.open_store(serve=rank.hosts_store)
communicator = DistributedCommunicator(rank, types.SimpleNamespace(device="cpu", stall_timeout_sec=60))
x = torch.tensor([1.0 + rank.index, -1.0 - rank.index])
reduced = [communicator.all_reduce(x, largest).tolist() for largest in (False, True)]
seen = [listening(), os.environ["NCCL_SOCKET_IFNAME"], *reduced]
communicator.close()
if other:
    os.wait()
    print(json.dumps([*seen, "NCCL_SOCKET_IFNAME" in os.environ]))
"""
    seen = observe(program, RANK="0", WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="29500")
    assert seen == [["127.0.0.1"], "lo", [3, -3], [2, -1], False]


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")
def test_the_ray_cluster_that_a_sweep_starts_stays_on_loopback():
    program = """
from asyncrl.experiments.sweeps.ray_executor import RayExecutor

executor = RayExecutor(1, 1, may_queue=False)
import ray
ray.get(ray.remote(lambda: 0).remote())
print(json.dumps(listening()))
executor.close()
"""
    assert observe(program, launcher=with_an_address(), RAY_USAGE_STATS_ENABLED="0") == ["127.0.0.1"]
