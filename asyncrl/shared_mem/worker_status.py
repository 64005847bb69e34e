"""What the runner can see of a worker that no longer answers: its beats, and the stack that it dumped."""

import faulthandler
import itertools
import os
import signal

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.system import heartbeat

STACK_SIGNAL = signal.SIGURG
"""Schedulers do not use it, and a process with no handler ignores it."""
_TEXT_AT, _MOST_TEXT = 64, 1 << 16


class WorkerStatus:
    def __init__(self) -> None:
        self._shared = SharedArrays({"beats": FieldSpec((1,), "int64")})

    def adopt(self) -> None:
        """In the worker. The stack is dumped on a crash and on `STACK_SIGNAL`, even from a call that holds the GIL."""
        heartbeat.count_beats_in(self._shared["beats"].data)
        os.lseek(self._shared.fd, _TEXT_AT, os.SEEK_SET)
        faulthandler.enable(self._shared.fd, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._shared.fd, all_threads=False)

    @property
    def beats(self) -> int:
        return int(self._shared["beats"][0])

    def stack(self) -> list[str]:
        """The last dump, in the order of a traceback, without the frames that started the process."""
        text = os.pread(self._shared.fd, _MOST_TEXT, _TEXT_AT).decode(errors="replace").rpartition("Stack (most")[2]
        frames = (line for line in text.splitlines() if line.startswith("  File"))
        return [*itertools.takewhile(lambda line: "multiprocessing/process.py" not in line, frames)][::-1]
