"""The `train` command."""

from typing import Any

import asyncrl
from asyncrl.cli.command import Command
from asyncrl.config.settings import GROUPS, FileFlag


def _train(flags: dict[str, Any]) -> None:
    asyncrl.run(**flags)


COMMAND = Command(
    "train",
    "Train an agent. Only --env is needed: the rest is chosen for that kind of env and this machine, "
    "which replaces many of the defaults below. The run's config.json shows what was chosen.",
    (FileFlag, *GROUPS),
    _train,
)
