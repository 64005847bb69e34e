"""Checks at start-up that the replay fits in memory and on disk."""

import math
import os
import shutil
from pathlib import Path

from rich.filesize import decimal

from asyncrl.core.errors import SettingsError
from asyncrl.replay.archive import MAX_KEPT
from asyncrl.replay.layout import Layout

_MIN_FREE_BYTES = 1 << 20  # with less, no setting of the replay would help
_ATARI_COMPRESSION = 5  # the assumed ratio. Pong's is far higher, and none is assumed for other envs.


def check_capacity(layout: Layout, free_memory: int) -> None:
    flag = f"--replay_capacity={layout.capacity}"
    if layout.capacity < layout.min_capacity:
        raise SettingsError(
            f"{flag} is shared among {layout.envs} envs, and leaves each too few timesteps for a rollout and an item. "
            f"Give at least {layout.min_capacity}, or lower --num_envs."
        )
    if layout.nbytes > free_memory:
        rounding = layout.envs * math.lcm(layout.rollout, layout.stride)
        fitting = _floor_to_two_digits(0.95 * free_memory / layout.bytes_per_timestep - rounding)
        fix = f"--replay_capacity={fitting} would fit." if fitting >= layout.min_capacity else "Lower --num_envs."
        raise SettingsError(
            f"{flag} needs {decimal(layout.nbytes)} of memory, and the rest of the run leaves "
            f"{decimal(free_memory)}. {fix}"
        )


def check_disk(layout: Layout, folder: Path, max_steps: int | None, atari: bool) -> None:
    # Old segments are deleted only after the save that replaces them.
    timesteps = min((1 + MAX_KEPT) * layout.capacity, max_steps or math.inf)
    needed = timesteps * layout.bytes_per_timestep / (_ATARI_COMPRESSION if atari else 1)
    # Unlike `Path.exists`, `os.access` returns False where a parent cannot be read.
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))).free
    if free < _MIN_FREE_BYTES:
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


def _floor_to_two_digits(count: float) -> int:
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return int(count) // unit * unit
