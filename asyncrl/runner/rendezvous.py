"""JSON messages between the main processes of a job's ranks, through torchrun's store."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.system import machine
from asyncrl.system.core_claims import CoreClaim
from asyncrl.system.ranks import JOIN_TIMEOUT_SEC, Rank
from asyncrl.system.threads import environment

_POLL_SEC, _LEAVE_TIMEOUT_SEC = 0.02, 5.0


class Rendezvous:
    """Posts and waits for messages. Each rank's last message is `end`, which has an `error` if the rank failed."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        with self._explaining_store_errors():
            self._store = rank.open_store(serve=rank.hosts_store)
            self.rank = dataclasses.replace(rank, token=self._receive_token() if rank.index else self._send_token())

    def post(self, subject: str, **message: Any) -> None:
        with suppress(RuntimeError):  # if the store is gone, the next `wait_for` raises
            self._store.set(self._key(subject, self.rank.index), json.dumps(message))

    def wait_for(self, subject: str, rank: int) -> dict[str, Any]:
        """The rank's message on `subject`, or its `end` message if that comes first. Raises if that rank failed."""
        keys = self._key(subject, rank), self._key("end", rank)
        with self._explaining_store_errors():
            while not (posted := [key for key in keys if self._store.check([key])]):
                time.sleep(_POLL_SEC)
            message = json.loads(self._store.get(posted[0]))
        if "error" in message:
            raise (SettingsError if message["refused"] else RunError)(f"Rank {rank} ended the job. {message['error']}")
        return message

    def leave(self) -> None:
        """Disconnect. If rank 0 serves the store, it first waits for the other ranks to finish their reads."""
        self.post("gone")
        keys = [self._key("gone", rank) for rank in range(self.rank.count)]
        deadline = time.monotonic() + _LEAVE_TIMEOUT_SEC
        while self.rank.hosts_store and not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(_POLL_SEC)
        del self._store

    def _key(self, subject: str, rank: int) -> str:
        return f"{self.rank.token}/{subject}/{rank}"

    def _send_token(self) -> str:
        """Give each rank a new key prefix. The store outlives a restart, so a greeting may be from a dead rank."""
        token = f"asyncrl/{uuid.uuid4().hex}"

        def answered(rank: int) -> bool:
            if self._store.check([greeting := f"asyncrl/greeting/{rank}"]):
                self._store.set(self._store.get(greeting).decode(), token)
            return self._store.check([f"{token}/joined/{rank}"])

        for rank in range(1, self.rank.count):
            self._wait_until_joined(rank, answered)
        return token

    def _receive_token(self) -> str:
        self._store.set(f"asyncrl/greeting/{self.rank.index}", reply_key := f"asyncrl/{uuid.uuid4().hex}")
        self._wait_until_joined(0, lambda _: self._store.check([reply_key]))
        token = self._store.get(reply_key).decode()
        self._store.set(f"{token}/joined/{self.rank.index}", "")
        return token

    def _wait_until_joined(self, rank: int, has_joined: Callable[[int], bool]) -> None:
        deadline = time.monotonic() + JOIN_TIMEOUT_SEC
        while not has_joined(rank):
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {rank} has not joined in {JOIN_TIMEOUT_SEC:g} s. Start the same command on every rank."
                )
            time.sleep(_POLL_SEC)

    @contextmanager
    def _explaining_store_errors(self) -> Iterator[None]:
        try:
            yield
        except (torch.distributed.DistError, OSError) as error:
            raise RunError(
                f"Rank {self.rank.index} cannot use the job's store at {self.rank.address}:{self.rank.port}: "
                f"{str(error).splitlines()[0].rstrip('.')}. Check the address, and that rank 0's machine is up."
            ) from None


@contextmanager
def rank_resources(rank: Rank, wants_gpu: bool) -> Iterator[None]:
    """Restrict this process and its children to this rank's cores and GPU."""
    gpus, variables = torch.cuda.device_count() if wants_gpu else 0, {}
    if 0 < gpus < rank.local_count:
        raise SettingsError(
            f"This machine has {rank.local_count} ranks and {gpus} GPUs. Lower --nproc-per-node, or give --device cpu."
        )
    if gpus > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[rank.local_index]
    allowed, usable = machine.allowed_cores(), machine.usable_cores()
    cores = rank.local_cores(allowed, usable) if rank.local_count > 1 else None
    with ExitStack() as stack:
        if cores and usable < len(allowed):  # under a quota, every job would otherwise take the first cores
            claim = CoreClaim(allowed, len(cores))
            stack.callback(claim.release)
            cores = claim.cores
        with machine.pinned(cores), environment(variables):
            yield
