"""A network namespace with only loopback in it, for the engines of one match.

An engine listens on every interface, and has no option to change that. A process that has threads cannot enter a user
namespace, and the caller must keep its network. So ViZDoom is given a launcher, which enters the namespace and
execs the engine. This file is also that launcher's script, and imports nothing from asyncrl.
"""

import contextlib
import ctypes
import fcntl
import os
import shlex
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SCRIPT = (sys.executable, "-I", "-S", __file__)
_READY = "ready"


class NoNamespaceError(Exception):
    """This system does not let the user make a network namespace."""


@contextlib.contextmanager
def isolating_launcher(executable: str) -> Iterator[str]:
    """The path of a program that runs `executable` in a new namespace. All launches in this block share it."""
    if sys.platform != "linux":
        raise NoNamespaceError("only Linux has them")
    pipes = subprocess.PIPE
    with subprocess.Popen([*_SCRIPT, "create"], stdin=pipes, stdout=pipes, text=True) as holder:
        try:
            assert holder.stdout
            if (answer := holder.stdout.readline().strip()) != _READY:
                raise NoNamespaceError(answer or "the process that makes one was killed")
            # In memory, since the temporary folder may not allow programs. The launcher inherits the descriptor.
            with os.fdopen(os.memfd_create("asyncrl-doom-launcher", 0), "wb", buffering=0) as launcher:
                command = shlex.join([*_SCRIPT, "enter", str(holder.pid), executable])
                launcher.write(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
                yield f"/proc/self/fd/{launcher.fileno()}"
        finally:
            holder.kill()


def _create() -> None:
    """Make the namespace, and keep it until standard input closes."""
    user, group = os.geteuid(), os.getegid()
    try:
        try:
            _call_libc("unshare", _CLONE_NEWNET)
        except PermissionError:  # an ordinary user has that right only within a user namespace
            _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        print(error.strerror)
        return
    print(_READY, flush=True)
    sys.stdin.read()


def _enter(holder: str, *command: str) -> None:
    for namespace_type in ("user", "net"):
        namespace = Path("/proc", holder, "ns", namespace_type)
        if not namespace.samefile(f"/proc/self/ns/{namespace_type}"):
            with namespace.open("rb") as file:
                _call_libc("setns", file.fileno(), 0)
    os.execv(command[0], command)


def _call_libc(function: str, *arguments: int) -> None:
    """Call libc. `os` has `unshare` and `setns` only from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    if sys.argv[1] == "create":
        _create()
    else:
        _enter(*sys.argv[2:])
