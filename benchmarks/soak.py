"""An hour on doom_battle. After warm-up, its memory, open files and FPS must stay flat to within 5%.

A shared machine's own speed drifts by more than that. So at the end a fresh run resumes from a copy of the old one,
and the two take short turns, each paused while the other trains. A run's clock does not count a pause.
"""

import argparse
import json
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from trainer import Trainer, wait_until

from asyncrl.system import machine

WARM_UP_MINUTES, MAX_CHANGE = 5, 0.05
TURNS, TURN_SEC = 30, 4
FLAGS = "--env doom_battle --reward_info [] --seed 1"


def fps(before: dict, after: dict) -> float:
    return (after["frames"] - before["frames"]) / (after["seconds"] - before["seconds"])


def train_until(trainer: Trainer, seconds: float) -> dict:
    while not (lines := trainer.metrics()) or lines[-1]["seconds"] < seconds:
        if trainer.process.poll() is not None:
            raise RuntimeError(f"The run ended:\n{trainer.output()}")
        time.sleep(2)
    return lines[-1]


def sample(trainer: Trainer, minute: int) -> dict[str, float]:
    before = train_until(trainer, 60 * (minute - 1))
    now, processes = train_until(trainer, 60 * minute), trainer.processes()
    memory, files = sum(p.memory_full_info().pss for p in processes), sum(p.num_fds() for p in processes)
    return {
        "memory, MiB": memory / 2**20,
        "open files": files,
        "FPS": fps(before, now),
        "score": now["score_mean"] or 0,
    }


def beside_a_fresh_run(old: Trainer, folder: Path) -> tuple[float, float]:
    """The FPS of the old run, and of a fresh one with the same policy."""
    old.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: "Saved at" in old.log(), 600)
    old.pause()
    shutil.copytree(old.run, folder / old.run.name)
    with Trainer(folder, FLAGS) as fresh:
        fresh.wait_for_training()
        train_until(fresh, old.metrics()[-1]["seconds"] + 30)
        fresh.pause()
        starts = [trainer.metrics()[-1] for trainer in (old, fresh)]
        for trainer in (old, fresh) * TURNS:
            trainer.resume()
            time.sleep(TURN_SEC)
            trainer.pause()
        return fps(starts[0], old.metrics()[-1]), fps(starts[1], fresh.metrics()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    minutes, samples = parser.parse_args().minutes, []
    with tempfile.TemporaryDirectory() as folder, Trainer(Path(folder), FLAGS) as trainer:
        for minute in range(1, minutes + 1):
            samples.append(sample(trainer, minute))
            last = trainer.metrics()[-1]
            print(minute, last["frames"], samples[-1], file=sys.stderr, flush=True)
        old, fresh = beside_a_fresh_run(trainer, Path(folder) / "fresh")
    print(json.dumps(machine.describe_hardware()), f"\n{last['frames']:,} frames, {last['restarts']} restarts\n")
    print("| mean | first third | second | last | largest over smallest |\n|---|---|---|---|---|")
    warm, changes = samples[WARM_UP_MINUTES:], {}
    for name in warm[0]:
        thirds = (warm[len(warm) * i // 3 : len(warm) * (i + 1) // 3] for i in range(3))
        means = [statistics.fmean(x[name] for x in third) for third in thirds]
        changes[name] = max(means) / min(means)
        print(f"| {name} | {' | '.join(f'{x:.5g}' for x in means)} | {changes[name]:.3f} |")
    print(f"\nIn turns: {old:,.0f} FPS for the old run and {fresh:,.0f} for a fresh one, a ratio of {old / fresh:.3f}.")
    met = max(changes["memory, MiB"], changes["open files"], old / fresh, fresh / old) <= 1 + MAX_CHANGE
    print("All are within 5%." if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
