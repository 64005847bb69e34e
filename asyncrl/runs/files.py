"""Writing a run's files so that a kill leaves the old one whole, and checking their format version."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from asyncrl.errors import SettingsError

FORMAT_VERSION = 1
"""Of run folders and checkpoints. Raise it when an older release would misread them, and migrate older ones."""


def check_version(contents: Any, path: Path) -> None:
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise SettingsError(f"{path} was not written by asyncrl: it has no format version.")
    if version > FORMAT_VERSION:
        raise SettingsError(
            f"{path} has format version {version}, and this asyncrl reads up to {FORMAT_VERSION}. Upgrade asyncrl."
        )


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def finite_or_none(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
