"""This process's place in a job that `torchrun` has started."""

import datetime
import ipaddress
import os
import socket
from dataclasses import dataclass
from typing import Any

from asyncrl.core.errors import SettingsError

_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
JOINING_SEC = 900.0


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    local_index: int
    local_count: int
    address: str
    port: int
    hosts_store: bool
    """Started by hand, rank 0 serves the store through which the ranks find each other. Otherwise torchrun does."""
    token: str = ""
    """Keeps the keys of this start apart from those of earlier ones in the same store."""

    @classmethod
    def from_environment(cls) -> "Rank | None":
        e = os.environ
        if not all(name in e for name in _NEEDED):
            return None
        try:
            index, count, port = int(e["RANK"]), int(e["WORLD_SIZE"]), int(e["MASTER_PORT"])
            local = int(e.get("LOCAL_RANK", 0)), int(e.get("LOCAL_WORLD_SIZE", 1))
        except ValueError as error:
            raise SettingsError(f"torchrun's variables must be whole numbers: {error}. Mend them.") from None
        if count > 1 and not 0 <= index < count:
            raise SettingsError(f"RANK={index} must be from 0 to below WORLD_SIZE={count}. Start it with torchrun.")
        address, by_hand = e["MASTER_ADDR"], e.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if by_hand and (address == "localhost" or local[1] == count) and not _is_loopback(address):
            address = "127.0.0.1"
        return cls(index, count, *local, address, port, by_hand and index == 0) if count > 1 else None

    @property
    def on_one_machine(self) -> bool:
        return self.local_count == self.count or self.address == "localhost" or _is_loopback(self.address)

    def open_store(self, serve: bool = False) -> Any:
        from torch.distributed import TCPStore

        patience = datetime.timedelta(seconds=JOINING_SEC)
        listener = None
        if serve and _is_loopback(self.address):  # left to itself, the store listens on every interface
            family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
            listener = socket.create_server((self.address, self.port), family=family).detach()
        return TCPStore(
            self.address,
            self.port,
            is_master=serve,
            timeout=patience,
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def share_of(self, cores: list[int], usable: int) -> list[int]:
        """Of this machine's cores, of which a quota may let the job use only `usable`."""
        each = max(usable // self.local_count, 1)
        return [cores[(self.local_index * each + i) % len(cores)] for i in range(each)]


def _is_loopback(address: str) -> bool:
    """Names are not looked up: a machine's own often gives loopback there, and its real address elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
