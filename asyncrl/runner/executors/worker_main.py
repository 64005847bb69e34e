"""The entry point of a worker process.

Each worker leads its own process group. So the terminal's Ctrl-C reaches only the main process, which stops the
workers in order, and one kill ends a worker together with every engine that it started.
"""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from asyncrl.core import log
from asyncrl.core.user_threads import end_background_work, in_background
from asyncrl.runner.executors.base import Event, Failed, Ready, describe_failure
from asyncrl.runner.jobs import ProcessOptions
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.worker_status import WorkerStatus
from asyncrl.system import heartbeat, machine
from asyncrl.system.signals import RUN_SIGNALS, SAVE_SIGNAL, STOP_SIGNALS
from asyncrl.workers.component import LogMessage

NO_MAIN_GUARD = 78
"""The exit status of a worker that found itself starting a run while it imported the user's script."""

_WAIT_SEC = 0.1


@dataclasses.dataclass(frozen=True)
class MainProcess:
    """The main process, which is not the parent of a worker from the fork server."""

    pid: int
    lifeline: Connection
    """A pipe that only the main process holds open, and never writes to."""

    def has_ended(self, timeout: float = 0) -> bool:
        return self.lifeline.poll(timeout)


class _Interrupted(BaseException):
    pass


class _Requests:
    stop = False
    save = False
    interrupts = False

    def on_stop(self, *_: Any) -> None:
        self.stop = True
        if self.interrupts:
            self.interrupts = False
            raise _Interrupted

    def on_save(self, *_: Any) -> None:
        self.save = True


def main(
    process: ProcessOptions,
    pickled_job: SharedArrays,
    handles: Any,
    control: Connection,
    worker_status: WorkerStatus,
    main_process: MainProcess,
    start_method: str | None,
) -> None:
    """The run's signals are blocked on entry. An env's own processes get the `start_method` of the user's program."""
    os.setpgid(0, 0)
    multiprocessing.set_start_method(start_method, force=True)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    gc.freeze()  # a collection would copy every page of objects that a fork shares
    with open(os.devnull, "rb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 0)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a fork would otherwise draw the parent's live panel
    log.reset_handlers()
    worker_status.attach_to_process()
    if process.cores:
        machine.pin(process.cores)
    machine.keep_freed_memory()
    threading.Thread(target=_watch_main, args=(main_process, process.saves), daemon=True).start()
    requests = _Requests()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, requests.on_stop)
    signal.signal(SAVE_SIGNAL, requests.on_save if process.saves else signal.SIG_IGN)  # engines inherit the latter
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RUN_SIGNALS)
    send_lock = threading.RLock()  # other threads log too, and a large message takes several writes

    def send(event: Event) -> None:
        with send_lock:
            control.send(event)

    try:
        with in_background(), log.routed_to(lambda level, text: send(LogMessage(level, text))):
            _work(process, pickled_job, handles, control, send, requests)
    except _Interrupted:
        pass
    except BaseException as error:
        requests.interrupts = False
        with contextlib.suppress(OSError):
            send(Failed(describe_failure(error)))
        sys.exit(1)
    finally:
        if main_process.has_ended():
            os.killpg(0, signal.SIGKILL)
        end_background_work()


def _work(
    process: ProcessOptions,
    pickled_job: SharedArrays,
    handles: Any,
    control: Connection,
    send: Callable[[Event], None],
    requests: _Requests,
) -> None:
    heartbeat.beat()
    job = dataclasses.replace(pickle.loads(pickled_job["pickle"].data), handles=handles)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(process.threads)
        torch.set_flush_denormal(process.saves)  # Adam's moments decay to denormals; a user's env may need them
    requests.interrupts = not process.saves
    if requests.stop:
        return
    heartbeat.beat()
    component = job.build(send)
    try:
        machine.lower_group_priority(process.niceness)  # only now, so that a restart need not yield to the learner
        send(Ready())
        while not control.poll(_WAIT_SEC):  # until all workers are ready
            heartbeat.beat()
            if requests.stop:
                return
        control.recv()
        with contextlib.suppress(_Interrupted):
            while not (requests.stop or component.finished):
                heartbeat.beat()
                if requests.save:
                    requests.save = False
                    component.save()
                elif heartbeat.clock.held:
                    time.sleep(_WAIT_SEC)
                else:
                    component.step(_WAIT_SEC)
            requests.interrupts = False
        component.finish()
    finally:
        requests.interrupts = False
        component.close()


def _watch_main(main_process: MainProcess, saves: bool) -> None:
    """Pause while the main process is stopped, as by Ctrl-Z, and exit when it is gone."""
    while not main_process.has_ended(2 * _WAIT_SEC):
        heartbeat.clock.read()
        heartbeat.clock.held = machine.is_stopped(main_process.pid)
    if saves:  # the folder's lock is gone, and another run may already be using it
        os.killpg(0, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGTERM)
