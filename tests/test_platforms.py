"""What the package may not depend on: Linux at import, or an engine that the run does not use."""

import os
from pathlib import Path

import pytest
from helpers import PROCESSES, command, flags, script

ENGINES = {"vizdoom", "ale_py", "mujoco", "envpool", "pygame", "pettingzoo", "optuna", "huggingface_hub", "IPython"}
# Every Python process runs this first, workers included.
RECORD_IMPORTS = f"""
import sys
def record(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in {ENGINES}:
        with open("imported.txt", "a") as file:
            print(arguments[0].partition(".")[0], file=file)
sys.addaudithook(record)
"""
WITHOUT_LINUX = """
import ctypes, importlib, mmap, os, pkgutil, re, select, signal, sys
import gymnasium, psutil, torch, vizdoom  # these have builds of their own for other systems

for module, names in [
    (os, "sched_.*aff.*|memfd_create|MFD_.*|eventfd.*|pidfd_open|pipe2|O_TMPFILE|O_PATH|posix_f.*|unshare|CLONE_.*"),
    (select, "epoll|EPOLL.*"),
    (signal, "SIGRT.*|SIGPWR|sigtimedwait|sigwaitinfo|pidfd_send_signal"),
    (mmap, "MAP_POPULATE|MADV_(DONTFORK|REMOVE|.*HUGEPAGE)"),
    (psutil.Process, "cpu_affinity|memory_maps|io_counters|rlimit"),
]:
    for name in [name for name in vars(module) if re.fullmatch(names, name)]:
        delattr(module, name)
sys.modules["faster_fifo"] = None

def refuse(event, arguments):
    if event.startswith("ctypes.dl") or (event == "open" and re.match("/(proc|sys|dev/shm)", str(arguments[0]))):
        caller = sys._getframe(1)
        while "python3" in caller.f_code.co_filename and "site-packages" not in caller.f_code.co_filename:
            caller = caller.f_back
        if caller.f_globals["__name__"].startswith("asyncrl"):
            os.write(2, f"{caller.f_code.co_filename}: {event} {arguments}".encode())
            os._exit(1)
sys.addaudithook(refuse)

import asyncrl
print(len([importlib.import_module(found.name) for found in pkgutil.walk_packages(asyncrl.__path__, "asyncrl.")]))
"""


def test_every_module_imports_without_what_only_linux_has():
    done = script(WITHOUT_LINUX)
    assert done.returncode == 0 and int(done.stdout) > 300, done.stderr


@pytest.mark.parametrize(
    ("env", "engines"),
    [
        ("CartPole-v1", set()),
        pytest.param("doom_basic", {"vizdoom"}, marks=pytest.mark.full),
        pytest.param("atari_pong", {"ale_py"}, marks=pytest.mark.full),
        pytest.param("Hopper-v5", {"mujoco"}, marks=pytest.mark.full),
        pytest.param("envpool:CartPole-v1", {"envpool"}, marks=pytest.mark.full),
    ],
)
def test_a_run_loads_only_its_own_engine(env, engines):
    Path("sitecustomize.py").write_text(RECORD_IMPORTS)
    Path("imported.txt").touch()
    arguments = flags(**PROCESSES, env=env, train_for_steps=128, eval_every_steps=64, eval_max_episode_steps=5)
    done = command("train", *arguments, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
    assert done.returncode == 0, done.stderr
    assert set(Path("imported.txt").read_text().split()) == engines
