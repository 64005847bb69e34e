"""Pong on two ranks of one core each, beside one rank on one core. The ranks listen on ports while it runs."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from trainer import Trainer
from watch import rate

from asyncrl.system import machine

MIN_EFFICIENCY, WARM_UP_SEC = 0.85, 10
WORK = "--env atari_pong --preset benchmark --device cpu --train_for_steps 1e12 --experiment_summaries_interval 1"


def fps(ranks: int, seconds: float) -> float:
    cores = ",".join(map(str, machine.allowed_cores()[:ranks]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
    launcher = ["taskset", "-c", cores, *torchrun]
    with tempfile.TemporaryDirectory() as folder, Trainer(Path(folder), WORK, launcher) as trainer:
        trainer.wait_for_training()
        time.sleep(WARM_UP_SEC + seconds)
        lines = trainer.metrics()
    return rate([(x["seconds"], x["trained_steps"] * x["frames"] / max(x["steps"], 1)) for x in lines], WARM_UP_SEC)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    one, two = zip(*((fps(1, args.seconds), fps(2, args.seconds)) for _ in range(args.rounds)), strict=True)
    print(json.dumps(machine.describe_hardware()), "\n\n| ranks | FPS |\n|---|---|")
    for ranks, rates in enumerate((one, two), 1):
        print(f"| {ranks} | {statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) |")
    efficiency = statistics.median(two) / (2 * statistics.median(one))
    print(
        f"\nTwo ranks make {efficiency:.0%} of twice one rank's FPS{': MISSED' if efficiency < MIN_EFFICIENCY else ''}."
    )
    return int(efficiency < MIN_EFFICIENCY)


if __name__ == "__main__":
    sys.exit(main())
