"""Scoring a checkpoint on fresh envs."""

import contextlib
import logging
import statistics
from collections.abc import Generator
from pathlib import Path
from typing import Any

from asyncrl.config.command_settings import EvaluateSettings
from asyncrl.config.fields import build
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.devices import find_device
from asyncrl.evaluation.episodes import Episode
from asyncrl.evaluation.player import Player
from asyncrl.evaluation.players import open_player
from asyncrl.evaluation.quota import Quota
from asyncrl.evaluation.video import Video
from asyncrl.evaluation.watching import show_episodes
from asyncrl.runs.lookup import PathLike

logger = logging.getLogger(__name__)

_OUTCOMES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}


def evaluate_run(run_dir: PathLike, **settings: Any) -> dict[str, Any]:
    """Score a run, and return what `evaluate --json` prints.

    The keywords are that command's flags: env, env_wrappers, eval_env_kwargs, plugin, episodes, frames, deterministic,
    checkpoint, policy, opponent, seed, max_episode_steps, num_envs and device.
    """
    options = build(EvaluateSettings, settings)
    device = find_device(settings.get("device", options.device))  # `build` would take auto for the default
    path, player = open_player(run_dir, options, options.num_envs, device)
    with contextlib.closing(player.env_spec):
        result = summarize(list(play_sample(player, options)), player.env_spec, options.deterministic, options.opponent)
    if result["warning"]:
        logger.warning(result["warning"])
    return result | {"env": player.env_spec.name, "checkpoint": str(path), "steps": player.trained_steps}


def play_sample(player: Player, settings: EvaluateSettings, video: Path | None = None) -> Generator[Episode]:
    """Play the evaluation's episodes. One that exceeds the frame budget is finished, to avoid a bias to short ones."""
    quota = Quota(settings.episodes, settings.frames and -(-settings.frames // player.env_spec.frame_skip))
    if video:
        with contextlib.closing(Video(video)) as screen:
            [recorded] = show_episodes(player, screen, 1)
        quota.record(0, recorded.steps)
        yield recorded
    if quota.counts(first := 1 if video else 0):
        yield from player.play_all(quota, first)


def summarize(
    episodes: list[Episode], env_spec: EnvSpec, deterministic: bool, opponent: str | None = None
) -> dict[str, Any]:
    deterministic = deterministic and opponent != "random"  # its games are a real sample, even if some repeat
    scores, distinct = [episode.score for episode in episodes], len({episode.fingerprint for episode in episodes})
    outcomes = [episode.outcome for episode in episodes if episode.outcome is not None]
    warning = None
    if distinct < len(scores) and (deterministic or distinct == 1):
        warning = (
            f"Only {distinct} of these {len(scores)} episodes {'is' if distinct == 1 else 'are'} distinct, and the "
            "rest are exact repeats. For a real sample, sample the actions or let the env's start vary with its seed."
        )
    return {
        "episodes": len(scores),
        "scores": scores,
        "mean": statistics.fmean(scores),
        "median": statistics.median(scores),
        "stdev": statistics.stdev(scores) if len(scores) > 1 else 0.0,
        "min": min(scores),
        "max": max(scores),
        "capped": sum(episode.capped for episode in episodes),
        "distinct": distinct,
        "warning": warning,
        "frames": sum(episode.steps for episode in episodes) * env_spec.frame_skip,
        **{name: outcomes.count(x) / len(outcomes) for name, x in _OUTCOMES.items() if outcomes},
        **env_spec.score_metrics(statistics.fmean(scores)),
        **({"protocol": env_spec.protocol.describe()} if env_spec.protocol else {}),
    }
