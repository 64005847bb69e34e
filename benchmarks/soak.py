"""An hour on doom_battle. After warm-up, its memory, open files and FPS must stay flat to within 5%.

A shared machine's own speed drifts by more than that. So once a minute the run is paused, which its clock does not
count, and a fixed piece of work is timed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from trainer import Trainer

from asyncrl import machine

WARM_UP_MINUTES, MOST_CHANGE, PAUSE_SEC = 12, 0.05, 1.5
JUDGED = ("memory, MiB", "open files", "FPS over the machine's speed")


def machine_speed() -> float:
    """Convolutions a second, on every core."""
    images, filters = torch.ones(64, 32, 17, 31), torch.ones(64, 32, 4, 4)
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < PAUSE_SEC:
        torch.conv2d(images, filters, stride=2)
        count += 1
    return count / elapsed


def sample(trainer: Trainer, before: dict) -> dict[str, float]:
    processes, now = trainer.processes(), trainer.metrics()[-1]
    for process in processes:
        process.suspend()
    try:
        speed = machine_speed()
        memory, files = sum(p.memory_full_info().pss for p in processes), sum(p.num_fds() for p in processes)
    finally:
        for process in processes:
            process.resume()
    fps = (now["frames"] - before["frames"]) / (now["seconds"] - before["seconds"])
    judged = dict(zip(JUDGED, (memory / 2**20, files, fps / speed), strict=True))
    return judged | {"FPS": fps, "the machine's speed": speed, "score": now["score_mean"] or 0}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    minutes, samples, met = parser.parse_args().minutes, [], True
    machine.keep_freed_memory()
    flags = f"--env doom_battle --seed 1 --train_for_seconds {60 * minutes + 60}"
    with tempfile.TemporaryDirectory() as folder, Trainer(Path(folder), flags) as trainer:
        trainer.wait_for_training()
        time.sleep(6)
        for minute in range(1, minutes + 1):
            before = trainer.metrics()[-1]
            time.sleep(60)
            samples.append(sample(trainer, before))
            print(minute, samples[-1], file=sys.stderr, flush=True)
        last = trainer.metrics()[-1]
        trainer.process.terminate()
        trainer.process.wait(60)
    print(json.dumps(machine.describe_hardware()), f"\n{last['frames']:,} frames, {last['restarts']} restarts\n")
    print("| mean | first third | second | last | largest over smallest |\n|---|---|---|---|---|")
    warm = samples[WARM_UP_MINUTES:]
    for name in warm[0]:
        means = [
            statistics.fmean(x[name] for x in warm[len(warm) * i // 3 : len(warm) * (i + 1) // 3]) for i in range(3)
        ]
        missed = name in JUDGED and max(means) > (1 + MOST_CHANGE) * min(means)
        met &= not missed
        print(
            f"| {name} | {' | '.join(f'{x:.5g}' for x in means)} | {max(means) / min(means):.3f}{': MISSED' * missed} |"
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
