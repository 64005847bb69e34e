"""Scoring a checkpoint on fresh envs."""

import statistics
from typing import Any

from asyncrl.config.fields import build
from asyncrl.config.playing import EvaluateSettings
from asyncrl.playing.episodes import Player
from asyncrl.playing.source import PathLike


def evaluate_run(run_dir: PathLike, **settings: Any) -> dict[str, Any]:
    """Score a run, and return what `evaluate --json` prints.

    The keywords are that command's flags: env, episodes, deterministic, checkpoint, seed and max_episode_steps.
    """
    options = build(EvaluateSettings, settings)
    player = Player(run_dir, options)
    with player.make_env() as env:
        episodes = [player.play(env, index) for index in range(options.episodes)]
    scores = [episode.score for episode in episodes]
    return {
        "episodes": len(scores),
        "scores": scores,
        "mean": statistics.fmean(scores),
        "median": statistics.median(scores),
        "stdev": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "min": min(scores),
        "max": max(scores),
        "capped": sum(episode.capped for episode in episodes),
        "env": player.task.name,
        "checkpoint": str(player.checkpoint_path),
        "steps": player.trained_steps,
    }
