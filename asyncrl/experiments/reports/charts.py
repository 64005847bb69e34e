"""Learning curves: a row of plots for each env, against frames and against time."""

import io
import itertools
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from asyncrl.experiments.reports.groups import SeedGroup
from asyncrl.experiments.reports.reading import SCORE

_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
_WIDTH, _PLOT_HEIGHT, _LINE_HEIGHT, _LABEL_WIDTH, _MAX_PIXELS = 10.0, 3.4, 0.2, 110, 30_000
_EARLY_LABEL = "return so far, before any episode has ended"
_EARLY_STYLE: Any = {"linestyle": (0, (1, 2)), "linewidth": 1.2}

LineStyles = dict[str, tuple[str, Any]]
"""The colour and the dashes of each label, which are the same for every env."""


def choose_line_styles(groups: list[SeedGroup]) -> LineStyles:
    styles = itertools.cycle((f"C{i}", dashes) for dashes in ("-", "--", ":", "-.") for i in range(10))
    return dict(zip(dict.fromkeys(group.label for group in groups), styles, strict=False))


def by_env(groups: list[SeedGroup]) -> list[list[SeedGroup]]:
    return [list(env_groups) for _, env_groups in itertools.groupby(groups, lambda group: group.env_name)]


def draw(envs: list[list[SeedGroup]], styles: LineStyles, metric: str, file_format: str) -> bytes:
    """`file_format` is png or svg."""
    heights = [
        _PLOT_HEIGHT + _LINE_HEIGHT * sum(_label(g).count("\n") + 1 for g in env_groups) / _columns(env_groups)
        for env_groups in envs
    ]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((_WIDTH, sum(heights)), layout="constrained")
        for row, env_groups in zip(
            figure.subfigures(len(envs), 1, False, height_ratios=heights)[:, 0], envs, strict=True
        ):
            _draw_env(row, env_groups, styles, metric)
        data = io.BytesIO()
        figure.savefig(data, format=file_format, dpi=min(120, _MAX_PIXELS / sum(heights)))
    return data.getvalue()


def _draw_env(row: SubFigure, groups: list[SeedGroup], styles: LineStyles, metric: str) -> None:
    row.suptitle(_printable(groups[0].env_name)[-_LABEL_WIDTH:], fontweight="bold")
    by_frames, by_time = row.subplots(1, 2, sharey=True)
    longest = max(run.last["seconds"] or 0 for group in groups for run in group.runs)
    unit, size = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    for axes, axis, scale in ((by_frames, "frames", 1), (by_time, "seconds", size)):
        for group in groups:
            colour, dashes = styles[group.label]
            if early := group.band(axis, early=True):
                axes.plot(early.x / scale, early.mean, color=colour, **_EARLY_STYLE)
            if band := group.band(axis):
                axes.plot(band.x / scale, band.mean, dashes, color=colour, marker="o" if len(band.x) == 1 else "")
                axes.fill_between(band.x / scale, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
    by_frames.set(xlabel="frames", ylabel="score" if metric == SCORE else _printable(metric))
    if any(len(run.early_curve["value"]) > 1 for group in groups for run in group.runs):
        by_frames.legend(
            [Line2D([], [], color="grey", **_EARLY_STYLE)], [_EARLY_LABEL], fontsize="small", frameon=False
        )
    by_frames.xaxis.set_major_formatter(FuncFormatter(_format_count))
    by_time.set(xlabel=f"{unit} of training")
    lines = [Line2D([], [], color=styles[group.label][0], linestyle=styles[group.label][1]) for group in groups]
    legend = row.legend(lines, ["-"] * len(lines), loc="outside lower center", ncols=_columns(groups), frameon=False)
    for shown, group in zip(legend.get_texts(), groups, strict=True):  # legend() hides labels that start with _
        shown.set_text(_label(group))


def _label(group: SeedGroup) -> str:
    runs = f"{len(group.runs)} runs" if len(group.runs) > 1 else "1 run"
    return textwrap.fill(f"{_printable(group.label)} ({runs})", _LABEL_WIDTH, max_lines=3)


def _columns(groups: list[SeedGroup]) -> int:
    return max(min(_LABEL_WIDTH // (8 + max(len(_label(group)) for group in groups)), len(groups)), 1)


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name)


def _format_count(value: float, _: object) -> str:
    size, letter = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if value >= pair[0]), (1, ""))
    return f"{value / size:g}{letter}"
