"""`--with_wandb`: the metrics in Weights & Biases. A failure there never ends the run."""

import hashlib
import importlib.util
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.config.plain_values import encode_settings
from asyncrl.config.settings import chosen
from asyncrl.core.errors import SettingsError
from asyncrl.runner.callbacks import Callback, RunHandle
from asyncrl.runs.curve_points import CurvePoints
from asyncrl.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def check_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if not (spec and spec.origin):  # wandb's log folder would be found as a namespace package
        raise SettingsError("--with_wandb needs a package: pip install wandb, or asyncrl's extra of that name.")


class Wandb(Callback):
    def __init__(self) -> None:
        self._remote: Any = None
        self._logged_at: dict[int, float] = {}
        self._curve_points: dict[int, CurvePoints] = defaultdict(CurvePoints)

    def on_start(self, run: RunHandle) -> None:
        c = run.config
        with _tolerating_errors():
            import wandb

            self._remote = wandb.init(
                project=c.wandb_project,
                name=c.experiment or run.run_dir.name,
                entity=c.wandb_user,
                group=c.wandb_group or c.variant,
                tags=c.wandb_tags or None,
                id=_remote_id(run),
                resume="allow",
                reinit="create_new",
                dir=run.run_dir,
                config=encode_settings(chosen(c)),
                settings=wandb.Settings(console="off"),
            )
            self._remote.define_metric("*", step_metric="frames")

    def on_metrics(self, run: RunHandle, metrics: dict[str, Any]) -> None:
        policy, interval = metrics["policy"], run.config.experiment_summaries_interval
        curve_point = self._curve_points[policy].take(metrics["steps"], metrics["progress"])
        if self._remote and (curve_point or metrics["seconds"] - self._logged_at.get(policy, -math.inf) >= interval):
            self._logged_at[policy] = metrics["seconds"]
            prefix = f"policy_{policy}/" if run.config.num_policies > 1 else ""
            with _tolerating_errors():
                named = {prefix + name: value for name, value in metrics.items() if value is not None}
                self._remote.log(named | {"frames": metrics["frames"]})

    def on_end(self, run: RunHandle, summary: dict[str, Any]) -> None:
        if self._remote:
            with _tolerating_errors():
                self._remote.summary.update(summary)
                self._remote.finish(exit_code=int(summary.get("outcome", "failed") == "failed"))


def _remote_id(run: RunHandle) -> str:
    if run_id := RunFolder(run.run_dir).read_record().get("run_id"):
        return run_id
    # A run of format 1 was named after its path and seed. wandb's folders keep that name when the run is moved.
    started = sorted(path.name.split("-")[-2:] for path in run.run_dir.glob("wandb/*run-*_*-*"))
    if started:
        return started[-1][1]
    return hashlib.sha256(bytes(run.run_dir) + str(run.config.seed).encode()).hexdigest()[:16]


@contextmanager
def _tolerating_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"Weights & Biases failed, and training continues: {error}")
