"""Runs trials as train commands on this machine, dividing the cores and GPUs among them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from asyncrl.config.plain_values import encode_settings
from asyncrl.experiments.sweeps.planning import CheckedTrial
from asyncrl.runner.placement import split_evenly
from asyncrl.system import machine
from asyncrl.system.orphans import OrphanCleaner

_STDERR_TAIL_BYTES = 4000


class TrialExit(NamedTuple):
    status: int
    stderr_tail: str


class RunningTrial(Protocol):
    def poll(self) -> TrialExit | None: ...

    def send_signal(self, number: int) -> None: ...


class TrialExecutor(Protocol):
    max_parallel: int
    """How many trials run at a time."""

    def start(self, trial: CheckedTrial, index: int) -> RunningTrial: ...

    def close(self) -> None: ...


class TrainCommand:
    """A train subprocess that ends with its parent. It has its own session, so only the sweep sends it Ctrl-C."""

    def __init__(self, settings: Mapping[str, Any], cores: list[int] | None, environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as file, machine.pinned(cores):
            file.write(json.dumps(encode_settings(settings)).encode())
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "asyncrl.train", "--config", "/dev/stdin"],
                stdin=file,
                stdout=subprocess.DEVNULL,  # train.log has the same output
                stderr=self._errors,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        self._orphan_cleaner = OrphanCleaner("end_groups", "0")
        self._orphan_cleaner.set_argument(str(self._process.pid))

    def poll(self) -> TrialExit | None:
        if (status := self._process.poll()) is None:
            return None
        self._orphan_cleaner.dismiss()
        with self._errors as errors:
            errors.seek(max(errors.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES, 0))
            return TrialExit(status, errors.read().decode(errors="replace").strip())

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)


class LocalExecutor:
    def __init__(self, max_parallel: int, gpus: int) -> None:
        self.max_parallel = max_parallel
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else [str(i) for i in range(gpus)])[:gpus]

    def start(self, trial: CheckedTrial, index: int) -> RunningTrial:
        allowed, settings = machine.allowed_cores(), trial.settings
        core_range = split_evenly(range(len(allowed)), self.max_parallel)[index]
        cores: list[int] | None = allowed[core_range.start : max(core_range.stop, core_range.start + 1)]
        if machine.usable_cores() < len(allowed):  # under a quota, the cores are shared with other jobs
            cores, settings = None, unpinned_settings(trial)
        uses_gpu = self._gpus and trial.plan.config.device == "cuda"
        gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[index % len(self._gpus)]} if uses_gpu else {}
        return TrainCommand(settings, cores, gpu)

    def close(self) -> None:
        pass


def unpinned_settings(trial: CheckedTrial) -> dict[str, Any]:
    """The settings for a trial that can see more cores than it was allotted."""
    c = trial.plan.config
    sizes = {"num_workers": c.num_workers, "learner_threads": c.learner_threads, "set_workers_cpu_affinity": False}
    return sizes | trial.settings
