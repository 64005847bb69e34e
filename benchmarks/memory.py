"""Memory on Pong: that it stays flat in a long run, and what each added env costs. Exits with 1 on a miss."""

import argparse
import signal
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from watch import watch

from asyncrl.envs.atari.env import AtariGames
from asyncrl.envs.atari.protocol import AtariProtocol
from asyncrl.runner.plan import make_plan
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP

FEW, MANY = 32, 320
MAX_GROWTH, MAX_OVERHEAD = 0.02, 0.2
MIB = 2**20


def memory_samples(flags: str, seconds: float) -> list[int]:
    command = [sys.executable, "-m", "asyncrl.train", "--env=atari_pong", "--device=cpu", *flags.split()]
    with tempfile.TemporaryDirectory() as folder:
        watched = watch(command, Path(folder), lambda line: line.startswith("First update"), seconds)
    print(next(line for _, line in reversed(watched.lines) if " fps " in line), end="", file=sys.stderr)
    return watched.memory_samples


def emulator_bytes() -> float:
    """What one more game takes in a process that only steps them."""
    kept, used = [], []
    for count in (FEW // 2, 4 * FEW):
        kept.append(games := AtariGames(AtariProtocol("pong"), count))
        games.reset(seed=0)
        for _ in range(10):
            games.step(np.zeros(count, int))
        used.append(psutil.Process().memory_full_info().uss)
    return (used[1] - used[0]) / (4 * FEW)


def is_flat(minutes: float) -> bool:
    samples = memory_samples("--seed=0", 60 * minutes)
    fifth = len(samples) // 5  # the first is warm-up
    early, late = statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])
    print(f"Over {minutes:g} minutes: {early / MIB:,.1f} MiB early and {late / MIB:,.1f} MiB late.")
    return late <= (1 + MAX_GROWTH) * early


def envs_cost_little() -> bool:
    emulator = emulator_bytes()
    plan = make_plan({"env": "atari_pong", "preset": "benchmark"}, None)
    slots = SLOTS_PER_GROUP * (plan.config.rollout + 1) * sum(field.nbytes for field in plan.first.fields.values())
    # Long enough for every slot to have been filled.
    few, many = (max(memory_samples(f"--preset=benchmark --num_envs={n}", s)) for n, s in ((FEW, 20), (MANY, 50)))
    each = (many - few) / (MANY - FEW)
    print(
        f"{FEW} envs take {few / MIB:,.0f} MiB and {MANY} take {many / MIB:,.0f}: {each / MIB:.2f} for each added one, "
        f"which is {each / (emulator + slots):.2f} times its emulator "
        f"({emulator / MIB:.2f}) and slots ({slots / MIB:.2f})."
    )
    return each <= (1 + MAX_OVERHEAD) * (emulator + slots)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["envs", "flat"], help="envs, flat or both")
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    checks = {"envs": envs_cost_little, "flat": lambda: is_flat(max(args.minutes, 1))}
    if unknown := set(args.checks) - checks.keys():
        parser.error(f"there is no check named {unknown.pop()}")
    met = [checks[name]() for name in args.checks]
    sys.exit(0 if all(met) else 1)
