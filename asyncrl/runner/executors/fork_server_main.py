"""The entry point of the fork server, and the first steps of each worker that it forks.

The server runs no user code, starts no thread and never calls CUDA. The run's signals stay blocked in it, and it exits
when the main process closes its socket.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import threading
from dataclasses import dataclass
from multiprocessing import connection, reduction, resource_tracker, spawn

from asyncrl.system import machine

REPORT = struct.Struct("cii")
"""A message to the main process: (R)eady, (F)orked or (E)xited, then a process id and an exit status."""
FDS_PER_MESSAGE = 250  # Linux allows 253

_PRELOADED = (
    "torch",
    "numpy.random",
    "asyncrl.runner.executors.worker_main",
    "asyncrl.workers.inference",
    "asyncrl.workers.learner.job",
    "asyncrl.learners.appo",
)
_inherited_fds: list[int] = []


@dataclass(frozen=True)
class Inheritance:
    """The state that a spawned worker would inherit from the main process, and the server may not have."""

    environment: dict[str, str]
    cores: list[int]
    open_files_limit: tuple[int, int]
    fd_count: int
    """How many descriptors follow. The first is that of multiprocessing's resource tracker."""


@dataclass(frozen=True)
class InheritedFd:
    """Stands for a descriptor in a pickle."""

    index: int

    def detach(self) -> int:
        return _inherited_fds[self.index]


def main(fd: int) -> int:
    """Returns in the server and in each worker, so that a worker exits as any program does, with its exit handlers."""
    gc.disable()  # the imports make no garbage
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection would copy every page of objects that the workers share
    gc.enable()
    if threading.active_count() > 1:  # such as a debugger's. The workers are then spawned.
        return 0
    channel = None
    with socket.socket(fileno=fd) as control, contextlib.suppress(EOFError, OSError):
        channel = _serve(control)
    return 0 if channel is None else _run_worker(channel)


def _serve(control: socket.socket) -> int:
    """Fork a worker for each socket that arrives, and report its exit. Returns that socket, in the worker."""
    exits, wakeup = socket.socketpair()
    with exits, wakeup:
        wakeup.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup.fileno())
        try:
            control.send(REPORT.pack(b"R", 0, 0))
            while True:
                if exits in connection.wait([control, exits]):
                    exits.recv(4096)
                    _report_exits(control)
                    continue
                [channel] = reduction.recvfds(control, 1)
                if not (pid := os.fork()):
                    return channel
                os.close(channel)
                control.send(REPORT.pack(b"F", pid, 0))
        finally:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _report_exits(control: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            control.send(REPORT.pack(b"E", exited[0], os.waitstatus_to_exitcode(exited[1])))


def _run_worker(fd: int) -> int:
    channel = socket.socket(fileno=fd)
    try:
        size = int.from_bytes(channel.recv(8, socket.MSG_WAITALL))
        inheritance: Inheritance = pickle.loads(channel.recv(size, socket.MSG_WAITALL))
        resource.setrlimit(resource.RLIMIT_NOFILE, inheritance.open_files_limit)
        while len(_inherited_fds) < inheritance.fd_count:
            _inherited_fds.extend(reduction.recvfds(channel, FDS_PER_MESSAGE))
    except EOFError:  # the main process has given up on this worker, or is gone
        return 1
    os.environ.clear()
    os.environ.update(inheritance.environment)
    machine.pin(inheritance.cores)
    sys.modules["numpy.random"].seed()  # or every worker would import the user's code with the same random state
    sys.modules["torch"].default_generator.seed()
    # The rest is as in `multiprocessing.spawn.spawn_main`: it sets the path, the folder and `__main__`, and runs.
    resource_tracker._resource_tracker._fd = _inherited_fds[0]  # type: ignore[attr-defined]
    return spawn._main(channel.detach(), os.dup(fd))
