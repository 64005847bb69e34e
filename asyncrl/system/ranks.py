"""This process's rank in a job that `torchrun` has started."""

import datetime
import ipaddress
import os
import socket
from dataclasses import dataclass
from typing import Any

from asyncrl.core.errors import SettingsError

_REQUIRED_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
JOIN_TIMEOUT_SEC = 900.0


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    local_index: int
    local_count: int
    address: str
    port: int
    hosts_store: bool
    """Whether this rank serves the rendezvous store. Rank 0 does if started manually, and otherwise torchrun does."""
    token: str = ""
    """Separates this launch's keys from those of earlier launches in the same store."""

    @classmethod
    def from_environment(cls) -> "Rank | None":
        environ = os.environ
        if not all(name in environ for name in _REQUIRED_VARIABLES):
            return None
        try:
            index, count, port = int(environ["RANK"]), int(environ["WORLD_SIZE"]), int(environ["MASTER_PORT"])
            local = int(environ.get("LOCAL_RANK", 0)), int(environ.get("LOCAL_WORLD_SIZE", 1))
        except ValueError as error:
            raise SettingsError(f"torchrun's variables must be whole numbers: {error}. Fix them.") from None
        if count > 1 and not 0 <= index < count:
            raise SettingsError(f"RANK={index} must be from 0 to below WORLD_SIZE={count}. Start it with torchrun.")
        address, manual = environ["MASTER_ADDR"], environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if manual and (address == "localhost" or local[1] == count) and not _is_loopback(address):
            address = "127.0.0.1"
        return cls(index, count, *local, address, port, manual and index == 0) if count > 1 else None

    @property
    def on_one_machine(self) -> bool:
        return self.local_count == self.count or self.address == "localhost" or _is_loopback(self.address)

    def open_store(self, serve: bool = False) -> Any:
        from torch.distributed import TCPStore

        timeout = datetime.timedelta(seconds=JOIN_TIMEOUT_SEC)
        listener = None
        if serve and _is_loopback(self.address):  # by default, the store listens on every interface
            family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
            listener = socket.create_server((self.address, self.port), family=family).detach()
        return TCPStore(
            self.address,
            self.port,
            is_master=serve,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def local_cores(self, cores: list[int], usable: int) -> list[int]:
        """This rank's subset of the machine's `cores`, of which a CPU quota may let the job use only `usable`."""
        per_rank = max(usable // self.local_count, 1)
        return [cores[(self.local_index * per_rank + i) % len(cores)] for i in range(per_rank)]


def _is_loopback(address: str) -> bool:
    """Host names are not resolved: a host's name often gives loopback locally, and its real address elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
