"""Kills a random worker or engine 50 times in each of two runs. Both must finish and learn."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from trainer import Trainer, wait_until

from asyncrl.system import machine

KILLS, MAX_RECOVERY_SEC = 50, 15
RUNS = {  # flags, seconds, and the score to reach. Random play gets under 2 and under 0.
    "appo": ("--env doom_battle --reward_info []", 540, 3.0),
    "r2d2": ("--algo r2d2 --env doom_basic", 270, 0.5),
}


def kill_one(trainer: Trainer, rng: random.Random) -> tuple[str, float]:
    """What was killed, and the seconds until the log reports a full trajectory from its worker."""
    name, pid = rng.choice([entry for entry in trainer.workers().items() if entry[0] != "learner"])
    worker, recovery_message = psutil.Process(pid), f"{name} has recovered"
    victim = rng.choice(worker.children() or [worker]) if rng.random() < 0.5 else worker
    before, started = trainer.log().count(recovery_message), time.monotonic()
    victim.kill()
    wait_until(lambda: trainer.log().count(recovery_message) > before, 4 * MAX_RECOVERY_SEC)
    return "worker" if victim == worker else "engine", time.monotonic() - started


def run(name: str, extra: list[str], rng: random.Random) -> bool:
    flags, seconds, target = RUNS[name]
    flags = " ".join([flags, f"--seed 1 --train_for_seconds {seconds}", *extra])
    with tempfile.TemporaryDirectory() as folder, Trainer(Path(folder), flags) as trainer:
        trainer.wait_for_training()
        kills, started = [], time.monotonic()
        while len(kills) < KILLS and trainer.process.poll() is None:
            kills.append(kill_one(trainer, rng))
            time.sleep(max(started + 0.75 * seconds * (len(kills) + rng.random()) / KILLS - time.monotonic(), 0))
        status = trainer.process.wait(2 * seconds)
        clean, last = wait_until(lambda: not trainer.leftovers(), 10), trainer.metrics()[-1]
        if status:
            print(trainer.output(), file=sys.stderr)
    print(f"{flags}: status {status}, {last['restarts']} restarts for {len(kills)} kills, nothing left: {clean}")
    print(f"  score {last['score_mean']:.3g} after {last['frames']:,} frames, against a target of {target}")
    for role in ("worker", "engine"):
        times = [took for what, took in kills if what == role]
        print(f"  {len(times)} {role}s: recovery took {statistics.median(times):.1f} s, and at most {max(times):.1f}")
    quick = max(took for _, took in kills) < MAX_RECOVERY_SEC
    return status == 0 and clean and quick and last["restarts"] == len(kills) == KILLS and last["score_mean"] >= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to asyncrl.train.")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    args, extra = parser.parse_known_args()
    print(json.dumps(machine.describe_hardware()))
    results = [run(name, extra, random.Random(name)) for name in args.runs]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
