"""The report as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator
from html import escape
from typing import Any

from asyncrl.experiments.reports import atari, charts, tables
from asyncrl.experiments.reports.groups import SeedGroup
from asyncrl.experiments.reports.reading import SCORE
from asyncrl.experiments.reports.searches import SearchResults

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>asyncrl report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
html { color: #222; background: #fff }
img { width: 100% }
p { color: #555 }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
th { white-space: normal; vertical-align: bottom }
.name { text-align: left; white-space: normal; overflow-wrap: break-word; max-width: 24rem }
.warnings { background: #fff6dd; border-left: 4px solid #d99800; padding: .6rem 1rem .6rem 2rem }
.shares { width: auto }
meter { width: 14rem }
li { overflow-wrap: anywhere }
</style>
<h1>asyncrl report</h1>
"""
_SCORES = "A score is the mean of the last 100 training episodes."
_CURVES = "A line is the mean of its runs, and a band their range."
_SEARCH = "A pruned trial has the score at which it was stopped. The curves and tables further down have the five best."
_IMPORTANCE = (
    "How much each setting sets the best quarter of the trials apart from the rest. With few trials, it is rough."
)
_GAMES = (
    "0 is random play and 1 the human tester. The median is of the games' means, and the IQM is the mean of the middle "
    "half of all runs. Intervals are 95%, from resampling the runs within each game, and need two runs of every game. "
    "Atari-5 estimates the median of all 57 games from five of them, in percent."
)


def make_page(groups: list[SeedGroup], searches: list[SearchResults], warnings: list[str], metric: str) -> str:
    parts, styles = [_HEAD], charts.choose_line_styles(groups)
    if warnings:
        parts += ['<ul class="warnings">', *(f"<li>{escape(text)}</li>" for text in warnings), "</ul>"]
    for search in searches:
        parts += _search_section(search)
    plotted, about = ("Score", _SCORES) if metric == SCORE else (metric, f"The curves show {metric}.")
    parts += ["<h2>Learning curves</h2>", f"<p>{escape(about)} {_CURVES}</p>"]
    for env_groups in charts.by_env(groups):
        data = base64.b64encode(charts.draw([env_groups], styles, metric, "svg")).decode()
        alt = escape(f"{plotted} on {env_groups[0].env_name}, by frames and by time")
        parts.append(f'<img alt="{alt}" src="data:image/svg+xml;base64,{data}">')
    parts += ["<h2>Final scores</h2>", _table(scores := tables.final_scores(groups, metric))]
    if any(row["published"] for row in scores):
        parts.append(f"<p>{escape(atari.SOURCE)}</p>")
    if rows := tables.over_games(groups):
        parts += ["<h2>Atari, human-normalised</h2>", _table([*map(_with_intervals, rows)]), f"<p>{escape(_GAMES)}</p>"]
    parts += ["<h2>Runs</h2>", _table(tables.each_run(groups)), "</html>\n"]
    return "\n".join(parts)


def _search_section(search: SearchResults) -> Iterator[str]:
    yield f"<h2>Search: {escape(search.folder.resolve().name)}</h2>"
    yield f"<p>{escape(search.record.summary())} {_SEARCH}</p>"
    if rows := search.best_trials():
        yield _table(rows)
    if importance := search.record.importance:
        yield f'<h3>Which settings mattered</h3><p>{_IMPORTANCE}</p><table class="shares">'
        for name, share in importance.items():
            yield f'<tr><td class="name">{escape(name)}<td>{share:.0%}<td><meter value="{share:.3f}"></meter></tr>'
        yield "</table>"


def _with_intervals(row: tables.Row) -> tables.Row:
    shown = {name: value for name, value in row.items() if not name.endswith(("env", "_low", "_high"))}
    for name in ("median", "iqm", "atari5"):
        if row[f"{name}_low"] is not None:
            shown[name] = f"{_text(row[name])} ({_text(row[f'{name}_low'])} to {_text(row[f'{name}_high'])})"
    return shown


def _table(rows: list[tables.Row]) -> str:
    columns = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]

    def line(tag: str, cells: list[str]) -> str:
        classes = (
            ' class="name"' if name in ("env", "group", "machine", "folder", "trial") else "" for name in columns
        )
        return "<tr>" + "".join(f"<{tag}{c}>{escape(x)}</{tag}>" for c, x in zip(classes, cells, strict=True)) + "</tr>"

    head = line("th", [*map(_heading, columns)])
    body = (line("td", [_text(row[name]) for name in columns]) for row in rows)
    return "\n".join(['<div class="wide"><table>', head, *body, "</table></div>"])


def _heading(column: str) -> str:
    """The column of a metric, or of a setting, keeps its spelling."""
    if column.startswith("final ") or column.endswith("="):
        return column.removesuffix("=")
    return column.replace("_", " ").replace("iqm", "IQM").replace("atari5", "Atari-5 (%)")


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or 100 <= abs(value) < 1e15 else f"{value:.3g}"
