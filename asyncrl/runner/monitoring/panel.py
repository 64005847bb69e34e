"""The live panel that a terminal shows. It fits 60 columns, and uses up to 90."""

import contextlib
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from asyncrl.runner.monitoring.display import Display, Values, number, policy_lines
from asyncrl.runner.monitoring.history import History

_MAX_WIDTH, _BORDER_WIDTH = 90, 4
_CURVE_WIDTH, _BUSY_BAR_WIDTH, _BUSY_TEXT_WIDTH = 40, 8, 47
_NO_SCORE_YET = "  (no episode has ended)"
_TOTALS = {"FPS": "fps", "frames": "frames", "steps": "steps", "episodes": "episodes", "updates": "updates"}
_RUN_METRICS = {
    "policy lag": "policy_lag_mean",
    "learning rate": "learning_rate",
    "restarts": "restarts",
    "CPU %": "cpu_percent",
    "memory MiB": "memory_mib",
}
_ACTOR_CRITIC_METRICS = {
    "policy loss": "policy_loss",
    "value loss": "value_loss",
    "entropy": "entropy",
    "explained var": "explained_variance",
    "KL": "kl",
}
_Q_METRICS = {
    "loss": "loss",
    "mean Q": "value_mean",
    "epsilon": "epsilon",
    "replay size": "replay_size",
    "replay age": "replay_age_mean",
}
_SAC_METRICS = {
    "critic loss": "critic_loss",
    "mean Q": "value_mean",
    "entropy": "entropy",
    "alpha": "alpha",
    "replay size": "replay_size",
}


class LiveDisplay(Display):
    def __init__(self, title: str, console: Console) -> None:
        self._title, self._console, self._history = title, console, History()
        self._live = Live(console=console, auto_refresh=False)

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    def refresh(self, values: Values) -> None:
        self._history.add(values)
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(self._panel(values), refresh=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _panel(self, v: Values) -> Panel:
        width = min(self._console.width, _MAX_WIDTH) - _BORDER_WIDTH
        progress = Table.grid(padding=(0, 2), expand=True)
        progress.add_column(ratio=1)
        progress.add_column(no_wrap=True)
        progress.add_row(ProgressBar(1, v["progress"] or 0), self._history.timing(v))
        policies = [Text(line, "" if policy == v["policy"] else "dim") for policy, line in policy_lines(v).items()]
        body = Group(progress, self._score(v, width), *policies, "", _metrics(v, width), "", _busy(v, width))
        return Panel(body, title=Text(self._title), title_align="left", width=width + _BORDER_WIDTH)

    def _score(self, v: Values, width: int) -> Text:
        if (running := v["running_return_mean"]) is not None:
            return Text.assemble(("return so far ", "dim"), (number(running), "bold"), (_NO_SCORE_YET, "dim"))
        text = Text.assemble(("score ", "dim"), (number(v["score_mean"]), "bold"), "  ")
        scores, room = [score for _, score in self._history.curve], min(_CURVE_WIDTH, width - len(text))
        return text.append(sparkline(scores, room, ascii_only=self._console.options.ascii_only), "green")


def _metrics(v: Values, width: int) -> Table:
    """In three columns if they fit, and otherwise in two."""
    learner = _Q_METRICS if "epsilon" in v else _SAC_METRICS if "replay_size" in v else _ACTOR_CRITIC_METRICS
    columns = [[(label, number(v.get(key))) for label, key in x.items()] for x in (_TOTALS, learner, _RUN_METRICS)]
    # A fixed allowance for each value, so that the layout does not change as the values do.
    if width < sum(max(len(label) for label, _ in column) + 2 for column in columns) + 36:
        totals, learning, run = columns
        columns = [[*totals, *run[2:]], [*learning, *run[:2], ("", "")]]
    table = Table.grid(padding=(0, 2), expand=True)
    for _ in columns:
        table.add_column(style="dim", no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
    for row in zip(*columns, strict=True):
        table.add_row(*(cell for pair in row for cell in pair))
    return table


def _busy(v: Values, width: int) -> Table:
    bar_width = max(min((width - _BUSY_TEXT_WIDTH) // 3, _BUSY_BAR_WIDTH), 1)
    cells: list[Any] = [Text("busy", "dim")]
    for stage in ("env", "inference", "learner"):
        fraction = v[f"busy_{stage}"] or 0.0
        cells += [f" {stage}", ProgressBar(1, fraction, width=bar_width), f"{fraction:4.0%}"]
    table = Table.grid(padding=(0, 1))
    table.add_row(*cells)
    return table


def sparkline(values: list[float], width: int, ascii_only: bool = False) -> str:
    count = min(width, len(values))
    means = [fmean(values[len(values) * i // count : len(values) * (i + 1) // count]) for i in range(count)]
    low, high = min(means, default=0), max(means, default=0)
    levels = "_.-=+*#@" if ascii_only else "▁▂▃▄▅▆▇█"
    return "".join(levels[round(7 * (mean - low) / (high - low or 1))] for mean in means)
