"""Loading fixed_point.c, compiled for this CPU."""

import ctypes
import functools
from pathlib import Path

from asyncrl.system import machine
from asyncrl.system.c_compiler import load_library

_EXTENSIONS = {"avx512bw": "-mavx512bw", "avx512_vnni": "-mavx512vnni"}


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
    return load_library(Path(__file__).with_name("fixed_point.c"), ["-O3", "-mavx2", "-mfma", *extensions])
