"""Writing a file so that a kill leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL = ".*.partial"
"""Matches what a kill can leave of such a file."""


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
    with suppress(OSError):  # so that the new name lasts too, before older files are deleted. Not all systems can.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Appender:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._last_at = self._file.tell()

    def write(self, data: bytes, replace_last: bool = False) -> None:
        """If it fails, as on a full disk, no part of the record stays."""
        if replace_last:
            self._file.truncate(self._last_at)
        self._last_at = self._file.seek(0, 2)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._last_at)
            raise

    def close(self) -> None:
        self._file.close()
