"""A file that grows by whole records."""

import contextlib
from pathlib import Path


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
