"""The `train` command."""

import logging
from dataclasses import dataclass
from typing import Any

import asyncrl
from asyncrl.cli.command import Command
from asyncrl.cli.flags import format_value, take_flags
from asyncrl.cli.output import OutputFlags, output
from asyncrl.config.fields import setting, settings_of
from asyncrl.config.plain_values import encode_settings
from asyncrl.config.sample_factory import SampleFactorySettings
from asyncrl.config.settings import SECTIONS, FileFlag, chosen
from asyncrl.core.errors import SettingsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DryRunFlag:
    """Checking"""

    dry_run: bool = setting(False, "Only print each setting that the run will read, with its value and source.")


def _train(flags: dict[str, Any]) -> None:
    if take_flags(flags, DryRunFlag).dry_run:
        with output(flags, _table) as show:
            show(_settings_read(flags))
    elif take_flags(flags, OutputFlags).json:
        raise SettingsError("--json is for --dry_run. A run's results are in its summary.json.")
    else:
        asyncrl.run(**flags)


def _settings_read(flags: dict[str, Any]) -> dict[str, dict[str, Any]]:
    from asyncrl.api.training import gather_settings

    given = gather_settings(flags.pop("config", None), flags)
    from asyncrl.runner.launch import dry_run  # only now, since a refused setting need not wait for torch

    plan = dry_run(given)
    for note in plan.notes:
        logger.warning(note)
    unread = plan.review.unused.keys() | settings_of(SampleFactorySettings).keys()
    values = encode_settings({name: value for name, value in chosen(plan.config).items() if name not in unread})
    return {name: {"value": value, "source": plan.sources[name]} for name, value in values.items()}


def _table(settings: dict[str, dict[str, Any]]) -> str:
    lines = [(name, format_value(entry["value"]), entry["source"]) for name, entry in settings.items()]
    width = max(map(len, settings))
    return "\n".join(f"{name:{width}}  {value:14}  {source}" for name, value, source in lines)


COMMAND = Command(
    "train",
    "Train an agent. Only --env is needed: the rest is chosen for that env family and this machine, "
    "which replaces many of the base defaults below. --dry_run shows what is chosen, and why.",
    (FileFlag, DryRunFlag, OutputFlags, *SECTIONS),
    _train,
)
