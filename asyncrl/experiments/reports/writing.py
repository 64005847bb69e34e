"""Writes a report on some runs as HTML, PNG or CSV."""

import csv
import io
import logging
from pathlib import Path
from typing import Any

from asyncrl.config.command_settings import ReportSettings
from asyncrl.core import log
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.reports import charts, tables
from asyncrl.experiments.reports.groups import make_groups, mixed_protocols
from asyncrl.experiments.reports.html import make_page
from asyncrl.experiments.reports.reading import read_runs
from asyncrl.experiments.reports.searches import find_searches, only_best, without_pruned
from asyncrl.runner.monitoring.display import PlainDisplay
from asyncrl.system.files import replacing

logger = logging.getLogger(__name__)


def write_report(roots: list[Path], settings: ReportSettings) -> None:
    out, warnings = Path(settings.out).expanduser(), list[str]()
    if (suffix := out.suffix.lower()) not in (".html", ".png", ".csv"):
        raise SettingsError(f"--out={out} must end in .html, .png or .csv.")
    if settings.curves and suffix != ".csv":
        raise SettingsError("--curves is for a .csv. The other reports always have them.")
    try:
        with log.captured() as warnings:
            runs = read_runs(roots, settings.metric)
        if any(out.resolve() == (run.path / "scores.csv").resolve() for run in runs):
            raise SettingsError(f"{out} holds a run's evaluations. Change --out.")
        groups = make_groups(runs)
        searches = find_searches(groups, roots)
        if suffix != ".csv":
            groups = only_best(groups, searches)
        warnings += [text for group in without_pruned(groups, searches) for text in group.warnings()]
        warnings += mixed_protocols(groups)
    finally:
        for text in warnings:
            logger.warning(f"Warning: {text}")
    if suffix == ".png":
        data = charts.draw(charts.by_env(groups), charts.choose_line_styles(groups), settings.metric, "png")
    elif suffix == ".html":
        data = make_page(groups, searches, warnings, settings.metric).encode(errors="replace")
    else:
        rows = (
            [*tables.curve_points(groups)]
            if settings.curves
            else tables.final_scores(groups, settings.metric) + tables.over_games(groups)
        )
        data = _csv(rows).encode(errors="replace")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            file.write(data)
    except OSError as error:
        raise SettingsError(f"Cannot write {out}: {error.strerror}. Change --out.") from None
    shown = sum(len(group.runs) for group in groups)
    run_count = f"{shown} runs" if shown > 1 else "1 run"
    group_count = f"{len(groups)} groups" if len(groups) > 1 else "1 group"
    PlainDisplay().show(f"Wrote {out}: {run_count} in {group_count}.")


def _csv(rows: list[tables.Row]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"  # or a spreadsheet would take it for a formula
    return f"{value:.8g}" if isinstance(value, float) else value
