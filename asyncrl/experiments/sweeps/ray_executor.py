"""Runs trials as train commands on a Ray cluster, whose machines all see the same files."""

import logging
import math
import os
import signal
import time
from pathlib import Path
from typing import Any

from asyncrl.core.errors import SettingsError
from asyncrl.experiments.sweeps.local_executor import RunningTrial, TrainCommand, TrialExit, unpinned_settings
from asyncrl.experiments.sweeps.planning import CheckedTrial
from asyncrl.system.signals import SAVE_SIGNAL
from asyncrl.system.threads import environment

# Despite its name, Ray reads this on every system, as it is imported. A cluster that it then starts is on loopback.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _TrialActor:
    """Runs one trial. It is a Ray actor, so that a signal can reach the train command, which then saves."""

    def train(self, settings: dict[str, Any], working_dir: str) -> TrialExit:
        os.chdir(working_dir)
        self._command = TrainCommand(settings, None, {})
        while not (result := self._command.poll()):
            time.sleep(0.2)
        return result

    def send_signal(self, number: int) -> None:
        while not hasattr(self, "_command"):
            time.sleep(0.1)
        self._command.send_signal(number)


class _RayTrial:
    def __init__(self, actor: Any, settings: dict[str, Any]) -> None:
        self._actor, self._ready = actor, actor.__ray_ready__.remote()
        self._result = actor.train.remote(settings, str(Path.cwd()))
        self._cancelled_by: int | None = None

    def poll(self) -> TrialExit | None:
        import ray

        if self._cancelled_by:
            return TrialExit(128 + self._cancelled_by, "")
        if not ray.wait([self._result], timeout=0)[0]:
            return None
        try:
            return ray.get(self._result)
        except ray.exceptions.RayError as error:
            return TrialExit(1, str(error))
        finally:
            ray.kill(self._actor)

    def send_signal(self, number: int) -> None:
        import ray

        if ray.wait([self._ready], timeout=0)[0]:
            self._actor.send_signal.remote(number)
        elif number != SAVE_SIGNAL:  # the trial is still waiting for resources
            self._cancelled_by = number
            ray.kill(self._actor)


class RayExecutor:
    """Joins the cluster at RAY_ADDRESS, or a local one. With neither, starts a cluster on loopback."""

    def __init__(self, max_parallel: int, cores: int, may_queue: bool) -> None:
        """Unless `may_queue`, no more trials start than the cluster has room for now."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with environment(_ON_LOOPBACK if os.environ.get("RAY_ADDRESS", "") in ("", "local") else {}):
            import ray

            try:
                ray.init(log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
            except ConnectionError as error:
                raise SettingsError(f"Cannot reach the Ray cluster: {error} Check RAY_ADDRESS.") from None
        for number, handler in handlers.items():  # ray.init replaced them
            signal.signal(number, handler)
        self._machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if (max_cores := max(resources.get("CPU", 0) for resources in self._machines)) < cores:
            ray.shutdown()
            raise SettingsError(f"No machine of the cluster has {cores} cores. Give --cores_per_trial={max_cores:g}.")
        has_gpus = any(resources.get("GPU") for resources in self._machines)
        room = sum(min(x.get("CPU", 0) // cores, x.get("GPU", 0) if has_gpus else math.inf) for x in self._machines)
        self.max_parallel = max_parallel if may_queue else min(max_parallel, max(int(room), 1))
        self._cores = cores

    def start(self, trial: CheckedTrial, index: int) -> RunningTrial:
        import ray

        gpus = trial.settings.get("device") != "cpu" and not trial.plan.config.spec.hogwild
        gpus = gpus and any(resources.get("GPU") for resources in self._machines)
        actor = ray.remote(_TrialActor).options(num_cpus=self._cores, num_gpus=int(gpus), max_concurrency=3).remote()
        return _RayTrial(actor, unpinned_settings(trial))

    def close(self) -> None:
        import ray

        ray.shutdown()
