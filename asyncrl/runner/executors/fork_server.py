"""A process that imports torch once and forks workers, as the main process sees it.

multiprocessing's own forkserver does not fit: a program has only one, which outlives a run, listens on a named socket,
keeps the environment that it started with, and passes at most 256 descriptors. This one is reached through a socket
pair, and never sees a job: each new worker gets what a spawned one would, straight from the main process.
"""

import contextlib
import multiprocessing.context
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from multiprocessing import reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess

from asyncrl.runner.executors.fork_server_main import FDS_PER_MESSAGE, REPORT, Inheritance, InheritedFd
from asyncrl.system import descriptors, machine
from asyncrl.system.signals import blocked_signals
from asyncrl.system.threads import environment, worker_thread_env

UNKNOWN_STATUS = 256
"""The exit status of a worker that outlived the server."""

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from asyncrl.runner.executors.fork_server_main import main; "
    "sys.exit(main(int(sys.argv[1])))"
)
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTORCH_")
"""Prefixes of the variables that the loader, Python, NumPy and torch read only once."""
_REPLY_SEC, _POLL_SEC = 10.0, 0.002

_current: ContextVar["ForkServer | None"] = ContextVar("fork_server", default=None)


class ForkServer:
    """Has no process until `start`. A server that has failed or been closed is not started again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._ready = sys.platform != "linux", False  # elsewhere, a fork after these imports is unsafe
        self._variables: dict[str, str] = {}
        self._statuses: dict[int, int] = {}
        self._forked: int | None = None

    def start(self) -> None:
        """Start the server if it is not running. One that has forked nothing is replaced if its variables are stale."""
        if self._process and self._forked is None and self._variables != _start_variables():
            self._kill()
        if self._process or self._closed:
            return
        self._variables, self._ready = _start_variables(), False
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        try:
            self._socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with server_end, blocked_signals(), environment(worker_thread_env(1)):
                fd = server_end.fileno()
                command = [spawn.get_executable(), *flags, "-c", _START, str(fd), *map(str, sys.path)]
                self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[fd])
        except OSError:
            self._closed = True
        else:
            descriptors.keep_from_forks(self._socket.fileno())

    @property
    def importing(self) -> bool:
        self._receive_all()
        return bool(self._process) and not self._ready

    def fork(self, process: BaseProcess) -> "ForkedProcess | None":
        """Run `process`, which has not been started. None if the server cannot, and then it can still be spawned."""
        if not (self._process and self._ready):
            return None
        channel, worker_end = socket.socketpair()
        self._forked = None
        with worker_end, contextlib.suppress(OSError):
            reduction.sendfds(self._socket, [worker_end.fileno()])
            while self._forked is None and self._receive(_REPLY_SEC):
                pass
        if self._forked is None:
            channel.close()
            self.close()
            return None
        return ForkedProcess(self, self._forked, channel, process)

    def exit_status(self, pid: int) -> int | None:
        self._receive_all()
        if pid in self._statuses:
            return self._statuses.pop(pid)
        return None if self._process or machine.is_alive(pid) else UNKNOWN_STATUS

    def close(self) -> None:
        """End the server. Its workers are not affected."""
        self._closed = True
        self._kill()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            descriptors.close(self._socket.detach())

    def _receive_all(self) -> None:
        while self._receive(0):
            pass

    def _receive(self, timeout: float) -> bool:
        """Handle one report, if one comes in time."""
        if not self._process:
            return False
        self._socket.settimeout(timeout)
        try:
            report = self._socket.recv(REPORT.size)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            report = b""
        if not report:
            self.close()
            return False
        match REPORT.unpack(report):
            case (b"R", _, _):
                self._ready = True
            case (b"F", pid, _):
                self._forked = pid
            case (_, pid, status):
                self._statuses[pid] = status
        return True


class ForkedProcess:
    """A child of the server, with those methods of a started `multiprocessing.Process` that a worker needs."""

    DupFd = InheritedFd

    def __init__(self, server: ForkServer, pid: int, channel: socket.socket, process: BaseProcess) -> None:
        self.pid, self._server, self._channel = pid, server, channel
        self._status: int | None = None
        self._fds = [resource_tracker.getfd() or 0]
        multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            pickles = [reduction.ForkingPickler.dumps(x) for x in (spawn.get_preparation_data(process.name), process)]
        except BaseException:
            channel.close()  # the worker exits
            raise
        finally:
            multiprocessing.context.set_spawning_popen(None)
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        inheritance = Inheritance(dict(os.environ), machine.allowed_cores(), open_files, len(self._fds))
        with contextlib.suppress(ConnectionError):  # the worker has died, and the next poll will see that
            channel.sendall(len(data := pickle.dumps(inheritance)).to_bytes(8) + data)
            for start in range(0, len(self._fds), FDS_PER_MESSAGE):
                reduction.sendfds(channel, self._fds[start : start + FDS_PER_MESSAGE])
            channel.sendall(b"".join(pickles))

    def duplicate_for_child(self, fd: int) -> int:
        """Called by multiprocessing for each descriptor that it pickles."""
        if fd not in self._fds:
            self._fds.append(fd)
        return self._fds.index(fd)

    @property
    def exitcode(self) -> int | None:
        if self._status is None:
            self._status = self._server.exit_status(self.pid)
        return self._status

    def kill(self) -> None:
        if self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def join(self) -> None:
        deadline = time.monotonic() + _REPLY_SEC
        while self.exitcode is None:
            if time.monotonic() > deadline and not machine.is_alive(self.pid):  # the server has been stopped
                self._server.close()
            time.sleep(_POLL_SEC)

    def close(self) -> None:
        self._channel.close()


@contextlib.contextmanager
def early_server() -> Iterator[None]:
    """Start a server now for the run in this block, so that its imports overlap the main process's."""
    with contextlib.closing(ForkServer()) as server:
        token = _current.set(server)
        try:
            server.start()
            yield
        finally:
            _current.reset(token)


def take_server() -> ForkServer:
    """The server of the enclosing `early_server`, unless it is taken, or a new one. The caller closes it."""
    server = _current.get() or ForkServer()
    _current.set(None)
    return server


def _start_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
