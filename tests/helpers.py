import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
import torch

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.api.training import gather_settings
from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.fields import coerce
from asyncrl.config.resolve import resolve
from asyncrl.config.settings import Config
from asyncrl.core.trajectory import STATE, step_fields
from asyncrl.runner.plan import make_plan
from asyncrl.runs.metrics import read_metrics

ROOT = Path(__file__).resolve().parent.parent
USER_ENVS = Path(__file__).resolve().parent / "user_envs.py"
QUICK = {"serial_mode": True, "seed": 0, "num_envs": 4, "rollout": 8, "batch_size": 32, "device": "cpu"}
QUICK["learner_threads"] = 1  # two tests run at a time
PROCESSES = {"num_workers": 2, "num_envs": 4, "batch_size": 64, "device": "cpu", "learner_threads": 1}
PROCESSES["experiment_summaries_interval"] = 0.2
TWO_CORES = Hardware(cores=2, device="cpu", bf16=False)
Q_ALGORITHMS = [name for name, spec in ALGORITHMS.items() if spec.is_q_learner]
REPLAY_ALGORITHMS = [name for name, spec in ALGORITHMS.items() if spec.uses_replay]
Q_REPLAY_ALGORITHMS = [name for name in Q_ALGORITHMS if name in REPLAY_ALGORITHMS]
DISCRETE_ALGORITHMS = [name for name, spec in ALGORITHMS.items() if spec.discrete_actions]


def make_config(kind="discrete", hardware=TWO_CORES, costs=EnvCosts(), **given):
    return resolve(coerce(Config, {"env": "test", "seed": 0, **given}), {}, kind, hardware, costs)


def plan_run(config=None, **settings):
    """What `asyncrl.run` would start, with every check and note. It trains nothing."""
    base = {} if config else {"env": "toy_discrete", "device": "cpu"}
    return make_plan(gather_settings(config, base | settings), None)


def flags(**settings):
    return [f"--{name}={json.dumps(v) if isinstance(v, dict) else v}" for name, v in settings.items()]


def command(name, *arguments, **options):
    """Run a command to its end."""
    line = [sys.executable, "-m", f"asyncrl.{name}", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)


def on_loopback_alone():
    """The start of a command line that cuts a program off from every other network. It skips the test if it cannot."""
    up = "import fcntl, os, socket, struct, sys; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
    launcher = ["unshare", "-rn", sys.executable, "-c", f"{up}; os.execvp(sys.argv[1], sys.argv[1:])"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("needs a network namespace")
    return launcher


def in_process(name, *arguments):
    """A command's exit status, without the seconds that a new process takes to import torch."""
    before = signal.getsignal(signal.SIGTERM), list(sys.path)
    try:
        return importlib.import_module(f"asyncrl.{name}").COMMAND.main([str(word) for word in arguments])
    finally:
        signal.signal(signal.SIGTERM, before[0])
        sys.path[:] = before[1]


def script(text, *arguments):
    Path("script.py").write_text(text)
    return subprocess.run([sys.executable, "script.py", *arguments], capture_output=True, text=True, timeout=240)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def load(run_dir):
    return torch.load(sorted(Path(run_dir).glob("checkpoints/step_*.pt"))[-1], weights_only=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def unused(files):
    """Those that no process has mapped. The others belong to a test that runs beside this one."""
    for process in psutil.process_iter() if files else ():
        with contextlib.suppress(psutil.Error):
            files = files - {Path(mapped.path) for mapped in process.memory_maps()}
    return files


class Training:
    """A train command in the background. A mark in its environment finds all its descendants, even orphans."""

    def __init__(self, launcher=(), environment=None, **settings):
        self.run_dir = Path("train_dir/run").absolute()
        self._mark = uuid.uuid4().hex
        self._temp = Path("temp").absolute()
        self._temp.mkdir(exist_ok=True)
        self._shm_before = set(Path("/dev/shm").iterdir())
        self._output = Path(f"output_{self._mark}.txt")
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "asyncrl.train", *flags(experiment="run", **settings)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {"ASYNCRL_TEST_MARK": self._mark, "TMPDIR": str(self._temp), **(environment or {})},
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        path = self.run_dir / "train.log"
        return path.read_text() if path.exists() else ""

    def wait_for(self, text, count=1, where="output"):
        wait_until(lambda: self.process.poll() is not None or getattr(self, where).count(text) >= count)
        assert getattr(self, where).count(text) >= count, self.output

    def wait_for_updates(self, more=20):
        """Until the metrics show this many updates beyond those made by now."""

        def updates():
            assert self.process.poll() is None, self.output
            return [line["updates"] for line in read_metrics(self.run_dir / "metrics.jsonl")]

        seen = len(updates())
        wait_until(lambda: len(later := updates()[seen:]) > 1 and later[-1] >= later[0] + more)

    def worker(self, name):
        return psutil.Process(int(re.findall(rf"{name} is process (\d+)", self.log)[-1]))

    def kill_between_calls(self, engine):
        """A Doom engine that dies while it sends a message may keep the queue's lock, and then acts as a frozen one."""
        worker = engine.parent()
        worker.suspend()
        wait_until(lambda: (worker.status(), engine.status()) == (psutil.STATUS_STOPPED, psutil.STATUS_SLEEPING))
        engine.kill()
        worker.resume()

    def stop(self):
        self.process.terminate()
        assert self.finish() == 143, self.output
        return read_json(self.run_dir / "summary.json")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ASYNCRL_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def workers(self):
        """The learner, then inference, then the rollout workers."""
        return [self.worker(name) for name in dict.fromkeys(re.findall(r":\d\d (.*) is process", self.log))]

    def finish(self):
        """The exit status, once it is checked that nothing is left behind."""
        status = self.process.wait(120)
        wait_until(lambda: not self.processes(), 30)
        wait_until(lambda: not unused(set(Path("/dev/shm").iterdir()) - self._shm_before), 30)
        assert not list(self._temp.iterdir())
        return status


def rollouts_of(stream, rollout, states=None):
    """A long trajectory as the slots that would bring it."""
    for i, start in enumerate(range(0, len(stream["valid"]) - 1, rollout)):
        slot = {name: x[start : start + rollout + 1].copy() for name, x in stream.items() if name != STATE}
        yield slot | {STATE: stream[STATE] if states is None else states[i]}


def random_trajectory(algorithm, model, width, seed=0, rollouts=1):
    """A well-formed trajectory with terminations and truncations, acted by `model`."""
    random, spaces, rows = np.random.default_rng(seed), algorithm.spaces, rollouts * algorithm.config.rollout + 1
    columns = step_fields(spaces) | algorithm.fields(model)
    x = {name: np.zeros((rows, width, *c.shape), c.dtype) for name, c in columns.items()}
    spaces.observation_space.seed(seed)
    for t in range(rows):
        for i in range(width):
            spaces.write_obs(spaces.observation_space.sample(), {name: v[t] for name, v in x.items()}, i)
    x["env"][:] = range(width)
    x["reward"][:] = random.normal(size=(rows, width))
    x["valid"][:] = random.random((rows, width)) > 0.15
    x["terminated"][:] = x["valid"] & (random.random((rows, width)) < 0.15)
    x["first"][1:] = (x["terminated"] | ~x["valid"])[:-1]
    if spaces.masked:
        x["action_mask"][:] = random.random(x["action_mask"].shape) < 0.6
        x["action_mask"][..., np.cumsum(spaces.action_choices) - 1] = True
    start = random.normal(size=(width, model.state_size)).astype(np.float32)
    state, generator = torch.from_numpy(start), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for t in range(rows):
            row = {name: torch.from_numpy(v[t : t + 1]) for name, v in x.items()}
            outputs, state = algorithm.act(model, row, state, generator)
            for name, value in outputs.items():
                x[name][t] = value[0]
    return x | {STATE: start}


def read_video(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    frames = [np.frombuffer(frame, np.uint8).reshape(height, width, 3)[::4, ::4].copy() for frame in reader]
    return frames, (width, height)
