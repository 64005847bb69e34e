"""Cleaning up after this process if it is killed."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from asyncrl.system import descriptors

_WAIT_THEN_RUN = 'while read -r line; do last=$line; done; exec "$@" "$last"'


class OrphanCleaner:
    """A shell that waits, in a session of its own, for this process to end. Then it runs `orphan_cleanup.py`."""

    def __init__(self, action: str, *arguments: str) -> None:
        read, write = os.pipe()
        self._pipe = descriptors.keep_from_forks(write)
        self._shell: subprocess.Popen[bytes] | None = None
        script = [sys.executable, "-P", str(Path(__file__).with_name("orphan_cleanup.py")), action, *arguments]
        with contextlib.suppress(OSError):  # with no shell, the run continues without orphan clean-up
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", f"trap '' INT TERM HUP USR1; {_WAIT_THEN_RUN}", "asyncrl-orphan-cleaner", *script],
                stdin=read,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        os.close(read)

    def set_argument(self, text: str) -> None:
        """Set the last argument of the clean-up action."""
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{text}\n".encode())

    def dismiss(self, run_cleanup: bool = False) -> None:
        if self._shell and not run_cleanup:
            self._shell.kill()
        descriptors.close(self._pipe)
        if self._shell:
            self._shell.wait()
