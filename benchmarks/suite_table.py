"""The suite's tasks, its kept scores, and the table that docs/results.md shows of them."""

import csv
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SCORES = Path(__file__).resolve().parent.parent / "docs/results/suite.csv"
COLUMNS = ("player", "env", "steps", "seed", "score", "seconds", "machine")
OURS, PEER, RANDOM = "asyncrl", "stable-baselines3", "random"
LEVEL = 0.05
"""A score is level with the peer's within this share of the way from random play to that."""

Row = dict[str, str]


class Task(NamedTuple):
    env: str
    held_out: bool = False
    """Never use such a task to choose a default."""
    small: bool = False
    flags: str = ""

    @property
    def budgets(self) -> tuple[int, int]:
        return (50_000, 250_000) if self.small else (200_000, 1_000_000)

    @property
    def episodes(self) -> int:
        return 100 if self.small else 30


TASKS = (
    Task("CartPole-v1", small=True),
    Task("Pendulum-v1", small=True),
    Task("MountainCar-v0", small=True),
    Task("FrozenLake-v1", small=True),
    Task("LunarLanderContinuous-v3"),
    Task("Hopper-v5"),
    Task("Walker2d-v5"),
    Task("MiniGrid-DoorKey-5x5-v0"),
    Task("MinAtar/Breakout-v1"),
    Task("popgym-RepeatPreviousEasy-v0", flags="--use_rnn"),
    Task("Acrobot-v1", held_out=True, small=True),
    Task("Taxi-v4", held_out=True, small=True),
    Task("LunarLander-v3", held_out=True),
    Task("HalfCheetah-v5", held_out=True),
    Task("dm_control/cartpole-swingup-v0", held_out=True),
)


def read_scores(path: Path = SCORES) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def select(rows: list[Row], player: str, task: Task, steps: int) -> list[Row]:
    return [row for row in rows if (row["player"], row["env"], int(row["steps"])) == (player, task.env, steps)]


def mean(rows: list[Row], column: str = "score") -> float:
    return statistics.fmean(float(row[column]) for row in rows)


def is_level_or_ahead(ours: float, peer: float, random: float) -> bool:
    return ours >= peer - LEVEL * abs(peer - random)


def compared(rows: list[Row]) -> Iterator[tuple[list[Row], list[Row], list[Row]]]:
    """The rows of asyncrl, the peer and random play, for each task and budget that has all three."""
    for task in TASKS:
        for steps in task.budgets:
            found = select(rows, OURS, task, steps), select(rows, PEER, task, steps), select(rows, RANDOM, task, 0)
            if all(found):
                yield found


def share_level_and_time_ratio(rows: list[Row]) -> tuple[float, float]:
    cases = list(compared(rows))
    ours, peer = (sum(mean(case[side], "seconds") for case in cases) for side in (0, 1))
    return statistics.fmean(is_level_or_ahead(*map(mean, case)) for case in cases), ours / peer


def table(rows: list[Row]) -> Iterator[str]:
    """It has a task's first budget, and any other that has been run."""
    yield "| `asyncrl train --env` | random | steps | asyncrl | seconds | Stable-Baselines3 | seconds |"
    yield "|---|---|---|---|---|---|---|"
    for task in TASKS:
        name = f"`{task.env} {task.flags}".rstrip() + ("` (held out)" if task.held_out else "`")
        first = [name, _score(mean(random)) if (random := select(rows, RANDOM, task, 0)) else ""]
        for steps in task.budgets:
            if steps > task.budgets[0] and not select(rows, OURS, task, steps):
                continue
            cells = [cell for player in (OURS, PEER) for cell in _cells(select(rows, player, task, steps))]
            yield f"| {' | '.join([*first, f'{steps:,}', *cells])} |"
            first = ["", ""]


def _cells(rows: list[Row]) -> tuple[str, str]:
    return (f"{_score(mean(rows))} ({len(rows)})", f"{mean(rows, 'seconds'):,.0f}") if rows else ("not run", "")


def _score(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.1f}" if abs(score) >= 2 else f"{score:.2f}"
