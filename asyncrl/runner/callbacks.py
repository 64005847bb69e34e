"""`asyncrl.Callback`, and calling a run's callbacks."""

import numbers
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.system.signals import StopRequest


class RunHandle:
    """What a callback can see and do. `metrics` are the latest, and at a resume those of the checkpoint."""

    def __init__(self, run_dir: Path, config: Config, metrics: dict[str, Any], stop: StopRequest, envs: Broadcast):
        self.run_dir, self.config, self.metrics = run_dir, config, metrics
        self._stop, self._envs = stop, envs

    def stop(self) -> None:
        """Save and end the run."""
        self._stop.finished = True

    def set_envs(self, **attributes: Any) -> None:
        """Set attributes of every training env, from its next trajectory on, and of those that are rebuilt later."""
        self._envs.post(attributes)


class Callback:
    """Override any of these. They are called in the process that started the run, which waits for them."""

    def on_start(self, run: RunHandle) -> None:
        """Before any worker starts, also at a resume."""

    def on_metrics(self, run: RunHandle, metrics: dict[str, Any]) -> Mapping[str, float | None] | None:
        """Twice a second and at each point of the curve, for each policy. Returned numbers become `custom/NAME`."""

    def on_evaluation(self, run: RunHandle, scores: dict[str, Any]) -> None:
        """After each evaluation during training."""

    def on_end(self, run: RunHandle, summary: dict[str, Any]) -> None:
        """After the final save, however the run ended. The summary is empty if training never began."""


def check_callbacks(callbacks: Any) -> list[Callback]:
    if not (isinstance(callbacks, list | tuple) and all(isinstance(x, Callback) for x in callbacks)):
        raise SettingsError("callbacks must be a list of instances of asyncrl.Callback, as in callbacks=[Mine()].")
    return list(callbacks)


class Callbacks:
    """Calls a run's callbacks. A callback that raises is not called again, and the run saves and ends."""

    def __init__(self, callbacks: Sequence[Callback], run: RunHandle) -> None:
        self.failure: RunError | None = None
        self.metrics: dict[int, dict[str, float | None]] = defaultdict(dict)
        """By policy."""
        self._callbacks, self._run = list(callbacks), run

    def call(self, method: str, *arguments: dict[str, Any]) -> None:
        if method == "on_metrics":
            self._run.metrics = arguments[0]
        for callback in list(self._callbacks):
            try:
                returned = getattr(callback, method)(self._run, *(x.copy() for x in arguments))
                for name, value in dict(returned or {}).items() if method == "on_metrics" else ():
                    if not (value is None or isinstance(value, numbers.Real)):
                        raise TypeError(f"it returned {name}={value!r:.40}, which is not a number")
                    self.metrics[arguments[0]["policy"]][f"custom/{name}"] = None if value is None else float(value)
            except Exception as error:
                self._callbacks.remove(callback)
                if not self.failure:
                    self.failure = RunError(f"{type(callback).__name__}.{method} failed:\n{traceback.format_exc()}")
                    self.failure.__cause__ = error
                self._run.stop()
