"""Adding a run's extensions to its algorithm's recipe. A run without any gets the recipe as it is."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.trajectory import STATE
from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch
from asyncrl.extensions.registry import build_extensions
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch, as_float32
from asyncrl.learners.learner import Learner
from asyncrl.learners.noise import Noise
from asyncrl.learners.recipe import Loss, Recipe, Stateful, Trajectories, Update
from asyncrl.models.model import Features, Model
from asyncrl.ops.statistics import AllReduce
from asyncrl.system.transfers import upload

AnyUpdate = Update[Any, Any]


def build_learner(algorithm: AlgorithmImplementation[Any], model: Model, communicator: Communicator) -> Learner:
    recipe = algorithm.recipe(model, communicator)
    if extensions := build_extensions(algorithm, model):
        recipe = ExtensionStages(extensions, model, algorithm.config, communicator.size).added_to(recipe)
    return Learner(model, algorithm.config, communicator, recipe)


class ExtensionStages(Stateful):
    def __init__(self, extensions: Mapping[str, Extension], model: Model, config: Config, ranks: int) -> None:
        self._extensions, self._model, self._ranks = extensions, model, ranks
        self._steps = dict.fromkeys(extensions, 0)
        """This rank's steps since each extension was added."""
        self._steps_on_device = {name: torch.zeros((), device=model.device) for name in extensions}
        self._noise = Noise(config, model.device, "extensions")
        self._bonuses: dict[str, float] = {}

    def added_to(self, recipe: Recipe[Any, Any]) -> Recipe[Any, Any]:
        def forward(update: AnyUpdate) -> Any:
            with update.model.watching_features() as seen:  # after a burn-in, the trained pass comes last
                outputs = recipe.forward(update)
            update.features = seen.first(len(update.valid))
            return outputs

        trained = {
            f"optimizer of {name}": x for name, x in self._extensions.items() if any(True for _ in x.parameters())
        }
        return dataclasses.replace(
            recipe,
            on_arrival=[*recipe.on_arrival, self.add_rewards],
            transforms=[*recipe.transforms, self.transform],
            forward=forward,
            losses=[*recipe.losses, self.loss],
            optimizers={**(recipe.optimizers or {"optimizer": self._model}), **trained},
            stateful_parts=[*recipe.stateful_parts, self],
            capturable=recipe.capturable and all(x.capturable for x in self._extensions.values()),
        )

    @torch.no_grad()
    def add_rewards(self, trajectory: Trajectories) -> Trajectories:
        rewarding = {name: x for name, x in self._overriding("reward") if not x.is_finished(self._total_steps(name))}
        if not rewarding:
            return trajectory
        fields = {name: torch.as_tensor(x) for name, x in trajectory.items() if not name.startswith("episode_")}
        if any(x.reward_reads_network for x in rewarding.values()):
            fields = {name: upload(x, self._model.device) for name, x in fields.items()}
        state, reward, valid = fields.pop(STATE), fields["reward"].clone(), fields["valid"][:-1]
        for name, extension in rewarding.items():
            if (bonus := extension.reward(self._batch(name, fields, state, None, _not_across_ranks))) is not None:
                _check_shape(bonus, valid.shape, f"{type(extension).__name__}.reward")
                reward[:-1] += (bonus := torch.where(valid, bonus, 0))
                self._bonuses[f"{name}/reward_size"] = float(bonus.abs().sum() / valid.sum().clamp(min=1))
        on_host = isinstance(trajectory["reward"], np.ndarray)
        return {**trajectory, "reward": reward.cpu().numpy() if on_host else reward}

    def transform(self, update: AnyUpdate) -> None:
        batch = update.batch
        for name, extension in self._running("transform", update).items():
            view = self._batch(name, batch.timesteps, batch.state, None, update.communicator.all_reduce)
            for field, x in dict(extension.transform(view)).items():
                _check_shape(x, view[field].shape, f"{type(extension).__name__}.transform's {field!r}")
                batch.timesteps = batch.timesteps | {field: x.to(batch.timesteps[field].dtype)}
                if batch.length:
                    batch.steps = batch.steps | {field: batch.timesteps[field][: batch.length]}

    def loss(self, update: AnyUpdate) -> Loss:
        batch, shape, start = update.batch, update.valid.shape, update.config.burn_in if update.config.use_rnn else 0
        fields = {name: x[start : start + len(update.valid)] for name, x in batch.timesteps.items()}
        fields |= {name: x for name, x in batch.steps.items() if x.shape[:2] == shape and name != STATE}
        fields["valid"] = update.valid
        metrics, losses = {}, []
        for name, extension in self._running("loss", update).items():
            view = self._batch(name, fields, batch.state, update.features, update.communicator.all_reduce)
            terms, method = extension.loss(view), f"{type(extension).__name__}.loss"
            if not isinstance(terms, Mapping):
                raise SettingsError(f"{method} must return a dict, such as {{'loss': errors}}.")
            for key, x in terms.items():
                _check_shape(x, shape, f"{method}'s {key!r}", scalar=True)
                metrics[f"{name}/{key}"] = update.mean(x.float())
            losses += [metrics[f"{name}/loss"]] if "loss" in terms else []
        return Loss(sum(losses[1:], losses[0]) if losses else None, metrics)

    def observe(self, trajectory: Trajectories, updates: int) -> None:
        new = int(np.count_nonzero(trajectory["valid"][:-1]))
        self._steps = {name: steps + new for name, steps in self._steps.items()}

    def schedule(self, batch: Batch, updates: int, config: Config) -> list[str]:
        if config.spec.hogwild:  # a worker sees only its own steps, but the shared count of updates
            self._steps = dict.fromkeys(self._steps, updates * config.batch_size)
        for name, steps in self._steps_on_device.items():
            steps.fill_(self._total_steps(name))
        # Learners that share a policy count different steps, and must agree on what runs.
        shared = self._ranks > 1 or config.spec.hogwild
        return [f"run {name}" for name, x in self._extensions.items() if shared or not x.is_finished(self._steps[name])]

    def set_hyperparameters(self, config: Config) -> None:
        for extension in self._extensions.values():
            extension.config = config

    def counters(self, updates: int) -> dict[str, Any]:
        return dict(self._bonuses)

    def state_dict(self) -> dict[str, Any]:
        states = {name: extension.state_dict() for name, extension in self._extensions.items()}
        return {"extensions": states, "extension_steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An extension that was added on resuming starts afresh."""
        for name, saved in state.get("extensions", {}).items():
            if name in self._extensions:
                self._extensions[name].load_state_dict(saved)
        self._steps = {name: state.get("extension_steps", {}).get(name, 0) for name in self._extensions}
        self._noise.load_state_dict(state)

    def _total_steps(self, name: str) -> int:
        return self._steps[name] * self._ranks

    def _overriding(self, method: str) -> Iterator[tuple[str, Extension]]:
        unchanged = getattr(Extension, method)
        return ((name, x) for name, x in self._extensions.items() if getattr(type(x), method) is not unchanged)

    def _running(self, method: str, update: AnyUpdate) -> dict[str, Extension]:
        return {name: extension for name, extension in self._overriding(method) if f"run {name}" in update.events}

    def _batch(
        self, name: str, fields: dict[str, Tensor], state: Tensor, features: Features | None, all_reduce: AllReduce
    ) -> ExtensionBatch:
        fields = as_float32(fields, ("reward", "value", "returns", "advantages", "discount"))
        return ExtensionBatch(
            fields, self._model, state, features, all_reduce, self._steps_on_device[name], self._noise.generator
        )


def _not_across_ranks(x: Tensor, largest: bool = False) -> Tensor:
    """Ranks receive their trajectories at different times."""
    return x


def _check_shape(x: object, shape: torch.Size, what: str, scalar: bool = False) -> None:
    if not isinstance(x, Tensor) or not (x.shape == shape or (scalar and not x.dim())):
        got = list(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise SettingsError(
            f"{what} must be a tensor of shape {list(shape)} here{', or a scalar' * scalar}, and is {got}."
        )
