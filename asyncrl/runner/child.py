"""The life of a worker process.

It leads a process group of its own. So the terminal's Ctrl-C reaches only the runner, which stops the workers
in order, and one kill ends a worker together with every engine that it started.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from asyncrl import machine
from asyncrl.runner.crew import Failed, Ready, describe_failure
from asyncrl.runner.jobs import Job

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_SEC = 5.0
"""How long a worker gets to close its envs."""
NO_MAIN_GUARD = 78
"""The exit status of a worker that found itself starting a run while it imported the user's script."""

_WAIT_SEC = 0.1


class _Interrupted(BaseException):
    pass


class _Stop:
    requested = False
    interrupts = False

    def request(self, *_: Any) -> None:
        self.requested = True
        if self.interrupts:
            self.interrupts = False
            raise _Interrupted


def main(job: Job, sealed_build: bytes, control: Connection, runner_pid: int) -> None:
    """The stop signals are blocked on entry."""
    os.setpgid(0, 0)
    gc.freeze()  # a collection would copy every page of objects that a fork shares
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if job.cores:
        machine.pin(job.cores)
    machine.keep_freed_memory()
    threading.Thread(target=_outlive_no_runner, args=(runner_pid,), daemon=True).start()
    stop = _Stop()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, stop.request)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        _work(job, sealed_build, control, stop)
    except _Interrupted:
        pass
    except BaseException as error:
        stop.interrupts = False
        with contextlib.suppress(OSError):
            control.send(Failed(describe_failure(error)))
        sys.exit(1)
    finally:
        if os.getppid() != runner_pid:
            os.killpg(0, signal.SIGKILL)


def _work(job: Job, sealed_build: bytes, control: Connection, stop: _Stop) -> None:
    build = pickle.loads(sealed_build)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(job.threads)
        torch.set_flush_denormal(job.saves)  # Adam's moments decay into them; a user's env may rely on them
    stop.interrupts = not job.saves
    if stop.requested:
        return
    os.nice(job.niceness)  # after the imports, which need not yield, and before the engines and threads that inherit it
    component = build(emit=control.send, **job.handles)
    try:
        control.send(Ready())
        while not control.poll(_WAIT_SEC):  # for the word that all are ready
            if stop.requested:
                return
        control.recv()
        with contextlib.suppress(_Interrupted):
            while not (stop.requested or component.finished):
                component.step(_WAIT_SEC)
            stop.interrupts = False
        component.finish()
    finally:
        stop.interrupts = False
        component.close()


def _outlive_no_runner(runner_pid: int) -> None:
    while os.getppid() == runner_pid:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SEC)
    os.killpg(0, signal.SIGKILL)
