"""Compiling fixed_point.c on first use, and keeping the result in the user's cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP threads)

from asyncrl.system import machine

_SOURCE = Path(__file__).with_name("fixed_point.c")
_FLAGS = ("-O3", "-mavx2", "-mfma", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC", "-pipe")
_EXTENSIONS = {"avx512bw": "-mavx512bw", "avx512_vnni": "-mavx512vnni"}
_COMPILE_SEC = 60


class Unavailable(RuntimeError):
    """The int16 kernels cannot be compiled or loaded on this machine."""


def why_unavailable() -> str | None:
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> ctypes.CDLL:
    if isinstance(loaded := _load(), str):
        raise Unavailable(f"--precision=int16 cannot run here: {loaded}.")
    return loaded


@functools.cache
def _load() -> ctypes.CDLL | str:
    if not {"avx2", "fma"} <= machine.cpu_flags():
        return "it needs Linux and a CPU with AVX2"
    extensions = [flag for name, flag in _EXTENSIONS.items() if name in machine.cpu_flags()]
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *extensions]
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode() + _SOURCE.read_bytes()).hexdigest()
    name = f"fixed_point_{digest[:16]}.so"
    try:
        with contextlib.suppress(OSError, RuntimeError):  # there may be no home, or a read-only one
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asyncrl"
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(cache / name))
            cache.mkdir(0o700, parents=True, exist_ok=True)
            return _compile(command, cache / name)
        with tempfile.TemporaryDirectory(prefix="asyncrl-") as scratch:
            return _compile(command, Path(scratch) / name)
    except (OSError, subprocess.SubprocessError) as error:
        first_error_line = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().partition("\n")[0]
        return f"it needs a C compiler with OpenMP, such as gcc, as `cc` or in CC ({first_error_line or error})"


def _compile(command: list[str], path: Path) -> ctypes.CDLL:
    """Compile and load the library. The file is replaced atomically, since other runs may be compiling it too."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built, env = Path(scratch) / path.name, os.environ | {"TMPDIR": scratch}
        subprocess.run([*command, _SOURCE, "-o", built], capture_output=True, check=True, timeout=_COMPILE_SEC, env=env)
        built.replace(path)
    return ctypes.CDLL(str(path))
