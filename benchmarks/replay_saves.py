"""What saving the replay costs in frames per second. Pong's Ape-X runs with and without it, taking turns."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from watch import rate, watch

from asyncrl.system import machine

MAX_SLOWDOWN = 0.05
WORK = "--algo apex --env atari_pong --replay_start 2000 --train_dir . --experiment run"


def fps(period: float, seconds: float) -> float:
    command = [sys.executable, "-m", "asyncrl.train", *WORK.split(), f"--save_replay_every_sec={period}"]
    with tempfile.TemporaryDirectory() as folder:
        watch(command, Path(folder), lambda line: line.startswith("First update"), seconds)
        lines = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()[:-1]]
    return rate([(line["seconds"], line["frames"]) for line in lines], after=8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--every", type=float, default=10, help="seconds between saves")
    args = parser.parse_args()
    ratios = sorted(fps(args.every, args.seconds) / fps(0, args.seconds) for _ in range(args.rounds))
    print(json.dumps(machine.describe_hardware()))
    print(f"FPS with saves over FPS without: {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")
    return 0 if statistics.median(ratios) > 1 - MAX_SLOWDOWN else 1


if __name__ == "__main__":
    sys.exit(main())
