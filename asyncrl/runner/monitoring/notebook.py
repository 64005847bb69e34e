"""What a notebook shows of a run: plain HTML, which needs no widget or script and stays in the saved file."""

import base64
import math
import time
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.ticker import EngFormatter, MaxNLocator

from asyncrl.runner.monitoring.display import PlainDisplay, Values, duration, number, policy_lines
from asyncrl.runner.monitoring.history import History
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics

_UPDATE_EVERY_SEC, _MAX_POINTS = 1.0, 400
_WIDTH, _HEIGHT = 560, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 540, 12, 180


class NotebookDisplay(PlainDisplay):
    """A progress bar and a learning curve, redrawn in place."""

    def __init__(self, title: str) -> None:
        from IPython.display import DisplayHandle

        self._title, self._history, self._handle = title, History(), DisplayHandle()
        self._values: Values | None = None
        self._drawn_at: float | None = None

    def show_status(self, line: str) -> None:
        pass

    def refresh(self, values: Values) -> None:
        self._history.add(values)
        self._values = values
        if self._drawn_at is None or time.monotonic() - self._drawn_at >= _UPDATE_EVERY_SEC:
            self._draw(values)

    def close(self) -> None:
        if self._values:
            self._draw(self._values)

    def _draw(self, v: Values) -> None:
        score = f"score {number(v['score_mean'])}"
        if v["running_return_mean"] is not None:
            score += f"  return so far {number(v['running_return_mean'])}"
        timing, totals = self._history.timing(v), f"{score}  frames {number(v['frames'])}  FPS {number(v.get('fps'))}"
        bar = "<progress></progress>" if v["progress"] is None else f'<progress value="{v["progress"]:.3f}"></progress>'
        lines = [f"<b>{escape(self._title)}</b>", f"{bar}  {timing}", totals, *policy_lines(v).values()]
        curve = self._history.curve + ([] if v["score_mean"] is None else [(v["frames"], v["score_mean"])])
        send = self._handle.display if self._drawn_at is None else self._handle.update
        send({"text/html": _with_curve(lines, curve), "text/plain": f"{timing}  {totals}"}, raw=True)
        self._drawn_at = time.monotonic()


def describe_run(run_dir: Path, summary: Values) -> str:
    """A finished run's totals and its whole curve, with what came before any resume."""
    policy = summary["policy"] if "policies" in summary else None
    lines = read_metrics(RunFolder(run_dir).metrics, _MAX_POINTS, policy)
    curve = [(line["frames"], line["score_mean"]) for line in lines if line["score_mean"] is not None]
    totals = (
        f"score {number(summary['score_mean'])} after {summary['frames']:,} frames and {duration(summary['seconds'])}"
    )
    return _with_curve([f"<b>{escape(str(run_dir))}</b>", totals], curve)


def _with_curve(lines: Sequence[str], curve: Sequence[tuple[float, float]]) -> str:
    """Lines of HTML above a plot of scores against frames."""
    html = f'<div style="white-space: pre-wrap; line-height: 1.6">{"<br>".join(lines)}</div>'
    if not (points := [(x, y) for x, y in curve if math.isfinite(y)]):
        return html
    points = points[: -1 : len(points) // _MAX_POINTS + 1] + points[-1:]
    # An image, since a notebook that is not trusted yet drops inline SVG.
    image = base64.b64encode(_plot(points).encode()).decode()
    return f'{html}<img alt="The learning curve" style="max-width: 100%" src="data:image/svg+xml;base64,{image}">'


def _plot(points: list[tuple[float, float]]) -> str:
    """SVG in colours that suit light and dark themes. A matplotlib figure would take too much of a core to redraw."""
    scores, locator = [y for _, y in points], MaxNLocator(5, steps=[1, 2, 5, 10])
    margin = 0.0 if max(scores) > min(scores) else max(abs(scores[0]) / 10, 1.0)
    x_ticks = locator.tick_values(0, max(points[-1][0], 1))
    y_ticks = locator.tick_values(min(scores) - margin, max(scores) + margin)

    def left(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1], 1)

    def top(y: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    frames, line = EngFormatter(sep=""), " ".join(f"{left(x)},{top(y)}" for x, y in points)
    parts = [
        *(f'<path d="M{_LEFT} {top(y)}H{_RIGHT}" stroke="#888" stroke-opacity=".3"/>' for y in y_ticks),
        *(f'<text x="{_LEFT - 6}" y="{top(y) + 4}" text-anchor="end">{y + 0.0:,.6g}</text>' for y in y_ticks),
        *(f'<text x="{left(x)}" y="{_BOTTOM + 16}">{frames(x)}</text>' for x in x_ticks),
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}">frames</text>',
        f'<text transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)">score</text>',
        f'<polyline points="{line}" fill="none" stroke="#2a7de1" stroke-width="2" stroke-linejoin="round"/>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'font-family="sans-serif" font-size="12" fill="#888" text-anchor="middle">{"".join(parts)}</svg>'
    )
