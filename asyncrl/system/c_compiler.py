"""Compiling a C file on first use, and keeping the library in the user's cache."""

import contextlib
import ctypes
import hashlib
import importlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_FLAGS = ("-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC", "-pipe")
_COMPILE_SEC = 60


def load_library(source: Path, flags: Sequence[str]) -> ctypes.CDLL | str:
    """The compiled library, or else why there is none."""
    importlib.import_module("torch")  # first, so that the library shares its OpenMP threads
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *flags]
    identity = repr((command, platform.machine(), platform.libc_ver())).encode() + source.read_bytes()
    name = f"{source.stem}_{hashlib.sha256(identity).hexdigest()[:16]}.so"
    try:
        with contextlib.suppress(OSError, RuntimeError):  # there may be no home, or a read-only one
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asyncrl"
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(cache / name))
            cache.mkdir(0o700, parents=True, exist_ok=True)
            return _compile([*command, str(source)], cache / name)
        with tempfile.TemporaryDirectory(prefix="asyncrl-") as scratch:
            return _compile([*command, str(source)], Path(scratch) / name)
    except (OSError, subprocess.SubprocessError) as error:
        first_error_line = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().partition("\n")[0]
        return f"it needs a C compiler with OpenMP, such as gcc, as `cc` or in CC ({first_error_line or error})"


def _compile(command: list[str], path: Path) -> ctypes.CDLL:
    """Compile and load the library. The file is replaced atomically, since other runs may be compiling it too."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built, env = Path(scratch) / path.name, os.environ | {"TMPDIR": scratch}
        subprocess.run([*command, "-lm", "-o", built], capture_output=True, check=True, timeout=_COMPILE_SEC, env=env)
        built.replace(path)
    return ctypes.CDLL(str(path))
