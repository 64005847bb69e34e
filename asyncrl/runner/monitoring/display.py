"""What a run shows while it trains: the interface of a display, plain lines, and how values are written."""

import contextlib
import sys
from typing import Any

Values = dict[str, Any]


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


def policy_lines(v: Values) -> dict[int, str]:
    """A line for each policy, if there are several or if the one plays against others."""
    policies = v.get("policies", [v] if "rating" in v or "eval_win_rate" in v else [])
    shown = {"frames": "frames", "score": "score_mean"}
    return {x["policy"]: f"policy {x['policy']}  {_format_metrics(x, shown)}" for x in policies}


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
