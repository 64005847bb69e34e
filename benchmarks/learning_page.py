"""Generates docs/results.md from docs/results/*.csv, and holds the pass thresholds of the sweeps in benchmarks/sweeps/.

The thresholds are a regression check for benchmarks/learning.py. The page shows only measurements.
"""

import csv
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import suite_table

from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.experiments.reports import atari

_ROOT = Path(__file__).resolve().parent.parent
SWEEPS, RESULTS, PAGE = _ROOT / "benchmarks/sweeps", _ROOT / "docs/results", _ROOT / "docs/results.md"

RunData = dict[str, str]


class Thresholds(NamedTuple):
    title: str
    minutes: float
    """The wall-time limit for each run."""
    scores: dict[str, float]
    """The minimum mean score over seeds, for each variant or env."""
    lead: tuple[str, str, float] | None = None
    """The first variant's mean must be above the second's, and by at least this much."""
    against_ppo: tuple[str, ...] = ()
    """Variants that must reach 90% of `ppo`'s score in the same number of steps, at twice its speed."""
    atari_5: float | None = None
    """The minimum Atari-5 score, for a sweep over its five games."""
    episodes: int = 30
    note: str = ""
    """Context for the figures, printed in the sweep's section of the page."""


_FORMS, _MIN_SCORE_RATIO, _MIN_SPEEDUP = ("impact", "clipped"), 0.9, 2
_RELEASE_DEFAULTS = "Without images, these figures are for the defaults of release 0.1.0."
_GUIDED = (
    "The defaults train with [guidance from the engine](envs.md#guidance-on-the-battle-maps): labels of each frame, "
    "and bonuses for travelling and aiming. The score counts only kills. The sections without guidance are below."
)
TARGETS = {
    "doom_battle_5m": Thresholds(
        "APPO on doom_battle, 5M frames", math.inf, {"doom_battle": 29}, episodes=100, note=_GUIDED
    ),
    "doom_battle_20m": Thresholds(
        "APPO on doom_battle with guidance, 20M frames", math.inf, {"doom_battle": 36}, episodes=100
    ),
    "doom_battle_10m": Thresholds(
        "R2D2 and IMPALA on doom_battle with guidance, 10M frames", math.inf, {"r2d2": 22, "impala": 22}, episodes=100
    ),
    "doom_battle2_20m": Thresholds(
        "APPO on doom_battle2 with guidance, 20M frames", math.inf, {"doom_battle2": 12}, episodes=100
    ),
    "btr_atari5": Thresholds("BTR on Atari-5 with sticky actions, 10M frames", math.inf, {}, atari_5=50),
    "btr_boxing": Thresholds("BTR on Boxing with sticky actions, 10M frames", math.inf, {"ALE/Boxing-v5": 80}),
    "btr_beam_rider": Thresholds(
        "BTR on BeamRider with sticky actions, 10M frames", math.inf, {"ALE/BeamRider-v5": 4000}
    ),
    "doom_battle_15": Thresholds("APPO on doom_battle without guidance, 15 minutes", 15, {"doom_battle": 17}),
    # 100 episodes, because there is one seed and a 30-episode mean can be off by two kills.
    "doom_battle_60": Thresholds(
        "APPO on doom_battle without guidance, one hour",
        60,
        {"doom_battle": 28},
        episodes=100,
        note="Without guidance the score levels off within the hour.",
    ),
    "pong": Thresholds("APPO on Pong", 25, {"atari_pong": 18}),
    "mujoco": Thresholds("APPO on MuJoCo, 10 minutes", 10, {"Hopper-v5": 2500, "Walker2d-v5": 4000, "Ant-v5": 4000}),
    "sac_half_cheetah": Thresholds(
        "SAC on HalfCheetah",
        20,
        {"HalfCheetah-v5": 9000},
        note="SAC's defaults were chosen on this task. The score depends on the seed: some settle early on a slow "
        "gait, and keep it. Stable-Baselines3's default SAC has 3,120 after 100,000 steps, which take "
        "it 22 minutes of CPU time beside a busy core (`benchmarks/peers/stable_baselines3_suite.py --algo SAC`, one "
        "seed). This run's curve passes that after 39 seconds and 163,000 steps.",
    ),
    "pong_impala": Thresholds("IMPALA on Pong, with and without an LSTM", 45, {"impala": 15, "impala_lstm": 15}),
    "pong_on_policy": Thresholds("PPO, A2C and A3C on Pong", 45, {"ppo": 15, "a2c": 15, "a3c": 15}),
    "pong_dqn": Thresholds("DQN and Rainbow on Pong", 45, {"dqn": 15, "rainbow": 15}),
    "pong_apex": Thresholds("Ape-X and R2D2 on Pong", 45, {"apex": 15, "r2d2": 15}),
    "pong_flicker": Thresholds(
        "R2D2 on flickering Pong, with and without an LSTM",
        45,
        {},
        ("lstm", "feed_forward", 5),
        note="Half of the frames are blanked, so the task needs memory.",
    ),
    "atari": Thresholds(
        "APPO on four more Atari games",
        20,
        {"atari_breakout": 30, "atari_beam_rider": 600, "atari_qbert": 1500, "atari_space_invaders": 400},
    ),
    # Random play scores 148 (Mnih et al. 2015).
    "data_efficient": Thresholds(
        "Rainbow and DQN after 100K steps",
        math.inf,
        {"rainbow": 149},
        ("rainbow", "dqn", 0),
        note="The game is SpaceInvaders, and Rainbow uses `--preset data_efficient`. DQN with its defaults makes only "
        "about 700 updates in 100K steps, so it is a weak baseline.",
    ),
    # In order: Gymnasium's threshold, half the maximum return, the human score (Wang et al. 2016), five net kills.
    "untuned": Thresholds(
        "APPO on held-out tasks",
        10,
        {"acrobot": -100, "double_pendulum": 4680, "boxing": 12, "defend_the_center": 5},
        note="These tasks were not used to choose the defaults. The Boxing score starts to rise only at about 2M "
        "frames, so the result of a 10-minute run depends strongly on CPU speed. " + _RELEASE_DEFAULTS,
    ),
    "forms_doom_battle": Thresholds(
        "APPO's two forms and PPO on doom_battle without guidance",
        math.inf,
        {},
        against_ppo=_FORMS,
        note="`impact` and `clipped` are the values of `--appo_form`. All three variants train on each step twice. "
        "Asynchrony gains little on two cores, because synchronous PPO already keeps both busy: `cpu_percent` "
        "averages 193 for PPO and 197 for APPO.",
    ),
    "forms_half_cheetah": Thresholds(
        "APPO's two forms and PPO on HalfCheetah", math.inf, {}, against_ppo=_FORMS, note=_RELEASE_DEFAULTS
    ),
}
_OUTCOMES = {True: "met", False: "missed"}
_HEAD = """# Results

<!-- Generated from docs/results/*.csv. Edit benchmarks/learning_page.py and run it; do not edit this page. -->

Scores and learning curves with the default settings. [Performance](performance.md) has throughput and memory use.

## Method

- **Settings.** Each [sweep file](../benchmarks/sweeps) sets only the algorithm, the env, the seeds, the stopping
  condition and any option under comparison. None of these seeds was used for tuning.
- **Score.** The mean over the episodes of `asyncrl evaluate` on the final checkpoint, with their standard deviation.
  Actor-critic policies sample their actions. Q-learning policies are epsilon-greedy with `eval_epsilon`.
- **Minutes.** Wall time from launch to exit. Speed ratios compare the slowest seed of each variant.
- **Curves.** The mean score of the last 100 training episodes, plotted by [`asyncrl report`](experiments.md#report).
  This moving average lags behind the current policy.
- **Early stopping.** Runs on standard Pong stop when the moving average reaches 18 (APPO), 13 (Ape-X and R2D2, whose
  high-epsilon envs lower it) or 17 (the others), so their scores are not the best that each algorithm can reach.
- **Atari.** Only the `ALE/...-v5` envs have sticky actions. In the others a greedy policy may repeat its trajectory.
"""
_SUITE = """## APPO on small tasks and budgets

`python benchmarks/suite.py`. Hardware: {machines}.

asyncrl gets the flags shown and `--train_for_steps`. The peer is Stable-Baselines3 2.9's default PPO on flattened
observations, which has no memory. A score is the mean of 30 episodes with sampled actions after training, or of 100 for
the tasks that start at 50,000 steps. The number of seeds is in brackets. Seconds include start-up: asyncrl's are by
the clock, and the peer's are the CPU time of its one thread. No APPO default was chosen on a held-out task.
"""
_PUBLISHED = """## Published results

These figures are for reference. None of these experiments has been reproduced at full length with asyncrl.

| task | published score | source |
|---|---|---|
| doom_battle | 4.3 at 10M frames, 10.7 at 20M, 28 at 100M and 42 at 1B | Sample Factory (Petrenko et al. 2020) |
| Pong | 18 to 19 at about 10M frames: 5 to 7 minutes on 32 workers and a GPU | IMPACT (Luo et al. 2020) |
| HalfCheetah-v2 | 9,000 in 2 to 3 hours on 16 workers | IMPACT |
| Flickering Pong | -18.6 with a recurrent core and -21 without, at 1M steps | ChainerRL |
| Breakout, BeamRider, Qbert, SpaceInvaders | PPO at 40M frames: 104, 2,807, 11,085 and 671 | RLlib's rl-experiments |
| The same four | IMPALA at 40M frames: 385, 2,071, 4,068 and 719 | RLlib's rl-experiments |

The published doom_battle figures are read from a plot of the logged reward, which may include reward shaping.
asyncrl's doom_battle scores count only kills. The published run had no guidance from the engine.
"""


def read_runs(name: str) -> list[RunData]:
    path = RESULTS / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def verdicts(name: str, runs: list[RunData]) -> Iterator[tuple[str, bool]]:
    """A message and a pass flag for each of the sweep's thresholds."""
    target = TARGETS[name]
    for group, minimum in target.scores.items():
        score, minutes = _score_and_minutes(runs, group)
        yield _verdict(f"{group} scores {score:,.1f}", score >= minimum, minimum, minutes, target.minutes)
    if target.atari_5 is not None:
        score, minutes = _atari_5(runs), max(float(run["minutes"]) for run in runs)
        yield _verdict(f"Atari-5 is {score:.1f}", score >= target.atari_5, target.atari_5, minutes, target.minutes)
    if target.lead:
        first, second, minimum = target.lead
        scores, times = zip(_score_and_minutes(runs, first), _score_and_minutes(runs, second), strict=True)
        lead = scores[0] - scores[1]
        text = f"{first} leads {second} by {lead:,.1f}"
        yield _verdict(text, lead > 0 and lead >= minimum, minimum, max(times), target.minutes)
    for group in target.against_ppo:
        (score, minutes), (ppo_score, ppo_minutes) = _score_and_minutes(runs, group), _score_and_minutes(runs, "ppo")
        passed = score >= _MIN_SCORE_RATIO * ppo_score and ppo_minutes / minutes >= _MIN_SPEEDUP
        threshold = f"{_MIN_SCORE_RATIO:.0%} at {_MIN_SPEEDUP}"
        yield f"{_ppo_comparison(runs, group)}, against a target of {threshold}: {_OUTCOMES[passed]}.", passed


def _score_and_minutes(runs: list[RunData], group: str) -> tuple[float, float]:
    """The group's mean score over seeds, and the wall time of its longest run."""
    selected = [run for run in runs if run["group"] == group]
    return statistics.fmean(float(x["score"]) for x in selected), max(float(x["minutes"]) for x in selected)


def _atari_5(runs: list[RunData]) -> float:
    games = [
        [atari.normalized(game, float(run["score"])) for run in runs if named_protocol(run["group"]).game == game]
        for game in atari.ATARI_5
    ]
    return float(atari.atari_5([np.array(scores) for scores in games]))


def _ppo_comparison(runs: list[RunData], group: str) -> str:
    (score, minutes), (ppo_score, ppo_minutes) = _score_and_minutes(runs, group), _score_and_minutes(runs, "ppo")
    return f"{group} reaches {score / ppo_score:.0%} of PPO's score at {ppo_minutes / minutes:.2f} times its speed"


def _verdict(text: str, score_passed: bool, minimum: float, minutes: float, max_minutes: float) -> tuple[str, bool]:
    passed, threshold = score_passed and minutes <= max_minutes, f"{minimum:,}"
    if math.isfinite(max_minutes):
        threshold += f" within {max_minutes}"
    return f"{text} within {minutes:.1f} minutes, against a target of {threshold}: {_OUTCOMES[passed]}.", passed


def _summary(name: str, runs: list[RunData]) -> Iterator[str]:
    """The figures that the table of runs does not show: means over seeds, Atari-5, and ratios to PPO."""
    seed_counts = Counter(run["group"] for run in runs)
    for group, count in seed_counts.items():
        if count > 1:
            yield f"- {group}: mean score {_score_and_minutes(runs, group)[0]:,.1f} over {count} seeds."
    if TARGETS[name].atari_5 is not None:
        yield f"- [Atari-5](experiments.md#report): {_atari_5(runs):.1f}% of the human score."
    for group in TARGETS[name].against_ppo:
        yield f"- In the same number of steps, {_ppo_comparison(runs, group)}."


def _versions(runs: Iterable[RunData]) -> list[str]:
    return list(dict.fromkeys(run["versions"] for run in runs))


def _section(name: str, runs: list[RunData], show_versions: bool) -> Iterator[str]:
    yield f"## {TARGETS[name].title}\n"
    yield f"`python benchmarks/learning.py {name}`\n"
    if show_versions:
        yield f"Software: {'; '.join(_versions(runs))}.\n"
    if note := TARGETS[name].note:
        yield f"{note}\n"
    yield "| run | seed | score | stdev | episodes | frames | minutes | hardware |\n|---|---|---|---|---|---|---|---|"
    for x in runs:
        scores = f"{float(x['score']):,.1f} | {float(x['stdev']):,.1f} | {x['episodes']}"
        cost = f"{int(x['frames']) / 1e6:.2f}M | {float(x['minutes']):.1f} | {x['machine']}"
        yield f"| {x['group']} | {x['seed']} | {scores} | {cost} |"
    if summary := list(_summary(name, runs)):
        yield "\n" + "\n".join(summary)
    yield f"\n![Training score against frames and wall time](results/{name}.png)\n"
    yield f"[Curve data (CSV)](results/{name}_curves.csv)\n"


def page() -> str:
    measured = {name: read_runs(name) for name in TARGETS}
    versions = _versions(run for runs in measured.values() for run in runs)
    lines = [_HEAD]
    if len(versions) == 1:
        lines[0] += f"- **Software.** {versions[0]}.\n"
    if scores := suite_table.read_scores():
        machines = "; ".join(dict.fromkeys(row["machine"] for row in scores))
        lines += [_SUITE.format(machines=machines), *suite_table.table(scores), ""]
    for name, runs in measured.items():
        if runs:
            lines += _section(name, runs, show_versions=len(versions) > 1)
    if missing := [name for name, runs in measured.items() if not runs]:
        lines += ["## Not run\n", *(f"- {TARGETS[x].title}: `python benchmarks/learning.py {x}`" for x in missing), ""]
    return "\n".join([*lines, _PUBLISHED])


if __name__ == "__main__":
    PAGE.write_text(page())
