"""Trials as train commands on a Ray cluster, whose machines all see the same files."""

import importlib.util
import logging
import os
import signal
import time
from pathlib import Path
from typing import Any

from asyncrl.core.errors import SettingsError
from asyncrl.experiments.sweeps.local_executor import Outcome, Running, TrainCommand, unpinned
from asyncrl.experiments.sweeps.planning import Checked
from asyncrl.system.signals import SAVE_SIGNAL
from asyncrl.system.threads import environment

# Despite its name, Ray reads this on every system, as it is imported. A cluster that it then starts is on loopback.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise SettingsError("--executor=ray needs a package: pip install ray, or asyncrl's extra of that name.")


class _Trainer:
    """An actor, so that a signal can reach its command, which then saves."""

    def train(self, settings: dict[str, Any], working_dir: str) -> Outcome:
        os.chdir(working_dir)
        self._command = TrainCommand(settings, None, {})
        while not (outcome := self._command.outcome()):
            time.sleep(0.2)
        return outcome

    def send_signal(self, number: int) -> None:
        while not hasattr(self, "_command"):
            time.sleep(0.1)
        self._command.send_signal(number)


class _OnRay:
    def __init__(self, actor: Any, settings: dict[str, Any]) -> None:
        self._actor, self._placed = actor, actor.__ray_ready__.remote()
        self._result = actor.train.remote(settings, str(Path.cwd()))
        self._withdrawn: int | None = None

    def outcome(self) -> Outcome | None:
        import ray

        if self._withdrawn:
            return Outcome(128 + self._withdrawn, "")
        if not ray.wait([self._result], timeout=0)[0]:
            return None
        try:
            return ray.get(self._result)
        except ray.exceptions.RayError as error:
            return Outcome(1, str(error))
        finally:
            ray.kill(self._actor)

    def send_signal(self, number: int) -> None:
        import ray

        if ray.wait([self._placed], timeout=0)[0]:
            self._actor.send_signal.remote(number)
        elif number != SAVE_SIGNAL:  # it is still waiting for room
            self._withdrawn = number
            ray.kill(self._actor)


class RayExecutor:
    """It joins the cluster at RAY_ADDRESS, or one that runs here. With neither, it starts one on loopback."""

    def __init__(self, most_places: int, cores: int) -> None:
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with environment(_ON_LOOPBACK if os.environ.get("RAY_ADDRESS", "") in ("", "local") else {}):
            import ray

            try:
                ray.init(log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
            except ConnectionError as error:
                raise SettingsError(f"Cannot reach the Ray cluster: {error} Check RAY_ADDRESS.") from None
        for number, handler in handlers.items():  # Ray puts its own in their place
            signal.signal(number, handler)
        self.places, self._cores = most_places, cores
        self._machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if (most := max(own.get("CPU", 0) for own in self._machines)) < cores:
            ray.shutdown()
            raise SettingsError(f"No machine of the cluster has {cores} cores. Give --cores_per_trial={most:g}.")

    def start(self, trial: Checked, place: int) -> Running:
        import ray

        gpus = trial.settings.get("device") != "cpu" and not trial.plan.config.spec.hogwild
        gpus = gpus and any(own.get("GPU") for own in self._machines)
        actor = ray.remote(_Trainer).options(num_cpus=self._cores, num_gpus=int(gpus), max_concurrency=3).remote()
        return _OnRay(actor, unpinned(trial))

    def close(self) -> None:
        import ray

        ray.shutdown()
