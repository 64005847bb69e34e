"""Writes the files that `push` uploads. Together they are a small run folder."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.config.command_settings import PlaySettings, PushSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.plain_values import encode
from asyncrl.core.errors import RunError, SettingsError, listed
from asyncrl.experiments.push.model_card import VIDEO, model_card
from asyncrl.experiments.push.privacy import public_record
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import FORMAT_VERSION, write_json
from asyncrl.runs.hub import local_path
from asyncrl.runs.lookup import open_checkpoint, run_of
from asyncrl.runs.metrics import read_metrics
from asyncrl.runs.record import Record

logger = logging.getLogger(__name__)

_CURVE_KEYS = ("policy", "steps", "frames", "seconds", "progress", "score_mean", "return_mean", "eval_score_mean")
_CURVE_POINTS = 400


def write_contents(run: str, settings: PushSettings, folder: RunFolder) -> dict[str, Any]:
    """Fill the empty `folder`, and return the policy's scores."""
    source = local_path(run)
    checkpoints = _open_checkpoints(source, settings)
    policy, chosen = next(iter(checkpoints.items()))
    record = chosen["config"] | _overrides(settings)
    if not settings.opponent and record.get("eval_opponent") == "random":  # against itself, it would score 0
        settings = dataclasses.replace(settings, opponent="random")
    play = {name: getattr(settings, name) for name in settings_of(PlaySettings) if name not in ("checkpoint", "policy")}
    # It plays from a copy, since a run that is still training replaces its checkpoints.
    with tempfile.TemporaryDirectory(prefix="asyncrl-push-") as copy:
        _write_run(RunFolder(Path(copy)), checkpoints, record)
        scores = asyncrl.evaluate_run(copy, **play, episodes=settings.episodes)
        has_video = settings.video and _try_video(lambda: asyncrl.record_video(copy, folder.path / VIDEO, **play))
    public, removed = public_record(record, settings.keep)
    if removed:
        logger.warning(
            f"Left out {listed(removed)}, which may hold a path, an address or a credential. "
            f"If the policy needs one that is harmless, push again with --keep {removed[0]}."
        )
    _write_run(folder, checkpoints, public)
    _write_curve(RunFolder(run_of(source)), folder, policy, chosen["progress"]["steps"])
    (folder.path / "README.md").write_text(model_card(public, scores, settings, has_video), encoding="utf-8")
    return scores


def _open_checkpoints(source: Path, settings: PushSettings) -> dict[int, Checkpoint]:
    """By policy, with the chosen one first. A policy with a role needs those of the other roles to play."""
    chosen = open_checkpoint(source, settings.checkpoint, settings.policy)[1]
    checkpoints, record = {chosen.get("policy", 0): chosen}, chosen["config"]
    kind = "best" if settings.checkpoint == "best" else "latest"
    for policy in range(record["num_policies"]) if record.get("policy_mapping") else ():
        if policy not in checkpoints:
            checkpoints[policy] = open_checkpoint(run_of(source), kind, policy)[1]
    return checkpoints


def _overrides(settings: PushSettings) -> Record:
    """What the flags change about the env is saved, so that others play the env that gave the card's score."""
    given = {
        "eval_env_kwargs": encode(settings.eval_env_kwargs),
        "env_wrappers": settings.env_wrappers,
        "plugin": settings.plugin,
    }
    return json.loads(json.dumps({name: value for name, value in given.items() if value is not None}))


def _write_run(folder: RunFolder, checkpoints: Mapping[int, Checkpoint], record: Record) -> None:
    write_json(folder.config, record)
    write_json(folder.summary, {"format_version": FORMAT_VERSION, "policy": next(iter(checkpoints))})
    for policy, checkpoint in checkpoints.items():
        kept = {name: checkpoint[name] for name in ("spaces", "model", "progress")}
        folder.of_policy(policy).checkpoints().save_best(kept | {"config": record, "policy": policy, "learner": {}})


def _write_curve(source: RunFolder, folder: RunFolder, policy: int, steps: int) -> None:
    lines = [{"policy": 0} | line for line in read_metrics(source.metrics)]
    lines = [line for line in lines if line["policy"] == policy and line["steps"] <= steps]
    if points := lines[: -1 : len(lines) // _CURVE_POINTS + 1] + lines[-1:]:
        texts = (json.dumps({key: line[key] for key in _CURVE_KEYS if key in line}) for line in points)
        folder.metrics.write_text("\n".join(texts) + "\n")


def _try_video(record: Callable[[], object]) -> bool:
    try:
        record()
    except (SettingsError, RunError) as error:
        logger.warning(
            f"Pushing without a video. {str(error).strip().splitlines()[-1].partition('. ')[0].rstrip('.')}."
        )
        return False
    return True
