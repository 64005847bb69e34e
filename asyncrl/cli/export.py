"""The `export` command."""

from pathlib import Path
from typing import Any

from asyncrl.cli.command import Command
from asyncrl.config.command_settings import ExportSettings
from asyncrl.config.fields import build
from asyncrl.core.plugins import load_plugin


def _export(run: str, flags: dict[str, Any]) -> None:
    settings = build(ExportSettings, flags)
    from asyncrl.evaluation.onnx_export import check_target, export
    from asyncrl.runs.lookup import open_checkpoint

    check_target(out := Path(settings.out).expanduser())
    load_plugin(vars(settings))
    path, checkpoint = open_checkpoint(run, settings.checkpoint, settings.policy)
    lines = export(checkpoint, out)
    print(f"Wrote {out}, from {path}.", *lines, sep="\n  ")


COMMAND = Command(
    "export",
    "Write a policy as ONNX, with its preprocessing, masks and recurrent state inside. RUN is a run's folder.",
    (ExportSettings,),
    _export,
    takes="RUN",
)
