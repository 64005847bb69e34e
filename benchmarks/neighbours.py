"""A run's speed alone, beside a second run and beside a busy loop. Run this on an idle machine.

With --baseline, another checkout of asyncrl is measured too. One workload on both takes about three minutes.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trainer import wait_until
from watch import rate

from asyncrl.runs.metrics import read_metrics
from asyncrl.system import machine

WORKLOADS = {
    # On few cores, the learner has one thread and shares a core with a worker.
    "appo": "--env doom_battle --reward_info []",
    "dqn": "--env atari_pong --algo dqn --replay_start 500 --replay_capacity 20000",  # a thread on every core
    "ppo": "--env atari_pong --algo ppo --rollout 32",  # the same, and synchronous
}
COMMON = "--experiment run --device cpu --train_for_steps 1e12 --experiment_summaries_interval 0.5"
MIN_OF_BASELINE, MIN_OF_FAIR_SHARE, WARM_UP_SEC = 0.97, 0.75, 3


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@contextlib.contextmanager
def training(checkout: Path, flags: str) -> Iterator[Path]:
    """Start a run and yield its metrics file. It stays in this session: Linux may apply priorities only within one."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "asyncrl.train", *flags.split(), *COMMON.split()]
        output, variables = Path(folder, "output.txt"), os.environ | {"PYTHONPATH": str(checkout)}
        with output.open("w") as file:
            process = subprocess.Popen(line, cwd=folder, env=variables, stdout=file, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: "First update" in output.read_text() or process.poll() is not None, 120)
            if "First update" not in output.read_text():
                raise RuntimeError(f"The run did not train:\n{output.read_text()}")
            yield Path(folder, "train_dir/run/metrics.jsonl")
        finally:
            process.terminate()
            process.wait()


def fps(runs: list[Path], seconds: float) -> float:
    """The runs' mean FPS over the next `seconds`. A run that reports no progress in that time counts as 0."""
    time.sleep(WARM_UP_SEC)
    seen = [len(read_metrics(run)) for run in runs]
    time.sleep(seconds)
    rates = []
    for run, count in zip(runs, seen, strict=True):
        counts = [(line["seconds"], line["frames"]) for line in read_metrics(run)[max(count - 1, 0) :]]
        rates.append(rate(counts, 0) if len({frames for _, frames in counts}) > 2 else 0.0)
    return statistics.fmean(rates)


def measure(checkout: Path, flags: str, seconds: float, loops: int) -> dict[str, float]:
    """The run's FPS alone, and then with each neighbour, which starts once the run is training."""
    with training(checkout, flags) as first:
        rates = {"alone": fps([first], seconds)}
        with busy_loops(loops):
            rates["busy"] = fps([first], seconds)
        with training(checkout, flags) as second:
            rates["second"] = fps([first, second], seconds)
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="appo")
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--seconds", type=float, default=20, help="length of each measurement")
    parser.add_argument("--loops", type=int, default=1, help="how many busy loops")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "asyncrl").is_dir():
        parser.error(f"{args.baseline} is not the root of a checkout")
    checkouts = {"this": Path(__file__).resolve().parent.parent}
    if args.baseline:
        checkouts["baseline"] = args.baseline.resolve()
    print(json.dumps(machine.describe_hardware()), end="\n\n")
    print("| checkout | FPS alone | beside a second run | beside busy loops |\n|---|---|---|---|")
    results = {}
    for name, checkout in checkouts.items():
        results[name] = rates = measure(checkout, WORKLOADS[args.workload], args.seconds, args.loops)
        if not rates["alone"]:
            parser.error("the run made too little progress to measure. Raise --seconds")
        cells = (f"{rates[case]:,.0f} ({rates[case] / rates['alone']:.2f})" for case in ("second", "busy"))
        print(f"| {name} | {rates['alone']:,.0f} | {' | '.join(cells)} |", flush=True)

    rates, cores = results["this"], machine.usable_cores()
    fair = {"second": 0.5, "busy": max(1 - args.loops / cores, cores / (cores + args.loops) / 2)}
    missed = [case for case, share in fair.items() if rates[case] < MIN_OF_FAIR_SHARE * share * rates["alone"]]
    if args.baseline:
        ratio = rates["alone"] / results["baseline"]["alone"]
        print(f"\nAlone, this checkout makes {ratio:.2f} of the baseline's FPS.")
        if ratio < MIN_OF_BASELINE:
            missed.append("alone")
    if missed:
        print(f"\nMISSED: {', '.join(missed)}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
