"""Claims on CPU cores, so that the runs on one machine pin to different cores."""

import errno
import itertools
import socket
import sys
import weakref

from asyncrl.system import descriptors

_PREFIX = "\0asyncrl-core"


class CoreClaim:
    """Claims `count` of the `allowed` cores, the least claimed first, for the lifetime of this object.

    A claim is the name of an abstract Unix socket, which never listens. Only one process can hold a name, and the
    kernel frees it however that process ends.
    """

    def __init__(self, allowed: list[int], count: int) -> None:
        self.cores: list[int] = []
        self._fds: list[int] = []
        self.release = weakref.finalize(self, _close_all, self._fds)
        if sys.platform != "linux":  # nothing is pinned there
            self.cores = allowed[:count]
        levels = itertools.count()
        while len(self.cores) < min(count, len(allowed)):
            level = next(levels)
            for core in allowed:
                if len(self.cores) < count and core not in self.cores and self._try_claim(f"{_PREFIX}-{core}-{level}"):
                    self.cores.append(core)

    def _try_claim(self, name: str) -> bool:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(name)
            except OSError as error:
                return error.errno != errno.EADDRINUSE  # a sandbox that allows no claims must not stop the run
            self._fds.append(descriptors.keep_from_forks(claim.detach()))
        return True


def _close_all(fds: list[int]) -> None:
    for descriptor in fds:
        descriptors.close(descriptor)
