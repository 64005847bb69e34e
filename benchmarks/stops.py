"""Stops runs at random moments with random signals. Each must leave nothing within 10 s, and then resume."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from trainer import Trainer, wait_until

LIMIT_SEC, MAX_DELAY_SEC, FRACTION_IN_TRAINING = 10, 6, 0.6
COMMON = "--env doom_basic --num_envs 4 --batch_size 64 --save_every_sec 0.3 --experiment_summaries_interval 0.3"
MODES = (
    "--inference local",
    "--inference central",
    "--serial_mode",
    "--algo ppo --eval_every_steps 500 --eval_episodes 1",
    "--algo a3c",
    "--algo dqn --replay_start 100 --replay_ratio 1 --replay_capacity 5000 --save_replay_every_sec 0.5",
)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)


class StopResult(NamedTuple):
    phase: str
    seconds: float
    problem: str


def trial(seed: int) -> StopResult:
    rng = random.Random(seed)
    flags, number, delay = f"{COMMON} {rng.choice(MODES)}", rng.choice(SIGNALS), rng.uniform(0, MAX_DELAY_SEC)
    recipient = rng.choice(("runner", "group") if number == signal.SIGKILL else ("runner", "group", "everyone"))
    with tempfile.TemporaryDirectory() as name:
        with Trainer(folder := Path(name), flags) as first:
            if rng.random() < FRACTION_IN_TRAINING:
                wait_until(lambda: "Training." in first.output(), 120)
            time.sleep(delay)
            phase = "training" if "Training." in first.output() else "start-up"
            targets = [p.pid for p in first.processes()] if recipient == "everyone" else [first.process.pid]
            sent = time.monotonic()
            for pid in targets:
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if recipient == "group" else os.kill)(pid, number)
            gone = wait_until(lambda: first.process.poll() is not None and not first.leftovers(), LIMIT_SEC)
            seconds, output = time.monotonic() - sent, first.output()
            problem = "" if gone else f"left {first.leftovers()}"
            saved = first.process.poll() == 128 + number and "Saved at" in output
            if number != signal.SIGKILL and phase == "training" and (not saved or first.metrics()[-1]["restarts"]):
                problem = problem or f"did not stop cleanly:\n{output}"
        problem = problem or resume(folder, flags)
    what = f"{number.name} to {recipient} in {phase}, with {flags.removeprefix(COMMON).strip()}"
    print(f"{seed}: {what}: {problem or f'gone in {seconds:.1f} s, and resumed'}", file=sys.stderr)
    return StopResult(phase, seconds, problem)


def resume(folder: Path, flags: str) -> str:
    saved = max((int(path.stem[5:]) for path in folder.glob("run/checkpoints/step_*.pt")), default=None)
    with Trainer(folder, f"{flags} --train_for_steps {(saved or 0) + 200}") as trainer:
        status, output = trainer.process.wait(120), trainer.output()
        if status or "damaged" in output or (saved is not None and f"at {saved:,} steps" not in output):
            return f"did not resume:\n{output}"
        steps = [line["steps"] for line in trainer.metrics()]
        if any(a > b for a, b in itertools.pairwise(steps)):
            return f"its metrics go backwards: {steps}"
        partial = list(folder.rglob("*.partial"))
        return "" if wait_until(lambda: not trainer.leftovers(), LIMIT_SEC) and not partial else "the resume left some"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--at_once", type=int, default=2)
    args = parser.parse_args()
    with ThreadPoolExecutor(args.at_once) as pool:
        outcomes = list(pool.map(trial, range(args.runs)))
    passed = sum(not outcome.problem for outcome in outcomes)
    print(f"{passed} of {args.runs} left nothing and resumed. Stopped in: {dict(Counter(x.phase for x in outcomes))}.")
    print(f"The slowest was gone {max(x.seconds for x in outcomes):.1f} s after its signal.")
    return 0 if passed == args.runs else 1


if __name__ == "__main__":
    sys.exit(main())
