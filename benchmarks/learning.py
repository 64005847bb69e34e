"""Trains sweeps from benchmarks/sweeps/, evaluates each final checkpoint and regenerates docs/results.md.

Trials run one at a time, on all cores. Repeat the command to resume. As a regression check, it exits with status 1 if a
sweep misses its thresholds in learning_page.py.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from learning_page import PAGE, RESULTS, SWEEPS, TARGETS, page, read_runs, verdicts

import asyncrl
from asyncrl.system import machine

_COMMAND = (sys.executable, "-m", "asyncrl")


def train(name: str, folder: Path) -> dict[str, float]:
    """Each trial's seconds from the start of its command to its exit, summed over resumes."""
    clock = folder / "wall_seconds.json"
    seconds: dict[str, float] = json.loads(clock.read_text()) if clock.exists() else {}
    sweep = [*_COMMAND, "sweep", SWEEPS / f"{name}.yaml", "--parallel", "1", "--train_dir", folder.parent]
    trial, since = None, 0.0
    with subprocess.Popen(sweep, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():  # a line comes at least once a minute, so a kill loses little time
            print(line, end="", file=sys.stderr)
            if trial:
                seconds[trial] = seconds.get(trial, 0) + time.monotonic() - since
                clock.write_text(json.dumps(seconds))
            since = time.monotonic()
            if line.startswith("Started "):
                trial = line.removeprefix("Started ").rstrip().removesuffix(".")
            elif not line.startswith(" "):
                trial = None
    if process.returncode:
        sys.exit(process.returncode)
    return seconds


def describe(run: Path, seconds: float, episodes: int) -> dict[str, object]:
    config, summary = (json.loads((run / name).read_text()) for name in ("config.json", "summary.json"))
    scored, hardware = asyncrl.evaluate_run(run, episodes=episodes), summary["hardware"]
    processor = hardware["gpu"] or hardware["cpu"]
    if hardware["cpu_has_bf16"]:
        processor += " with bf16"
    return {
        "group": config["variant"] or config["env"],
        "seed": config["seed"],
        "score": round(scored["mean"], 2),
        "stdev": round(scored["stdev"], 2),
        "episodes": scored["episodes"],
        "frames": summary["frames"],
        "minutes": round(seconds / 60, 2),
        "machine": f"{processor}, {hardware['cores']} cores, in {config['precision']}",
        "versions": ", ".join(f"{name} {version}" for name, version in summary["versions"].items()),
    }


def publish(name: str, folder: Path, seconds: dict[str, float]) -> None:
    with ProcessPoolExecutor(min(machine.usable_cores(), len(seconds))) as pool:  # an evaluation uses one core
        runs = [folder / trial for trial in seconds]
        rows = list(pool.map(partial(describe, episodes=TARGETS[name].episodes), runs, seconds.values()))
    for out, *flags in ((f"{name}.png",), (f"{name}_curves.csv", "--curves")):
        subprocess.run([*_COMMAND, "report", folder, "--out", RESULTS / out, *flags], check=True)
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    PAGE.write_text(page())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", choices=TARGETS)
    parser.add_argument("--train_dir", type=Path, default=Path("bench_results/learning"))
    args, all_passed = parser.parse_args(), True
    for name in args.sweeps:
        publish(name, args.train_dir / name, train(name, args.train_dir / name))
        for text, passed in verdicts(name, read_runs(name)):
            print(text)
            all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
