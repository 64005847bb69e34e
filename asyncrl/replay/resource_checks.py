"""Checks at start-up that the replay fits in memory and on disk."""

import math
import os
import shutil
from pathlib import Path

from rich.filesize import decimal

from asyncrl.core.errors import SettingsError
from asyncrl.replay.archive import MOST_KEPT
from asyncrl.replay.layout import Layout

_FULL_BYTES = 1 << 20  # with less, no setting of the replay would help
_ATARI_SHRINKS = 5  # the compression that is counted on. Pong's is far more, and nothing is assumed of other envs.


def check_capacity(layout: Layout, free_memory: int) -> None:
    flag = f"--replay_capacity={layout.capacity}"
    if layout.capacity < layout.least_capacity:
        raise SettingsError(
            f"{flag} is shared among {layout.envs} envs, and leaves each too few rows for a rollout and an item. "
            f"Give at least {layout.least_capacity}, or lower --num_envs."
        )
    if layout.nbytes > free_memory:
        rounding = layout.envs * math.lcm(layout.rollout, layout.stride)
        fitting = _two_figures(0.95 * free_memory / layout.bytes_per_row - rounding)
        fix = f"--replay_capacity={fitting} would fit." if fitting >= layout.least_capacity else "Lower --num_envs."
        raise SettingsError(
            f"{flag} needs {decimal(layout.nbytes)} of memory, and the rest of the run leaves "
            f"{decimal(free_memory)}. {fix}"
        )


def check_disk(layout: Layout, folder: Path, most_steps: int | None, atari: bool) -> None:
    rows = min((1 + MOST_KEPT) * layout.capacity, most_steps or math.inf)  # what a save replaces goes only after it
    needed = rows * layout.bytes_per_row / (_ATARI_SHRINKS if atari else 1)
    # Unlike Path's, this test is false where a parent cannot be read.
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))).free
    if free < _FULL_BYTES:
        raise SettingsError(
            f"The disk that holds {folder.parent} is full: {decimal(free)} is free. "
            "Free some space, or change --train_dir."
        )
    free += sum(path.stat().st_size for path in folder.glob("*.zst"))
    if needed > free:
        raise SettingsError(
            f"Saving the replay may take {decimal(int(needed))} of disk, and {decimal(free)} is free. "
            "Lower --replay_capacity, change --train_dir, or give --save_replay_every_sec=0."
        )


def _two_figures(count: float) -> int:
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return int(count) // unit * unit
