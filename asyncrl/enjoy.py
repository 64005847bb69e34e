"""The `enjoy` command."""

import sys
from typing import Any

from asyncrl.cli.command import Command
from asyncrl.config.fields import build
from asyncrl.config.playing import EnjoySettings


def _enjoy(run: str, flags: dict[str, Any]) -> None:
    settings = build(EnjoySettings, flags)
    from asyncrl.playing.watching import watch

    watch(run, settings)


_COMMAND = Command(
    "enjoy",
    "Watch a policy play in a window, or record it with no display. RUN is a run's folder.",
    (EnjoySettings,),
    _enjoy,
    takes="RUN",
)

if __name__ == "__main__":
    sys.exit(_COMMAND.main())
