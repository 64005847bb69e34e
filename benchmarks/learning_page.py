"""The targets of the sweeps in benchmarks/sweeps/, and docs/results.md, which this writes from docs/results/."""

import csv
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parent.parent
SWEEPS, RESULTS, PAGE = _ROOT / "benchmarks/sweeps", _ROOT / "docs/results", _ROOT / "docs/results.md"

RunData = dict[str, str]


class Target(NamedTuple):
    title: str
    minutes: float
    """The most that any run may take."""
    scores: dict[str, float]
    """The least mean over the seeds, for each variant or env."""
    lead: tuple[str, str, float] | None = None
    """The first variant's mean must be above the second's, and by at least this much."""
    against_ppo: tuple[str, ...] = ()
    """Variants that should learn about as much as `ppo` from the same steps, at twice its speed."""
    episodes: int = 30
    remark: str = ""
    """What a reader needs in order to weigh the figures."""


_FORMS, _ABOUT_AS_MUCH, _SPEED_OVER_PPO = ("impact", "clipped"), 0.9, 2
TARGETS = {
    "doom_battle_15": Target("APPO on doom_battle, 15 minutes", 15, {"doom_battle": 17}),
    # It has one seed, and a mean of 30 episodes can be two kills out.
    "doom_battle_60": Target(
        "APPO on doom_battle, an hour",
        60,
        {"doom_battle": 28},
        episodes=100,
        remark="More frames do not help: on a 2 GHz Xeon, the same command gets 26.8 from 9.5M. In 12 episodes, "
        "the agent below never died and ran out of ammo once. In the one whose turns were counted, about half its "
        "steps were the fastest turn one way. Shorter runs of one seed each found no way out: with `--exploration_loss "
        "symmetric_kl --exploration_loss_coeff 0.003 --gamma 0.99 --batch_size 512` the agent spins too, and its "
        "training score levels off at 24 by 7M frames. SOAP, in batches of 256 to 1024, did no better than Adam "
        "in the same minutes.",
    ),
    "pong": Target("APPO on Pong", 25, {"atari_pong": 18}),
    "half_cheetah": Target("APPO on HalfCheetah", 30, {"HalfCheetah-v5": 6000}),
    "pong_impala": Target("IMPALA on Pong, with and without an LSTM", 45, {"impala": 15, "impala_lstm": 15}),
    "pong_on_policy": Target("PPO, A2C and A3C on Pong", 45, {"ppo": 15, "a2c": 15, "a3c": 15}),
    "pong_dqn": Target("DQN and Rainbow on Pong", 45, {"dqn": 15, "rainbow": 15}),
    "pong_apex": Target("Ape-X and R2D2 on Pong", 45, {"apex": 15, "r2d2": 15}),
    "pong_flicker": Target("R2D2 on flickering Pong, with and without its LSTM", 45, {}, ("lstm", "feed_forward", 5)),
    "atari": Target(
        "APPO on four more Atari games",
        20,
        {"atari_breakout": 30, "atari_beam_rider": 600, "atari_qbert": 1500, "atari_space_invaders": 400},
    ),
    # Random play scores 148 (Mnih et al. 2015).
    "data_efficient": Target(
        "Rainbow and DQN after 100K steps",
        math.inf,
        {"rainbow": 149},
        ("rainbow", "dqn", 0),
        remark="The game is SpaceInvaders. Bare DQN makes only about 700 updates in these steps: it is a weak rival.",
    ),
    # Gymnasium's threshold, half the most that there is, a human's score (Wang et al. 2016), and five net kills.
    "untuned": Target(
        "APPO on tasks that it was not tuned on",
        10,
        {"acrobot": -100, "double_pendulum": 4680, "boxing": 12, "defend_the_center": 5},
        remark="Boxing starts to rise only at about 2M frames, so its score depends on the CPU: on one that made 3.3M "
        "frames in the same time, the same command and seed scored 13.1.",
    ),
    "forms_doom_battle": Target(
        "APPO's two forms and PPO on doom_battle",
        math.inf,
        {},
        against_ppo=_FORMS,
        remark="On two cores, APPO has no idle time to win back: `cpu_percent` averages 193 for PPO, which collects "
        "and learns by turns, and 197 for APPO. All three train on each step twice.",
    ),
    "forms_half_cheetah": Target("APPO's two forms and PPO on HalfCheetah", math.inf, {}, against_ppo=_FORMS),
}
_WORDS = {True: "met", False: "**missed**"}
_HEAD = """# Results

<!-- Written by benchmarks/learning.py. Edit benchmarks/learning_page.py, not this page. -->

These runs have the default settings: each [sweep file](../benchmarks/sweeps) gives only the algorithm (with its form,
core or preset, where that is what is compared), the env, the seeds and when to stop. No seed here was used for tuning.
A score is `asyncrl evaluate` on the final checkpoint: an actor-critic samples its actions, and a Q learner is greedy
but for `eval_epsilon`. Minutes are wall time from the command to its exit. The curves are
[`report`](experiments.md#report)'s: the mean of the last 100 training episodes, which lags behind the policy.

Runs on plain Pong stop when that mean reaches 18 (APPO), 13 (Ape-X and R2D2, whose exploring envs pull it down) or 17
(the rest), so their scores are not the best that each can do. The Atari games have no sticky actions, so a greedy
policy may repeat one rally.
"""
_PUBLISHED = """## Published results, for scale

None of these was run to its full length here, for want of compute.

| task | published | by |
|---|---|---|
| doom_battle | 4.3 at 10M frames, 10.7 at 20M, 28 at 100M and 42 at 1B | Sample Factory (Petrenko et al. 2020) |
| Pong | 18 to 19 at about 10M frames: 5 to 7 minutes on 32 workers and a GPU | IMPACT (Luo et al. 2020) |
| HalfCheetah-v2 | 9,000 in 2 to 3 hours on 16 workers | IMPACT |
| Flickering Pong | -18.6 with a recurrent core and -21 without, at 1M steps | ChainerRL |
| Breakout, BeamRider, Qbert, SpaceInvaders | PPO at 40M frames: 104, 2,807, 11,085 and 671 | RLlib's rl-experiments |
| The same four | IMPALA at 40M frames: 385, 2,071, 4,068 and 719 | RLlib's rl-experiments |

The doom_battle figures are read from a curve of the logged reward, which may include shaping. Ours are kills alone.
"""


def read_runs(name: str) -> list[RunData]:
    path = RESULTS / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def verdicts(name: str, runs: list[RunData]) -> Iterator[tuple[str, bool]]:
    target = TARGETS[name]
    for group, least in target.scores.items():
        score, minutes = _reached(runs, group)
        yield _verdict(f"{group} scores {score:,.1f}", score >= least, least, minutes, target.minutes)
    if target.lead:
        first, second, least = target.lead
        scores, times = zip(_reached(runs, first), _reached(runs, second), strict=True)
        lead = scores[0] - scores[1]
        text = f"{first} leads {second} by {lead:,.1f}"
        yield _verdict(text, lead > 0 and lead >= least, least, max(times), target.minutes)
    for group in target.against_ppo:
        (score, minutes), (rival, rival_minutes) = _reached(runs, group), _reached(runs, "ppo")
        share, speed = score / rival, rival_minutes / minutes
        hit = score >= _ABOUT_AS_MUCH * rival and speed >= _SPEED_OVER_PPO
        text = f"From the same steps, {group} gets {share:.0%} of PPO's score at {speed:.2f} times its speed"
        yield f"{text}, against a target of {_ABOUT_AS_MUCH:.0%} at {_SPEED_OVER_PPO}: {_WORDS[hit]}.", hit


def _reached(runs: list[RunData], group: str) -> tuple[float, float]:
    """Its mean score, and its longest run's minutes."""
    own = [run for run in runs if run["group"] == group]
    return statistics.fmean(float(x["score"]) for x in own), max(float(x["minutes"]) for x in own)


def _verdict(text: str, enough: bool, least: float, minutes: float, most: float) -> tuple[str, bool]:
    hit, target = enough and minutes <= most, f"{least:,}" + f" within {most}" * math.isfinite(most)
    return f"{text} within {minutes:.1f} minutes, against a target of {target}: {_WORDS[hit]}.", hit


def _section(name: str, runs: list[RunData]) -> Iterator[str]:
    yield f"## {TARGETS[name].title}\n"
    yield "\n".join(f"- {text}" for text, _ in verdicts(name, runs)) + "\n"
    if remark := TARGETS[name].remark:
        yield f"{remark}\n"
    yield f"![The score by frames and by time](results/{name}.png)\n"
    yield "| | seed | score | stdev | episodes | frames | minutes | machine |\n|---|---|---|---|---|---|---|---|"
    for x in runs:
        scores = f"{float(x['score']):,.1f} | {float(x['stdev']):,.1f} | {x['episodes']}"
        cost = f"{int(x['frames']) / 1e6:.2f}M | {float(x['minutes']):.1f} | {x['machine']}"
        yield f"| {x['group']} | {x['seed']} | {scores} | {cost} |"
    versions = "; ".join(dict.fromkeys(x["versions"] for x in runs))
    yield f"\n`python benchmarks/learning.py {name}`, with {versions}. [The curves](results/{name}_curves.csv).\n"


def page() -> str:
    lines, measured = [_HEAD], {name: read_runs(name) for name in TARGETS}
    for name, runs in measured.items():
        lines += _section(name, runs) if runs else ()
    if missing := [name for name, runs in measured.items() if not runs]:
        lines += ["## Not run\n", *(f"- {TARGETS[x].title}: `python benchmarks/learning.py {x}`" for x in missing), ""]
    return "\n".join([*lines, _PUBLISHED])


if __name__ == "__main__":
    PAGE.write_text(page())
