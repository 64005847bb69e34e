"""`--schedule`: settings that take other values as a run goes on."""

import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any

from asyncrl.config.context import Settings
from asyncrl.config.fields import AUTO, parse_int, parse_json
from asyncrl.core.errors import SettingsError, listed, nearest

Stages = tuple[tuple[int, Settings], ...]
"""Each has a number of steps, and the settings that change then."""

SCHEDULABLE = ("learning_rate", "batch_size", "gamma", "gae_lambda", "exploration_loss_coeff", "reward_info_coeff")
_EXAMPLE = '[["1M", {"gamma": 0.995}]]'


def parse_stages(value: Any, typed: Callable[[Mapping[str, Any]], Settings]) -> Stages:
    """`typed` converts and checks one stage's values."""
    problem = f"must be [step, settings] pairs in rising order of steps, such as '{_EXAMPLE}'."
    try:
        stages = [(parse_int(step), {**changes}) for step, changes in parse_json(value, _EXAMPLE)]
    except (TypeError, ValueError):
        raise ValueError(problem) from None
    if any(a >= b for a, b in itertools.pairwise([0, *(step for step, _ in stages)])):
        raise ValueError(f"{problem} The first step must be above 0.")
    for name in (name for _, changes in stages for name in changes if name not in SCHEDULABLE):
        raise ValueError(f"only {listed(SCHEDULABLE)} can change, and not {name}.{nearest(str(name), SCHEDULABLE)}")
    try:
        result = tuple((step, typed(changes)) for step, changes in stages)
    except SettingsError as error:
        raise ValueError(str(error)) from None
    if any(x is AUTO for _, changes in result for x in changes.values()):
        raise ValueError("each setting needs a number, and not auto.")
    return result


def scheduled_at(stages: Stages, steps: float) -> Settings:
    """The latest value of each setting that has changed by then."""
    return {name: x for start, changes in stages if start <= steps for name, x in changes.items()}


def without(stages: Stages, names: Container[str]) -> Stages:
    kept = ((start, {name: x for name, x in changes.items() if name not in names}) for start, changes in stages)
    return tuple((start, changes) for start, changes in kept if changes)


def taken_over(s: Mapping[str, Any]) -> dict[str, str]:
    """The schedulable settings that something else changes in this run, each with the flag that does so."""
    mutated = ["learning_rate", "exploration_loss_coeff", *["gamma"] * s["pbt_optimize_gamma"]] * s["with_pbt"]
    own_rate = [] if s["lr_schedule"] in ("constant", "linear_decay") else ["learning_rate"]
    return dict.fromkeys(own_rate, "--lr_schedule") | dict.fromkeys(mutated, "--with_pbt")


def for_batch_size(stages: Stages, usual: int, batch_size: int, rollout: int, ranks: int) -> Stages:
    """Stages that were chosen for the `usual` batch, for a run that starts with another.

    Each comes after as many updates, but never after fewer steps. A batch stays whole rollouts, and never shrinks.
    """
    delay = max(batch_size * ranks / usual, 1)

    def fitted(name: str, x: Any) -> Any:
        return max(x // ranks // rollout * rollout, batch_size) if name == "batch_size" else x

    return tuple((round(start * delay), {k: fitted(k, x) for k, x in changes.items()}) for start, changes in stages)
