"""The update loop, which every algorithm shares."""

import functools
import math
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.graphs.step import Capture, StaticStep
from asyncrl.graphs.tape import Tensors
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch, under
from asyncrl.learners.optim import make_optimizer
from asyncrl.learners.recipe import FinishedUpdate, Metrics, Recipe, Trajectories, Update
from asyncrl.models.model import Model

_EAGER_UPDATES = 2
"""Of each kind, before it is captured. A kind that occurs only at the start is not worth capturing."""


def may_capture(model: Model, config: Config) -> bool:
    return config.update_mode == "graph" and model.device.type in ("cpu", "cuda") and not model.uncapturable_module()


class Learner:
    """Trains a model by a `Recipe`. Its owner calls `update` while it is `ready`, and otherwise `add`s a trajectory."""

    def __init__(self, model: Model, config: Config, communicator: Communicator, recipe: Recipe[Any, Any]) -> None:
        self.model, self.config, self.recipe, self.source = model, config, recipe, recipe.source
        self.updates = 0
        self.fraction_done = 0.0
        """Of the run, for schedules. The owner sets it."""
        self._communicator, self._oldest_version = communicator, 0
        self._stateful = (*recipe.stateful_parts, recipe.source)
        modules = recipe.optimizers or {"optimizer": model}
        captures = recipe.capturable and may_capture(model, config)
        self.capture = Capture("The update", captures, _EAGER_UPDATES, not communicator.shares_state)
        self.optimizers = {name: make_optimizer(module, config, self.capture) for name, module in modules.items()}
        self._version = torch.zeros((), dtype=torch.int64, device=model.device)
        self._gradient_step = StaticStep(self._compute_gradient, model.device, self.capture, unchecked=["metrics"])
        self._metric_names: dict[Hashable, list[str]] = {}
        for name, optimizer in self.optimizers.items():
            is_part_of_model = next(modules[name].parameters()) in set(model.parameters())
            communicator.join(model if is_part_of_model else modules[name], optimizer)

    def ready(self) -> bool:
        return self.source.ready()

    def free_capacity(self) -> int:
        return self.source.free_capacity()

    def add(self, trajectory: Trajectories) -> None:
        for stage in self.recipe.on_arrival:
            trajectory = stage(trajectory)
        for part in self.recipe.stateful_parts:
            part.observe(trajectory, self.updates)
        self.source.add(trajectory)

    def update(self, learning_rate: float) -> Metrics:
        """Take one optimiser step, and return scalar metrics that are still on the device.

        They include `trained_steps`, and `skipped`, which is true if a gradient was not finite and was not applied.
        """
        for stage in self.recipe.before_update:
            stage()
        batch = self.source.next(self)
        events = self.schedule(batch)
        values, tensors = batch.flatten()
        self._version.fill_(self.updates)
        results = self._gradient_step(variant := (values, events), tensors)
        batch.cache = batch.cache or {name: x.clone() for name, x in under("cache/", results).items()}
        metrics = dict(zip(self._metric_names[variant], results["metrics"].clone().unbind(), strict=True))
        rate = learning_rate if self.recipe.learning_rate is None else self.recipe.learning_rate
        norms = [self._communicator.step(optimizer, rate) for optimizer in self.optimizers.values()]
        norm = functools.reduce(Tensor.hypot, norms)
        self.updates += 1
        for after_update in self.recipe.after_update:
            after_update(FinishedUpdate(self.config, batch, self.updates, metrics, results.get("priorities")))
        return metrics | {"grad_norm": norm, "skipped": ~(norm < math.inf)}

    def schedule(self, batch: Batch) -> frozenset[str]:
        """The events of the coming update."""
        return frozenset(event for part in self._stateful for event in part.schedule(batch, self.updates, self.config))

    def new_update(self, batch: Batch, events: frozenset[str] = frozenset()) -> Update[Any, Any]:
        self._version.fill_(self.updates)
        return self._update_of(batch, events)

    def loss(self, update: Update[Any, Any]) -> Tensor:
        """Run the stages from the transforms to the loss terms, and fill in `update`."""
        recipe = self.recipe
        for transform in recipe.transforms:
            transform(update)
        update.outputs = recipe.forward(update)
        for transform in recipe.targets:
            transform(update)
        terms = [term(update) for term in recipe.losses]
        loss = functools.reduce(operator.add, (term.value for term in terms if term.value is not None))

        update.priorities = next((term.priorities for term in terms if term.priorities is not None), None)
        means = {name: x.detach() for term in terms for name, x in term.metrics.items()} | {"loss": loss.detach()}
        update.metrics = self._communicator.all_reduce_scalars(means)
        for diagnostic in recipe.diagnostics:
            update.metrics |= diagnostic(update)
        update.metrics["trained_steps"] = update.valid_count
        return recipe.scale_loss(update, loss)

    def counters(self) -> dict[str, Any]:
        """Totals and current values to report."""
        counters: dict[str, Any] = {"updates": self.updates}
        for part in self._stateful:
            counters |= part.counters(self.updates)
        return counters

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs beside the model, as tensors and plain values."""
        state: dict[str, Any] = {"updates": self.updates}
        state |= {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        for part in self._stateful:
            state |= part.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for name, optimizer in self.optimizers.items():
            if name in state:  # an extension may be added on resuming
                optimizer.load_state_dict(state[name])
        for part in self._stateful:
            part.load_state_dict(state)

    def set_hyperparameters(self, config: Config) -> None:
        """Continue with other values of the settings that a schedule or population-based training changes."""
        if config == self.config:
            return
        self.config = config
        for part in self._stateful:
            part.set_hyperparameters(config)
        self._drop_graphs()

    def load_from_donor(self, state: Mapping[str, Any]) -> None:
        """Continue from another learner's state, whose weights the model now has. The counters stay as they are."""
        counters = {name: value for name, value in self.state_dict().items() if type(value) is int}
        self.load_state_dict({**state, **counters})
        self.updates += 1  # the count is also the version of the weights
        self._oldest_version = self.updates
        self._drop_graphs()

    def close(self) -> None:
        self.source.close()

    def _drop_graphs(self) -> None:
        self._gradient_step.forget()
        for optimizer in self.optimizers.values():
            optimizer.set_hyperparameters(self.config)

    def _update_of(self, batch: Batch, events: frozenset[str]) -> Update[Any, Any]:
        return Update(self.model, self.config, self._communicator, batch, events, self._version, self._oldest_version)

    def _compute_gradient(self, variant: tuple[Hashable, frozenset[str]], tensors: Tensors) -> Tensors:
        values, events = variant
        batch = Batch.unflatten(values, tensors)
        was_cached = bool(batch.cache)
        self.loss(update := self._update_of(batch, events)).backward()
        self._metric_names[variant] = list(update.metrics)
        results = {} if was_cached else {f"cache/{name}": x for name, x in batch.cache.items()}
        if update.priorities is not None:
            results["priorities"] = update.priorities
        return results | {"metrics": torch.stack([x.detach().float() for x in update.metrics.values()])}
