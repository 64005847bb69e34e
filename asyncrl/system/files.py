"""Crash-safe file writes: atomic replacement, and appending whole records."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL = ".*.partial"
"""Matches the temporary files that an interrupted atomic write leaves."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` once it is complete and synced."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # sync the rename too, before older files are deleted. Not all systems support this.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Appender:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._last_offset = self._file.tell()

    def write(self, data: bytes, replace_last: bool = False) -> None:
        """Append a record. If the write fails, as on a full disk, the partial record is removed."""
        if replace_last:
            self._file.truncate(self._last_offset)
        self._last_offset = self._file.seek(0, 2)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._last_offset)
            raise

    def close(self) -> None:
        self._file.close()
