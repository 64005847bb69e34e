"""The `report` command."""

from typing import Any

from asyncrl.cli.command import Command
from asyncrl.config.command_settings import ReportSettings
from asyncrl.config.fields import build


def _report(paths: list[str], flags: dict[str, Any]) -> None:
    settings = build(ReportSettings, flags)
    from asyncrl.experiments.reports.writing import write_report
    from asyncrl.runs.hub import local_path

    write_report([*map(local_path, paths)], settings)


COMMAND = Command(
    "report",
    "Draw the learning curves of some runs, with bands over seeds, and tabulate their final scores. A folder stands "
    "for every run inside it.",
    (ReportSettings,),
    _report,
    takes="RUN_OR_DIR...",
)
