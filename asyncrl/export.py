"""The `export` command."""

import sys
from pathlib import Path
from typing import Any

from asyncrl.cli.command import Command
from asyncrl.config.fields import build
from asyncrl.config.playing import ExportSettings
from asyncrl.plugins import load_plugin


def _export(run: str, flags: dict[str, Any]) -> None:
    settings = build(ExportSettings, flags)
    from asyncrl.playing.exporting import check_target, export
    from asyncrl.playing.source import open_checkpoint

    check_target(out := Path(settings.out).expanduser())
    load_plugin(vars(settings))
    path, checkpoint = open_checkpoint(run, settings.checkpoint, settings.policy)
    lines = export(checkpoint, out)
    print(f"Wrote {out}, from {path}.", *lines, sep="\n  ")


_COMMAND = Command(
    "export",
    "Write a policy as ONNX, with its preprocessing, masks and recurrent state inside. RUN is a run's folder.",
    (ExportSettings,),
    _export,
    takes="RUN",
)

if __name__ == "__main__":
    sys.exit(_COMMAND.main())
