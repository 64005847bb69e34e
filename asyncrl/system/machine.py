"""The cores, memory and CPU features available to this job, and process-wide tuning."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def allowed_cores() -> list[int]:
    """The ids of the cores that this process may run on."""
    process = psutil.Process()
    return sorted(process.cpu_affinity() or []) if hasattr(process, "cpu_affinity") else [*range(os.cpu_count() or 1)]


def usable_cores() -> int:
    """How many cores the job can keep busy, given its affinity and any CPU quota."""
    count = len(allowed_cores())
    for folder in _cgroups("cpu"):
        quota = _read_ints(folder / "cpu.max") or _read_ints(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def available_memory() -> int:
    """Bytes that the job can still take, given any cgroup limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit in _read_ints(folder / "memory.max") or _read_ints(folder / "memory.limit_in_bytes"):
            # The cgroup's own usage figure counts file cache, which the kernel gives back on demand.
            stat = (line.split() for line in _read(folder / "memory.stat").splitlines())
            used = sum(int(size) for name, size in stat if name in ("anon", "shmem", "total_rss"))
            available = min(available, max(limit - (used or psutil.Process().memory_info().rss), 0))
    return available


def pin(cores: list[int]) -> None:
    """Keep this process, and the threads and engines that it starts from now on, on `cores`."""
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        process.cpu_affinity(cores)


@contextlib.contextmanager
def pinned(cores: list[int] | None) -> Iterator[None]:
    """`pin` for the duration of the block. A process started in the block stays pinned."""
    allowed = allowed_cores()
    try:
        pin(cores or allowed)
        yield
    finally:
        pin(allowed)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_stopped(pid: int) -> bool:
    try:
        return _process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


_process = lru_cache(maxsize=1)(psutil.Process)  # each worker checks the main process several times a second


def lower_group_priority(by: int) -> None:
    """Raise the niceness of every thread in this process group, engines included."""
    if by:
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PGRP, 0, os.getpriority(os.PRIO_PROCESS, 0) + by)


def seconds_waited_for_cores() -> float:
    """How long this process's threads have been ready to run and had no core, or 0 if unknown."""
    counts = map(_read_ints, Path("/proc/self/task").glob("*/schedstat"))
    return sum(numbers[1] for numbers in counts if numbers) / 1e9


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel.

    Otherwise each update faults its activations in afresh, page by page, which can double its time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 256 << 20)


def release_freed_memory() -> None:
    """Hand back what `keep_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_flags() -> set[str]:
    return set(_cpu_info().get("flags", "").split())


def cpu_favours_int16() -> bool:
    """AMX multiplies far more bf16 values a cycle than the kernels do integers."""
    flags = cpu_flags()
    return "avx2" in flags and "amx_bf16" not in flags


def cpu_has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & cpu_flags())


def describe_hardware() -> dict[str, object]:
    return {
        "cpu": _cpu_info().get("model name") or platform.processor(),
        "cpu_has_bf16": cpu_has_bf16(),
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.system(),
    }


@cache
def _cpu_info() -> dict[str, str]:
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and every one above it, since each of their limits applies. Versions 1 and 2."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / folder for folder in (cgroup, *cgroup.parents))


def _read_ints(*files: Path) -> list[int]:
    """The integers in some files. "max" and -1, which mean no limit, are left out."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
