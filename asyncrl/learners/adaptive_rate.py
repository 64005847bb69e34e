"""Sample Factory's learning rate that adapts to the KL divergence from the behaviour policy."""

from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.config.settings import Config
from asyncrl.learners.actor_critic_losses import kl_to_behaviour_policy
from asyncrl.learners.actor_critic_targets import PolicyUpdate
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.recipe import DataSource, FinishedUpdate, Loss, Stateful

_FACTOR, _TOLERANCE = 1.5, 2.0


class KlAdaptiveRate(Stateful):
    """The rate stays on the device. It follows a metric that is summed over the ranks, so all have the same."""

    def __init__(self, config: Config, device: torch.device, source: DataSource) -> None:
        self._source, self._initial = source, config.learning_rate
        self.rate = torch.tensor(config.learning_rate, device=device)
        self._kl_sum, self._steps = torch.zeros((), device=device), torch.zeros((), device=device)
        self._updates = 0
        """Since the last adaptation, as are the two sums."""

    def schedule(self, batch: Batch, updates: int, config: Config) -> tuple[()]:
        if config.learning_rate != self._initial:  # given on resuming, or mutated by PBT
            self._initial = config.learning_rate
            self.rate.fill_(self._initial)
        return ()

    def measure(self, update: PolicyUpdate) -> Loss:
        with torch.no_grad():
            return Loss(None, {"behaviour_kl": update.mean(kl_to_behaviour_policy(update))})

    def adapt(self, update: FinishedUpdate) -> None:
        c, steps = update.config, update.metrics["trained_steps"]
        self._kl_sum.addcmul_(update.metrics["behaviour_kl"], steps)
        self._steps.add_(steps)
        self._updates += 1
        if c.lr_schedule == "kl_adaptive_epoch" and self._updates < self._source.updates_per_epoch:
            return
        kl, threshold = self._kl_sum / self._steps, c.lr_schedule_kl_threshold  # NaN changes nothing
        lower = (self.rate / _FACTOR).clamp(min=c.lr_adaptive_min)
        higher = (self.rate * _FACTOR).clamp(max=c.lr_adaptive_max)
        unless_lower = torch.where(kl < threshold / _TOLERANCE, higher, self.rate)
        self.rate.copy_(torch.where(kl > threshold * _TOLERANCE, lower, unless_lower))
        self._kl_sum.zero_()
        self._steps.zero_()
        self._updates = 0

    def counters(self, updates: int) -> dict[str, Any]:
        return {"learning_rate": float(self.rate)}

    def state_dict(self) -> dict[str, Any]:
        return {"adapted_learning_rate": self.rate, "initial_learning_rate": self._initial}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "adapted_learning_rate" in state:  # the schedule may be chosen on resuming
            self.rate.copy_(state["adapted_learning_rate"])
            self._initial = state["initial_learning_rate"]
