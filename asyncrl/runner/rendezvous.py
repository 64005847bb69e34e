"""How the runners of a job's ranks talk: a few JSON messages, through torchrun's store."""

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
from asyncrl.system.ranks import JOINING_SEC, Rank
from asyncrl.system.threads import environment

_POLL_SEC, _FAREWELL_SEC = 0.02, 5.0


class Rendezvous:
    """Each rank ends by saying `end`, with an `error` if it did not end well."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        with self._in_contact():
            self._store = rank.open_store(serve=rank.hosts_store)
            self.rank = dataclasses.replace(rank, token=self._learn_token() if rank.index else self._give_token())

    def post(self, subject: str, **message: Any) -> None:
        with suppress(RuntimeError):  # if the store is gone, the next `hear` says so
            self._store.set(self._key(subject, self.rank.index), json.dumps(message))

    def wait_for(self, subject: str, rank: int) -> dict[str, Any]:
        """What that rank says on the subject, or its `end`, if that comes first. Its failure is raised here."""
        keys = self._key(subject, rank), self._key("end", rank)
        with self._in_contact():
            while not (said := [key for key in keys if self._store.check([key])]):
                time.sleep(_POLL_SEC)
            message = json.loads(self._store.get(said[0]))
        if "error" in message:
            raise (SettingsError if message["refused"] else RunError)(
                f"The job ends with rank {rank}. {message['error']}"
            )
        return message

    def leave(self) -> None:
        """A store that rank 0 serves must outlast the others' last questions."""
        self.post("gone")
        keys, deadline = [self._key("gone", rank) for rank in range(self.rank.count)], time.monotonic() + _FAREWELL_SEC
        while self.rank.hosts_store and not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(_POLL_SEC)
        del self._store

    def _key(self, subject: str, rank: int) -> str:
        return f"{self.rank.token}/{subject}/{rank}"

    def _give_token(self) -> str:
        """The store outlives a restart, so a greeting in it may be that of a rank which is dead."""
        token = f"asyncrl/{uuid.uuid4().hex}"

        def answered(rank: int) -> bool:
            if self._store.check([greeting := f"asyncrl/greeting/{rank}"]):
                self._store.set(self._store.get(greeting).decode(), token)
            return self._store.check([f"{token}/joined/{rank}"])

        for rank in range(1, self.rank.count):
            self._wait_for(rank, answered)
        return token

    def _learn_token(self) -> str:
        self._store.set(f"asyncrl/greeting/{self.rank.index}", letterbox := f"asyncrl/{uuid.uuid4().hex}")
        self._wait_for(0, lambda _: self._store.check([letterbox]))
        token = self._store.get(letterbox).decode()
        self._store.set(f"{token}/joined/{self.rank.index}", "")
        return token

    def _wait_for(self, rank: int, has_joined: Callable[[int], bool]) -> None:
        deadline = time.monotonic() + JOINING_SEC
        while not has_joined(rank):
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {rank} has not joined in {JOINING_SEC:g} s. Start the same command on every rank."
                )
            time.sleep(_POLL_SEC)

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except (torch.distributed.DistError, OSError) as error:
            raise RunError(
                f"Rank {self.rank.index} cannot use the job's store at {self.rank.address}:{self.rank.port}: "
                f"{str(error).splitlines()[0].rstrip('.')}. Check the address, and that rank 0's machine is up."
            ) from None


@contextmanager
def own_share(rank: Rank, wants_gpu: bool) -> Iterator[None]:
    """Within, this process and all that it starts see only this rank's cores and GPU."""
    gpus, variables = torch.cuda.device_count() * wants_gpu, {}
    if 0 < gpus < rank.local_count:
        raise SettingsError(
            f"This machine has {rank.local_count} ranks and {gpus} GPUs. Lower --nproc-per-node, or give --device cpu."
        )
    if gpus > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[rank.local_index]
    allowed, usable = machine.allowed_cores(), machine.usable_cores()
    cores = rank.share_of(allowed, usable) if rank.local_count > 1 else None
    with ExitStack() as stack:
        if cores and usable < len(allowed):  # under a quota, every job's shares would be of the first cores
            claim = CoreClaim(allowed, len(cores))
            stack.callback(claim.release)
            cores = claim.cores
        with machine.pinned(cores), environment(variables):
            yield
