"""Claims on cores, by which the runs on one machine pin to different ones."""

import errno
import itertools
import socket
import sys
import weakref

from asyncrl.system import descriptors

_PREFIX = "\0asyncrl-core"


class CoreClaim:
    """`count` of the `allowed` cores, those with the fewest claims first. It lasts as long as this object.

    A claim is the name of an abstract Unix socket, which never listens. Only one process can hold a name, and the
    kernel frees it however that process ends.
    """

    def __init__(self, allowed: list[int], count: int) -> None:
        self.cores: list[int] = []
        self._held: list[int] = []
        self.release = weakref.finalize(self, _close_all, self._held)
        if sys.platform != "linux":  # nothing is pinned there
            self.cores = allowed[:count]
        levels = itertools.count()
        while len(self.cores) < min(count, len(allowed)):
            level = next(levels)
            for core in allowed:
                if len(self.cores) < count and core not in self.cores and self._take(f"{_PREFIX}-{core}-{level}"):
                    self.cores.append(core)

    def _take(self, name: str) -> bool:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(name)
            except OSError as error:
                return error.errno != errno.EADDRINUSE  # a sandbox that allows no claims must not stop the run
            self._held.append(descriptors.keep_from_forks(claim.detach()))
        return True


def _close_all(held: list[int]) -> None:
    for descriptor in held:
        descriptors.close(descriptor)
