"""The clean-up actions of `OrphanCleaner`. This file runs as a script, and imports nothing from asyncrl."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil


def end_groups(grace: str, leaders: str) -> None:
    """Kill the process groups that have not ended by themselves within `grace` seconds."""
    groups, deadline = [int(word) for word in leaders.split()], time.monotonic() + float(grace)
    while (groups := [group for group in groups if _signal(group, 0)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for group in groups:
        _signal(group, signal.SIGKILL)


def undo_doom_launch(scratch: str, preexisting: str) -> None:
    """Kill the engine that was starting in `scratch`, and delete its files, except the `preexisting` ones."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == scratch:
                process.kill()
    # Only the dead process knew their names. A running game maps its files as soon as it creates them.
    files = {path for path in Path("/dev/shm").glob("ViZDoom*") if path.name not in preexisting.split()}
    time.sleep(0.3)
    for process in psutil.process_iter() if files else ():
        with contextlib.suppress(psutil.Error):
            files -= {Path(mapped.path) for mapped in process.memory_maps()}
    for path in files:
        with contextlib.suppress(OSError):
            if path.stat().st_uid == os.getuid():
                path.unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def _signal(group: int, number: int) -> bool:
    for send in (os.killpg, os.kill):  # a worker that is still importing has no group yet
        with contextlib.suppress(OSError):
            send(group, number)
            return True
    return False


if __name__ == "__main__":
    {"end_groups": end_groups, "undo_doom_launch": undo_doom_launch}[sys.argv[1]](*sys.argv[2:])
