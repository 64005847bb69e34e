"""The `evaluate` command."""

from typing import Any

import asyncrl
from asyncrl.cli.command import Command
from asyncrl.cli.output import OutputFlags, output
from asyncrl.config.command_settings import EvaluateSettings
from asyncrl.config.fields import coerce
from asyncrl.core.plugins import load_plugin


def _evaluate(run: str, flags: dict[str, Any]) -> None:
    with output(flags, describe_scores) as show:
        load_plugin(flags)
        settings = coerce(EvaluateSettings, flags)
        show(asyncrl.evaluate_run(run, **settings))


def describe_scores(result: dict[str, Any]) -> str:
    statistics = "  ".join(f"{name} {result[name]:.5g}" for name in ("mean", "median", "stdev", "min", "max"))
    lines = [f"{result['env']} after {result['steps']:,} steps, {result['episodes']} episodes", statistics]
    if "win_rate" in result:
        lines.append("won {win_rate:.1%}  drew {draw_rate:.1%}  lost {loss_rate:.1%}".format(**result))
    if protocol := result.get("protocol"):
        lines.append("protocol: " + ", ".join(f"{name} {value}" for name, value in protocol.items()))
    if result.get("human_normalized_score") is not None:
        lines.append(f"human-normalised {result['human_normalized_score']:.1%}")
    if result["capped"]:
        lines.append(f"{result['capped']} of them did not end, and were cut off at the cap.")
    return "\n".join(lines)


COMMAND = Command(
    "evaluate",
    "Score a checkpoint on fresh envs. RUN is a run's folder.",
    (EvaluateSettings, OutputFlags),
    _evaluate,
    takes="RUN",
)
