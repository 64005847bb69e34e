"""APPO's defaults on fifteen public tasks, beside Stable-Baselines3's default PPO and random play.

Each score is added to docs/results/suite.csv as it comes, and only those that are missing are measured. So repeat the
command to resume, and add --again after a change to asyncrl. The exit status is 1 if the defaults miss the bar.
"""

import argparse
import csv
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import suite_table as suite
from learning_page import PAGE, page
from side_by_side import HERE, Peer
from suite_table import OURS, PEER, RANDOM, Task

import asyncrl
from asyncrl.system import machine

SEEDS = (101, 102, 103)
"""Never use these to choose a default."""
MIN_SHARE_LEVEL, MAX_TIME_RATIO = 0.85, 1 / 3
ENGINES = {"Box2D": "box2d", **{name: name for name in ("dm_control", "minatar", "minigrid", "popgym", "shimmy")}}

Scores = Iterator[dict[str, float]]


def run_ours(task: Task, seed: int, budgets: list[int]) -> Scores:
    for steps in budgets:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--env {task.env} {task.flags} --train_for_steps {steps} --seed {seed} --experiment run"
            start = time.monotonic()
            command = [sys.executable, "-m", "asyncrl.train", *flags.split(), "--train_dir", folder]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            row = {"steps": steps, "seconds": round(time.monotonic() - start, 1)}
            scored = asyncrl.evaluate_run(Path(folder) / "run", episodes=task.episodes)
        yield row | {"score": round(scored["mean"], 3)}


def run_peer(command: list[str], task: Task, seed: int, budgets: list[int]) -> Scores:
    flags = f"--env {task.env} --seed {seed} --episodes {task.episodes} --budgets {' '.join(map(str, budgets))}"
    with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, text=True) as process:
        yield from map(json.loads, process.stdout or ())
    if process.returncode:
        sys.exit(process.returncode)


def run_random(task: Task, seed: int) -> Scores:
    returns = []
    with asyncrl.make_env(task.env) as env:
        env.action_space.seed(seed)
        for episode in range(task.episodes):
            env.reset(seed=seed + episode)
            total, done = 0.0, False
            while not done:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total, done = total + float(reward), terminated or truncated
            returns.append(total)
    yield {"steps": 0, "score": round(statistics.fmean(returns), 3)}


def write_scores(rows: list[suite.Row]) -> None:
    partial = suite.SCORES.with_suffix(".tmp")
    with partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, suite.COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: (row["env"], row["player"], int(row["steps"]), row["seed"])))
    partial.replace(suite.SCORES)
    PAGE.write_text(page())


def keep(player: str, task: Task, seed: int, scores: Scores) -> None:
    hardware = machine.describe_hardware()
    for score in scores:
        row = {"player": player, "env": task.env, "seed": seed, **score}
        print(json.dumps(row), flush=True)
        row["machine"] = f"{hardware['cpu']}, {hardware['cores']} cores"
        write_scores([*suite.read_scores(), {name: str(value) for name, value in row.items()}])


def missing(player: str, task: Task, seed: int, budgets: tuple[int, ...]) -> list[int]:
    rows = [row for row in suite.read_scores() if row["seed"] == str(seed)]
    return [steps for steps in budgets if not suite.select(rows, player, task, steps)]


def verdict(rows: list[suite.Row]) -> bool:
    if not (cases := list(suite.compared(rows))):
        print("No task has the scores of all three players yet.", file=sys.stderr)
        return False
    share, time_ratio = suite.share_level_and_time_ratio(rows)
    worse_than_random = sum(suite.mean(ours) < suite.mean(random) for ours, _, random in cases)
    print(
        f"Of {len(cases)} cases, {share:.0%} are level or ahead, and {worse_than_random} worse than random play. "
        f"They took {time_ratio:.2f} of the peer's time."
    )
    return share >= MIN_SHARE_LEVEL and time_ratio <= MAX_TIME_RATIO and not worse_than_random


def main() -> int:
    envs = [task.env for task in suite.TASKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=envs, default=envs, metavar="ENV")
    parser.add_argument("--players", nargs="+", choices=(RANDOM, OURS, PEER), default=(RANDOM, OURS, PEER))
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--first_budget", action="store_true", help="leave out each task's larger budget")
    parser.add_argument("--again", action="store_true", help="first drop asyncrl's scores of these tasks")
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".peers", help="where the peer is installed")
    args = parser.parse_args()
    if absent := [package for module, package in ENGINES.items() if not importlib.util.find_spec(module)]:
        parser.error(f"the suite's envs need: pip install {' '.join(absent)}")
    if args.again:
        write_scores([row for row in suite.read_scores() if row["player"] != OURS or row["env"] not in args.tasks])
    peer: list[str] = []
    for seed in args.seeds:
        for task in (task for task in suite.TASKS if task.env in args.tasks):
            budgets = task.budgets[:1] if args.first_budget else task.budgets
            if RANDOM in args.players and missing(RANDOM, task, SEEDS[0], (0,)):
                keep(RANDOM, task, SEEDS[0], run_random(task, SEEDS[0]))
            if OURS in args.players:
                keep(OURS, task, seed, run_ours(task, seed, missing(OURS, task, seed, budgets)))
            if PEER in args.players and (wanted := missing(PEER, task, seed, budgets)):
                peer = peer or Peer(PEER, "stable_baselines3_suite.py").command(args.venvs)
                keep(PEER, task, seed, run_peer(peer, task, seed, wanted))
    return 0 if verdict(suite.read_scores()) else 1


if __name__ == "__main__":
    sys.exit(main())
