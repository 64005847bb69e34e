"""The replay buffer on Pong: memory, fraction of the learner's time, saves, and the cost of a recurrent core.

docs/performance.md has the method and the figures.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from asyncrl.config.fields import coerce
from asyncrl.config.resolve import resolve
from asyncrl.config.settings import Config
from asyncrl.core.trajectory import STATE, FieldSpec, step_fields
from asyncrl.envs.batch.factory import make_env_batch
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.learner import Learner
from asyncrl.replay.archive import Archive
from asyncrl.runner.checks import find_hardware
from asyncrl.system import machine

ENVS, PLAYED_STEPS = 8, 100_000
ENV_SPEC = find_env_spec("atari_pong", {}, {})
SPACES = probe(ENV_SPEC).spaces
Stream = dict[str, np.ndarray]
Measurement = tuple[str, float, str, float]
"""What was measured, the figure, "at least" or "at most", and the target."""


def play() -> Stream:
    """100K steps of random play. Larger replays hold it several times over, each time from the start of a game."""
    length, random = PLAYED_STEPS // ENVS + 1, np.random.default_rng(0)
    fields = step_fields(SPACES) | {"q": FieldSpec(), "value": FieldSpec()}
    stream = {name: np.zeros((length, ENVS, *c.shape), c.dtype) for name, c in fields.items()}
    envs = make_env_batch(ENV_SPEC, SPACES, range(ENVS), 0, sys.exit)
    envs.reset(timestep := {name: x[0] for name, x in stream.items()})
    for t in range(1, length):
        timestep["action"][:] = SPACES.random_actions(random, ENVS)
        envs.step(timestep, timestep := {name: x[t] for name, x in stream.items()})
    envs.close()
    return stream


def filled_learner(stream: Stream, steps: int, **settings: object) -> Learner:
    """A learner with a full replay buffer. It has no prefetch thread, so that the buffer's time can be measured."""
    given = {"env": ENV_SPEC.name, "preset": "benchmark", "serial_mode": True, "replay_capacity": steps, "seed": 0}
    c = resolve(coerce(Config, given | settings), {}, "atari", find_hardware("cpu"))
    algorithm = make_algorithm(c, SPACES)
    model = algorithm.build_model().place("cpu", c.precision, trainable=True)
    learner = build_learner(algorithm, model, Communicator())
    state, t = np.ones((ENVS, model.state_size), np.float32), 0
    while learner.source.replay.steps < steps:
        learner.add({name: x[t : t + c.rollout + 1] for name, x in stream.items()} | {STATE: state})
        t = t + c.rollout if t + 2 * c.rollout < len(stream["valid"]) else 0
    return learner


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def replay_time_percent(learner: Learner) -> float:
    """The time in sampling and in setting priorities, as a percentage of the time in updates."""
    replay, spent = learner.source.replay, []

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            started, result = time.perf_counter(), method(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    learner.update(1e-4)
    replay.sample, replay.update_priorities = timed(replay.sample), timed(replay.update_priorities)
    elapsed = 0.0
    while elapsed < 4:
        elapsed += seconds(lambda: learner.update(1e-4))
    del replay.sample, replay.update_priorities
    return 100 * sum(spent) / elapsed


def measure(stream: Stream, rounds: int) -> Iterator[Measurement]:
    process = psutil.Process()
    for steps in (1_000_000, PLAYED_STEPS):  # the large one first, so that it reuses no freed memory
        before = process.memory_info().rss
        learner = filled_learner(stream, steps, algo="dqn", prioritized=True)
        grown = process.memory_info().rss - before
        percent = replay_time_percent(learner)
        yield f"prioritised DQN, {steps:,} steps: sampling and priorities, %", percent, "at most", 10
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            Archive(Path(folder)).begin_save(learner.source.replay)()
            took = time.perf_counter() - started
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
        if steps == PLAYED_STEPS:
            yield f"saving {steps:,} steps, s", took, "at most", 10
            yield "memory over size on disk", learner.source.replay.layout.nbytes / size, "at least", 20
        else:
            yield f"memory for {steps:,} steps with the learner, GB", grown / 1e9, "at most", 7.5
        del learner
        percent = replay_time_percent(filled_learner(stream, steps, algo="r2d2", batch_size=640))
        yield f"R2D2, {steps:,} steps: sampling and priorities, %", percent, "at most", 10

    learners = [filled_learner(stream, 20_000, algo=algo, batch_size=320) for algo in ("drqn", "double_dqn")]
    times = [[seconds(lambda x=x: x.update(1e-4)) for x in learners] for _ in range(10 * rounds + 1)][1:]
    ratio = statistics.median(drqn / double for drqn, double in times)
    yield "DRQN's update over Double DQN's, 320 trained steps each", ratio, "at most", 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, met = parser.parse_args().rounds, True
    machine.keep_freed_memory()
    torch.set_num_threads(machine.usable_cores())
    print(json.dumps(machine.describe_hardware()), "\n\n| measure | figure | target |\n|---|---|---|")
    for name, value, side, bound in measure(play(), rounds):
        hit = value >= bound if side == "at least" else value <= bound
        met &= hit
        print(f"| {name} | {value:.3g} | {side} {bound}{'' if hit else ': MISSED'} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
