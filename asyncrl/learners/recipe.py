"""The parts from which an algorithm assembles its update. `learner.py` runs them in this order:

before-update -> data source -> transforms -> forward pass -> targets -> loss terms -> diagnostics -> loss scaling ->
optimisers -> after-update

The stages from the transforms to the loss scaling get an `Update`. They are captured and replayed, so they must be
static (`graphs/step.py`). They may branch on the settings, `Update.events` and `Batch.first_use`, but on no count.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.models.distributions import Distribution
from asyncrl.models.model import Features, Model

if TYPE_CHECKING:
    from asyncrl.learners.learner import Learner

M = TypeVar("M", bound=Model)
Outputs = TypeVar("Outputs")
Metrics = dict[str, Tensor]
Trajectories = Mapping[str, Any]
"""NumPy arrays. From a tensor env, all but `valid`, `policy_version` and the episodes' totals are tensors."""


class Update(Generic[M, Outputs]):
    """Everything about one update. Each stage reads what the earlier ones have filled in."""

    outputs: Outputs
    """Of the forward pass, with gradients."""

    def __init__(
        self,
        model: M,
        config: Config,
        communicator: Communicator,
        batch: Batch,
        events: frozenset[str],
        version: Tensor,
        oldest_version: int,
    ) -> None:
        self.model, self.config, self.communicator, self.batch = model, config, communicator, batch
        self.events = events
        """What the recipe's stateful parts have scheduled for this update."""
        self.version = version
        """The version of the weights, which is the number of updates before this one."""
        self.oldest_version = oldest_version
        """Steps from earlier versions were taken by weights that PBT has since replaced."""
        self.valid = batch.steps["valid"]
        """[T, B]: the steps that count in the loss. A transform may narrow it."""
        self.features: Features | None = None
        """Those of the forward pass, if a stage has asked for them."""
        self.targets: dict[str, Tensor] = {}
        self.distributions: dict[str, Distribution] = {}
        """Other policies on the batch, such as a target network's."""
        self.priorities: Tensor | None = None
        self.metrics: Metrics = {}

    @cached_property
    def valid_count(self) -> Tensor:
        """The number of valid steps, over all ranks."""
        return self.communicator.all_reduce(self.valid.sum())

    def mean(self, x: Tensor) -> Tensor:
        """This rank's part of the mean of x [T, B] over the valid steps of all ranks."""
        return torch.where(self.valid, x, 0).sum() / self._divisor

    @cached_property
    def _divisor(self) -> Tensor:
        return self.valid_count.clamp(min=1)


class FinishedUpdate(NamedTuple):
    """What the after-update stages get. They run eagerly, and must copy the `priorities` to keep them."""

    config: Config
    batch: Batch
    updates: int
    """How many there have been, this one included."""
    metrics: Metrics
    priorities: Tensor | None


class Loss(NamedTuple):
    """The result of a loss term. The loss and the metrics are this rank's part of a mean over all ranks."""

    value: Tensor | None
    """Already weighted. None if the term only measures."""
    metrics: Metrics
    priorities: Tensor | None = None
    """[B]: new priorities for a batch from the replay."""


class Stateful:
    """A part that keeps state between updates. Its entries go at the top level of the learner's state."""

    def observe(self, trajectory: Trajectories, updates: int) -> None:
        """Called with each trajectory, before the data source gets it."""

    def schedule(self, batch: Batch, updates: int, config: Config) -> Iterable[str]:
        """The names of the occasional work that the coming update must do. Called once before each."""
        return ()

    def set_hyperparameters(self, config: Config) -> None:
        """Called when a schedule or population-based training has changed the settings."""

    def counters(self, updates: int) -> dict[str, Any]:
        """Totals and current values to report."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class DataSource(Stateful, ABC):
    """Turns trajectories into batches. The learner trains while it is `ready`, and otherwise `add`s a trajectory."""

    publish_each_update: ClassVar[bool] = True
    """If not, the actors get new weights only once the source is no longer `ready`."""
    updates_per_epoch = 1
    """How many updates make one pass over the data that it holds."""

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def free_capacity(self) -> int:
        """How many agents' trajectories the next `add` can take."""

    @abstractmethod
    def add(self, trajectory: Trajectories) -> None:
        """Copy what is needed. The arrays are reused once this returns."""

    @abstractmethod
    def next(self, learner: "Learner") -> Batch: ...

    def open(self, folder: Path, resume: bool, updates: int) -> float:
        """Keep in `folder` what is too large for a checkpoint. Returns the seconds between saves, or 0 for none."""
        return 0.0

    def save(self, wait: bool) -> None:
        """Save to that folder: in the background, or with `wait` before returning."""

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Recipe(Generic[M, Outputs]):
    """One algorithm's update."""

    on_arrival: Sequence[Callable[[Trajectories], Trajectories]] = ()
    """Change new trajectories, once, before any other part sees them."""
    before_update: Sequence[Callable[[], None]] = ()
    source: DataSource
    transforms: Sequence[Callable[[Update[M, Outputs]], None]] = ()
    """Change the batch, the valid mask or the normalisers before the forward pass."""
    forward: Callable[[Update[M, Outputs]], Outputs]
    targets: Sequence[Callable[[Update[M, Outputs]], None]] = ()
    """Transforms that need the forward pass. They fill in `Update.targets`."""
    losses: Sequence[Callable[[Update[M, Outputs]], Loss]]
    """Pure functions, whose sum gets one backward pass. A term detaches whatever it must not train."""
    scale_loss: Callable[[Update[M, Outputs], Tensor], Tensor] = lambda update, loss: loss
    """From that sum, which is reported as `loss`, to what is differentiated."""
    diagnostics: Sequence[Callable[[Update[M, Outputs]], Metrics]] = ()
    """Metrics that are reported as they are, with no sum over ranks."""
    optimizers: Mapping[str, nn.Module] = field(default_factory=dict)
    """Modules with no parameter in common, each with an optimiser of this name. By default, the whole model."""
    learning_rate: Tensor | None = None
    """A rate that a stage adapts, in place of the scheduled one."""
    after_update: Sequence[Callable[[FinishedUpdate], None]] = ()
    stateful_parts: Sequence[Stateful] = ()
    """Every part above that keeps state, other than the data source."""
    capturable: bool = True
    """Whether the stages are static."""
