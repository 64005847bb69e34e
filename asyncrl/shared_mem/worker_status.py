"""A worker's heartbeat count and stack dump, which the main process can read even if the worker hangs."""

import faulthandler
import itertools
import os
import signal

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.system import heartbeat

STACK_SIGNAL = signal.SIGURG
"""Job schedulers do not use SIGURG, and a process with no handler ignores it."""
_DUMP_OFFSET, _MAX_DUMP_BYTES = 64, 1 << 16


class WorkerStatus:
    def __init__(self) -> None:
        self._shared = SharedArrays({"beats": FieldSpec((1,), "int64")})

    def attach_to_process(self) -> None:
        """Call in the worker. Its stack is then dumped on a crash or `STACK_SIGNAL`, even while the GIL is held."""
        heartbeat.count_beats_in(self._shared["beats"].data)
        os.lseek(self._shared.fd, _DUMP_OFFSET, os.SEEK_SET)
        faulthandler.enable(self._shared.fd, all_threads=False)
        faulthandler.register(STACK_SIGNAL, self._shared.fd, all_threads=False)

    @property
    def beats(self) -> int:
        return int(self._shared["beats"][0])

    def stack(self) -> list[str]:
        """The last dump, in the order of a traceback, without the frames that started the process."""
        dumps = os.pread(self._shared.fd, _MAX_DUMP_BYTES, _DUMP_OFFSET).decode(errors="replace")
        text = dumps.rpartition("Stack (most")[2]
        frames = (line for line in text.splitlines() if line.startswith("  File"))
        return [*itertools.takewhile(lambda line: "multiprocessing/process.py" not in line, frames)][::-1]
