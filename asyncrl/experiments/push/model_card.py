"""The README.md of a pushed run. The Hub reads the score from its metadata."""

import json
import re
import shlex
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

import asyncrl
from asyncrl.config.command_settings import PushSettings
from asyncrl.config.fields import defaults
from asyncrl.envs.named_wrappers import TRUSTED, named_wrappers
from asyncrl.envs.registry import refers_to_code
from asyncrl.envs.suites import kwargs_may_name_code
from asyncrl.experiments.push.privacy import without_folder
from asyncrl.runs.record import Record

VIDEO = "replay.mp4"  # the Hub shows a file of this name beside the card
_TASK = "reinforcement-learning"


def model_card(record: Record, scores: dict[str, Any], settings: PushSettings, has_video: bool) -> str:
    """`record` is the public one, and `scores` is what `evaluate_run` returned."""
    env, algo, score = without_folder(scores["env"]), record["algo"], f"{scores['mean']:.2f} +/- {scores['stdev']:.2f}"
    result = EvalResult(
        task_type=_TASK,
        task_name=_TASK,
        dataset_type=env,
        dataset_name=env,
        metric_type="mean_reward",
        metric_name="mean_reward",
        metric_value=score,
        verified=False,
    )
    metadata = ModelCardData(
        library_name="asyncrl",
        pipeline_tag=_TASK,
        tags=[_TASK, f"deep-{_TASK}", "asyncrl", env],
        model_name=algo.upper(),
        eval_results=[result],
    )
    address, flags = f"hf://{settings.repo}", _flags_to_load(record, env, settings)
    actions = "greedy" if settings.deterministic else "sampled"
    opponent = {None: "", "random": " against random play"}.get(settings.opponent, " against another run's policy")
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_as_text(algo.upper())} on {_as_text(env)}",
        f"Trained with asyncrl {asyncrl.__version__} for {scores['steps']:,} steps. It scores **{score}**{opponent}: "
        f"the mean and standard deviation of {scores['episodes']} episodes with {actions} actions.",
        "To score it, with asyncrl and its `hub` extra installed:",
        "    " + " ".join(shlex.join(["asyncrl", "evaluate", address, *flags]).splitlines()),
        "`asyncrl enjoy` shows it playing, and `asyncrl.load_policy` loads it in Python, from the same address. "
        "`config.json` has its settings." + (f" [{VIDEO}]({VIDEO}) is one episode." if has_video else ""),
    ]
    if record["task_source"] == "code" or record.get("plugin"):
        paragraphs.append("It needs code that is not in this repository, which runs only if you name it as above.")
    return "\n\n".join(paragraphs) + "\n"


def _flags_to_load(record: Record, env: str, settings: PushSettings) -> list[str]:
    flags = []
    if env != record["env"] or refers_to_code(env) or kwargs_may_name_code(record):
        flags += ["--env", env]
    if record.get("plugin"):
        flags += ["--plugin", record["plugin"]]
    if any(wrapper.name not in TRUSTED for wrapper in named_wrappers(record.get("env_wrappers", ()))):
        flags += ["--env_wrappers", json.dumps(record["env_wrappers"])]
    if settings.max_episode_steps != defaults(PushSettings)["max_episode_steps"]:
        flags += ["--max_episode_steps", str(settings.max_episode_steps)]
    if settings.opponent == "random":
        flags += ["--opponent", "random"]
    return flags + (["--deterministic"] if settings.deterministic else [])


def _as_text(text: str) -> str:
    """Escaped, so that neither Markdown nor HTML reads anything into it."""
    return re.sub(r"([\\`*_\[\]<>&|~#!$])", r"\\\1", " ".join(text.split()))
