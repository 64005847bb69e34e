"""The communicator of several ranks, over torch.distributed. Every rank must make the same calls in the same order."""

import datetime
import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, distributed, nn

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError
from asyncrl.graphs.foreign import call_collective
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.optim.base import Optimizer
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.system.ranks import JOIN_TIMEOUT_SEC, Rank
from asyncrl.system.threads import environment

_NO_LIMIT_SEC = 365 * 86400.0


class RankLost(RunError):
    pass


class DistributedCommunicator(Communicator):
    """Each rank's loss is its part of the mean over all their batches, so the sum of their gradients is the mean's."""

    def __init__(self, rank: Rank, config: Config) -> None:
        self.size, self._rank = rank.count, rank
        self.can_block_device = config.device.startswith("cuda")
        """NCCL's collectives wait on the device, where one that a lost rank never joins blocks all later work."""
        backend = "cpu:gloo,cuda:nccl" if self.can_block_device else "gloo"
        # Longer than the stall timeout, so that the stalled rank's own watchdog reports the cause first.
        timeout = datetime.timedelta(seconds=max(2 * config.stall_timeout_sec or _NO_LIMIT_SEC, JOIN_TIMEOUT_SEC))
        with ExitStack() as stack, _detecting_lost_ranks():
            stack.enter_context(environment(_interfaces(rank)))  # NCCL reads its variable only in the first collective
            store = distributed.PrefixStore(f"{rank.token}/learners", rank.open_store())
            distributed.init_process_group(
                backend, store=store, rank=rank.index, world_size=rank.count, timeout=timeout
            )
            self._environment = stack.pop_all()

    def join(self, model: nn.Module, optimizer: Optimizer) -> None:
        with _detecting_lost_ranks():
            for x in (optimizer.weights, *model.buffers()):
                distributed.broadcast(contiguous := x.contiguous(), 0)
                x.copy_(contiguous)

    def all_reduce(self, x: Tensor, largest: bool = False) -> Tensor:
        reduced = x.detach().clone(memory_format=torch.contiguous_format)
        call_collective(_maximum if largest else _sum, reduced)
        return reduced

    def all_reduce_scalars(self, scalars: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(scalars, self.all_reduce(torch.stack([x.float() for x in scalars.values()])), strict=True))

    def step(self, optimizer: Optimizer, learning_rate: float | Tensor) -> Tensor:
        _sum(optimizer.gradient)
        norm = optimizer.step(learning_rate)
        if not optimizer.ELEMENTWISE:
            with _detecting_lost_ranks():
                distributed.broadcast(optimizer.weights, 0)
        return norm

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked in rank order."""
        gathered = x.new_zeros(self.size, *x.shape)
        gathered[self._rank.index] = x
        return self.all_reduce(gathered)

    def checkpoint_of_rank_0(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """Broadcast rank 0's checkpoint, since the ranks need not share a file system."""
        torch.save(checkpoint, file := io.BytesIO())
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        size = int(self.all_gather(torch.tensor(len(data)))[0])
        with _detecting_lost_ranks():
            distributed.broadcast(data := torch.empty(size, dtype=torch.uint8) if self._rank.index else data, 0)
        return torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=True)

    def close(self) -> None:
        with self._environment:
            distributed.destroy_process_group()


def _sum(x: Tensor) -> None:
    with _detecting_lost_ranks():
        distributed.all_reduce(x)


def _maximum(x: Tensor) -> None:
    with _detecting_lost_ranks():
        distributed.all_reduce(x, distributed.ReduceOp.MAX)


def _interfaces(rank: Rank) -> dict[str, str]:
    """The variables that keep one machine's job on loopback, except those that the user has set."""
    if not (rank.on_one_machine and sys.platform == "linux"):
        return {}
    return {name: "lo" for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ}


@contextmanager
def _detecting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0].rpartition("] ")[2].partition(". ")[0]
        raise RankLost(
            f"Lost contact with another rank ({cause}), so the job ends. That rank's own output has the cause. "
            "The same command with --experiment resumes the run, and so does torchrun's --max-restarts."
        ) from None
