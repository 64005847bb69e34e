"""Trials as train commands on this machine, each on its own share of the cores and GPUs."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from asyncrl.config.plain_values import encode_settings
from asyncrl.experiments.sweeps.planning import Checked
from asyncrl.runner.placement import split_evenly
from asyncrl.system import machine
from asyncrl.system.orphans import OrphanCleaner

_LAST_WORDS = 4000


class Outcome(NamedTuple):
    status: int
    last_words: str


class Running(Protocol):
    def outcome(self) -> Outcome | None: ...

    def send_signal(self, number: int) -> None: ...


class TrialExecutor(Protocol):
    places: int
    """How many trials run at a time."""

    def start(self, trial: Checked, place: int) -> Running: ...

    def close(self) -> None: ...


class TrainCommand:
    """In a session of its own, so that it hears of Ctrl-C once, from the sweep. It does not outlive its starter."""

    def __init__(self, settings: Mapping[str, Any], cores: list[int] | None, environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as file, machine.pinned(cores):
            file.write(json.dumps(encode_settings(settings)).encode())
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "asyncrl.train", "--config", "/dev/stdin"],
                stdin=file,
                stdout=subprocess.DEVNULL,  # train.log has it
                stderr=self._errors,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        self._janitor = OrphanCleaner("end_groups", "0")
        self._janitor.tell(str(self._process.pid))

    def outcome(self) -> Outcome | None:
        if (status := self._process.poll()) is None:
            return None
        self._janitor.dismiss()
        with self._errors as errors:
            errors.seek(max(errors.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
            return Outcome(status, errors.read().decode(errors="replace").strip())

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)


class LocalExecutor:
    def __init__(self, places: int, gpus: int) -> None:
        self.places = places
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else [str(i) for i in range(gpus)])[:gpus]

    def start(self, trial: Checked, place: int) -> Running:
        allowed, settings = machine.allowed_cores(), trial.settings
        own = split_evenly(range(len(allowed)), self.places)[place]
        cores: list[int] | None = allowed[own.start : max(own.stop, own.start + 1)]
        if machine.usable_cores() < len(allowed):  # under a quota, the cores are shared with strangers
            cores, settings = None, unpinned(trial)
        shares_gpus = self._gpus and trial.plan.config.device == "cuda"
        gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[place % len(self._gpus)]} if shares_gpus else {}
        return TrainCommand(settings, cores, gpu)

    def close(self) -> None:
        pass


def unpinned(trial: Checked) -> dict[str, Any]:
    """The settings for a trial that can see more cores than are its share."""
    c = trial.plan.config
    share = {"num_workers": c.num_workers, "learner_threads": c.learner_threads, "set_workers_cpu_affinity": False}
    return share | trial.settings
