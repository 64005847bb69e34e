"""Runs a trainer for a while and measures it from outside, in the same way for every library."""

import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_START_LIMIT_SEC = 300
_MEMORY_EVERY_SEC = 10


@dataclass
class Watched:
    first_update_sec: float = 0.0
    lines: list[tuple[float, str]] = field(default_factory=list)
    """Each line of output, with the seconds from the command to its arrival."""
    memory_samples: list[int] = field(default_factory=list)

    @property
    def memory_gib(self) -> float:
        return statistics.median(self.memory_samples) / 2**30


def watch(command: list[str], folder: Path, is_first_update: Callable[[str], bool], seconds: float) -> Watched:
    """Run `command` until `seconds` after its first update, then stop its whole process tree."""
    watched, updated = Watched(), threading.Event()
    started = time.monotonic()
    process = psutil.Popen(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )

    def read() -> None:
        for line in process.stdout:
            watched.lines.append((time.monotonic() - started, line))
            if not updated.is_set() and is_first_update(line):
                watched.first_update_sec = watched.lines[-1][0]
                updated.set()

    def check_running() -> None:
        if process.poll() is not None or (not updated.is_set() and time.monotonic() - started > _START_LIMIT_SEC):
            raise RuntimeError(f"{command} did not train:\n" + "".join(line for _, line in watched.lines[-30:]))

    threading.Thread(target=read, daemon=True).start()
    try:
        while not updated.wait(1):
            check_running()
        samples = max(round(seconds / _MEMORY_EVERY_SEC), 1)
        for _ in range(samples):
            time.sleep(seconds / samples)
            check_running()
            watched.memory_samples.append(sum(p.memory_full_info().pss for p in _tree(process)))
    finally:
        _stop_tree(process)
    return watched


def rate(counts: list[tuple[float, int]], after: float) -> float:
    """How fast a counter grew, between its first and last changes later than `after` seconds."""
    changes = [now for before, now in itertools.pairwise(counts) if now[1] > before[1] and now[0] > after]
    (start, first), (end, last) = changes[0], changes[-1]
    return (last - first) / (end - start)


def _tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _stop_tree(process: psutil.Popen) -> None:
    """Stop the process tree. Sample Factory can leak engines and their /dev/shm files, so remove this run's."""
    tree, files = [], set()
    with contextlib.suppress(psutil.Error):
        tree = _tree(process)
        files = {m.path for p in tree for m in p.memory_maps() if m.path.startswith("/dev/shm/ViZDoom")}
        process.send_signal(signal.SIGINT)
        process.wait(20)
    for descendant in tree:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    psutil.wait_procs(tree, timeout=5)
    for file in files:
        Path(file).unlink(missing_ok=True)
