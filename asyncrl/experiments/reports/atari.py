"""Scores over several Atari games (Agarwal et al. 2021), and published scores for comparison."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from asyncrl.envs.atari.scores import RANDOM_AND_HUMAN

SOURCE = (
    "Published scores are training scores at 40M frames, from RLlib's rl-experiments. Those of A3C and Rainbow are "
    "read roughly from their papers' curves."
)
_GAMES = ("beam_rider", "breakout", "qbert", "space_invaders")
_PUBLISHED = {
    "impala": (2071, 385, 4068, 719),
    "a2c": (1401, 374, 3620, 692),
    "a3c": (3000, 150, 1000, 600),
    "ppo": (2807, 104, 11085, 671),
    "dqn": (2869, 287, 3921, 650),
    "c51": (4447, 410, 15780, 1025),
    "rainbow": (13000, 300, 20000, 2000),
    "apex": (6134, 123, 15302, 686),
}
_RESAMPLES = 2000
ATARI_5 = {"battle_zone": 0.3820, "double_dunk": 0.0679, "name_this_game": 0.3108, "phoenix": 0.1241, "qbert": 0.0805}
"""The games and their weights (Aitchison et al. 2023)."""


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The 95% interval, from resampling the runs within each game. None if a game has only one run."""


def published(algo: str, game: str | None) -> float | None:
    return _PUBLISHED[algo][_GAMES.index(game)] if algo in _PUBLISHED and game in _GAMES else None


def normalized(game: str | None, score: float | None) -> float | None:
    if score is None or game not in RANDOM_AND_HUMAN:
        return None
    random, human = RANDOM_AND_HUMAN[game]
    return (score - random) / (human - random)


def median(games: list[np.ndarray]) -> np.ndarray:
    """The median of the games' means. Each game is [..., runs]."""
    return np.median([scores.mean(-1) for scores in games], axis=0)


def iqm(games: list[np.ndarray]) -> np.ndarray:
    """The interquartile mean over the runs of all games."""
    pooled = np.sort(np.concatenate(games, -1), -1)
    count = pooled.shape[-1]
    return pooled[..., count // 4 : count - count // 4].mean(-1)


def atari_5(games: list[np.ndarray]) -> np.ndarray:
    """An estimate of the median over all 57 games, in percent, from the games of `ATARI_5` in that order."""
    logs = np.log1p(np.stack([100 * scores.mean(-1) for scores in games], -1).clip(min=0))
    return np.expm1(logs @ list(ATARI_5.values()))


def estimate(statistic: Callable[[list[np.ndarray]], np.ndarray], games: list[np.ndarray]) -> Estimate:
    random = np.random.default_rng(0)
    resampled = statistic([random.choice(scores, (_RESAMPLES, len(scores))) for scores in games])
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return Estimate(float(statistic(games)), (low, high) if min(map(len, games)) > 1 else None)
