"""What a run shows while it trains: a live panel in a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections import deque
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

Values = dict[str, Any]
_CURVE_WIDTH = 40
_MAX_CURVE_POINTS = 2000
_NO_SCORE_YET = "  (no episode has ended yet)"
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


class Display:
    """The base display, which shows nothing."""

    def show(self, text: str) -> None:
        pass

    def refresh(self, values: Values) -> None:
        """Called with the latest metrics, a few times a second."""

    def show_fault(self, text: str) -> None:
        self.show(text)

    def show_status(self, line: str) -> None:
        """Called with each policy's status line, every `experiment_summaries_interval` seconds."""

    def close(self) -> None:
        """Stop the live panel, if any. `show` still works."""


class PlainDisplay(Display):
    def show(self, text: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError):  # a closed pipe or terminal is no reason to lose the run
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def show_status(self, line: str) -> None:
        self.show(line)


class FaultsOnly(Display):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def show_fault(self, text: str) -> None:
        PlainDisplay().show(self._prefix + text)


class LiveDisplay(Display):
    def __init__(self, title: str, console: Console) -> None:
        self._title, self._console = title, console
        self._live = Live(console=console, auto_refresh=False)
        self._scores: list[float] = []
        self._stride, self._seen = 1, 0
        self._recent_progress: deque[tuple[float, float]] = deque(maxlen=120)

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    def refresh(self, values: Values) -> None:
        self._record(values)
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(self._panel(values), refresh=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _record(self, values: Values) -> None:
        if values["progress"] is not None:
            self._recent_progress.append((values["seconds"], values["progress"]))
        if values["score_mean"] is not None:
            if self._seen % self._stride == 0:
                self._scores.append(values["score_mean"])
            self._seen += 1
            if len(self._scores) > _MAX_CURVE_POINTS:
                self._scores, self._stride = self._scores[::2], 2 * self._stride

    def _time_left(self) -> str:
        if not self._recent_progress or self._recent_progress[-1][1] <= self._recent_progress[0][1]:
            return "-"
        (start, before), (end, done) = self._recent_progress[0], self._recent_progress[-1]
        return duration((1 - done) * (end - start) / (done - before))

    def _panel(self, v: Values) -> Panel:
        progress = Table.grid(padding=(0, 2), expand=True)
        progress.add_column(ratio=1)
        progress.add_column(no_wrap=True)
        done = "no limit" if v["progress"] is None else f"{v['progress']:.0%}"
        timing = f"{done}  {duration(v['seconds'])} elapsed  {self._time_left()} left"
        progress.add_row(ProgressBar(1, v["progress"] or 0), timing)

        curve = sparkline(self._scores, _CURVE_WIDTH, ascii_only=self._console.options.ascii_only)
        score = Text.assemble(("score ", "dim"), (number(v["score_mean"]), "bold"), "  ", (curve, "green"))
        if (running := v["running_return_mean"]) is not None:
            score += Text.assemble(("return so far ", "dim"), (number(running), "bold"), (_NO_SCORE_YET, "dim"))

        metrics = Table.grid(padding=(0, 2), expand=True)
        for _ in range(3):
            metrics.add_column(style="dim", no_wrap=True)
            metrics.add_column(justify="right", no_wrap=True)
        columns = (
            {"FPS": "fps", "frames": "frames", "steps": "steps", "episodes": "episodes", "updates": "updates"},
            _Q_METRICS if "epsilon" in v else _SAC_METRICS if "replay_size" in v else _ACTOR_CRITIC_METRICS,
            {
                "policy lag": "policy_lag_mean",
                "learning rate": "learning_rate",
                "restarts": "restarts",
                "CPU %": "cpu_percent",
                "memory MiB": "memory_mib",
            },
        )
        for row in zip(*(column.items() for column in columns), strict=True):
            metrics.add_row(*(cell for label, key in row for cell in (label, number(v.get(key)))))

        busy = Table.grid(padding=(0, 1))
        cells: list[Any] = [Text("busy", "dim")]
        for stage in ("env", "inference", "learner"):
            fraction = v[f"busy_{stage}"] or 0.0
            cells += [f" {stage}", ProgressBar(1, fraction, width=8), f"{fraction:4.0%}"]
        busy.add_row(*cells)
        policies = [
            Text(
                f"policy {x['policy']}  {_format_metrics(x, {'frames': 'frames', 'score': 'score_mean'})}",
                "" if x["policy"] == v["policy"] else "dim",
            )
            for x in v.get("policies", [v] if "rating" in v or "eval_win_rate" in v else [])
        ]
        body = Group(progress, score, *policies, "", metrics, "", busy)
        return Panel(body, title=Text(self._title), title_align="left", width=min(self._console.width, 90))


def make_display(title: str) -> Display:
    console = Console(highlight=False)
    live = sys.stdout is not None and sys.stdout.isatty() and not console.is_dumb_terminal
    return LiveDisplay(title, console) if live else PlainDisplay()


def status_line(v: Values) -> str:
    done = "" if v["progress"] is None else f" {v['progress']:4.0%}"
    if "epsilon" in v:
        algorithm_keys = {"q": "value_mean", "epsilon": "epsilon"}
    elif "replay_size" in v:
        algorithm_keys = {"q": "value_mean", "entropy": "entropy"}
    else:
        algorithm_keys = {"entropy": "entropy", "explained_var": "explained_variance"}
    shown = {"frames": "frames", "fps": "fps", "score": "score_mean"}
    if v["running_return_mean"] is not None:
        shown["return_so_far"] = "running_return_mean"
    shown |= {"loss": "loss"} | algorithm_keys | {"lag": "policy_lag_mean"}
    busy = "/".join(f"{v[f'busy_{stage}'] or 0:.0%}" for stage in ("env", "inference", "learner"))
    return f"{duration(v['seconds'])}{done}  {_format_metrics(v, shown)}  busy env/inference/learner {busy}"


def _format_metrics(v: Values, keys: dict[str, str]) -> str:
    games = {"wins": "win_rate", "rating": "rating"} if "rating" in v else {}
    games |= {"eval_wins": "eval_win_rate"} if "eval_win_rate" in v else {}
    return "  ".join(f"{label} {number(v.get(key))}" for label, key in (keys | games).items())


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or 100 <= abs(value) < 1e12 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"


def sparkline(values: list[float], width: int, ascii_only: bool = False) -> str:
    count = min(width, len(values))
    means = [fmean(values[len(values) * i // count : len(values) * (i + 1) // count]) for i in range(count)]
    low, high = min(means, default=0), max(means, default=0)
    levels = "_.-=+*#@" if ascii_only else "▁▂▃▄▅▆▇█"
    return "".join(levels[round(7 * (mean - low) / (high - low or 1))] for mean in means)
