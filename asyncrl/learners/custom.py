"""Runs a user's `asyncrl.Algorithm`, on the batches that IMPALA would get."""

from collections.abc import Mapping

import torch
from torch import Tensor

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import STATE, FieldSpec, step_fields
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import as_float32
from asyncrl.learners.data.circular_buffer import CircularBuffer
from asyncrl.learners.recipe import Loss, Recipe, Update
from asyncrl.models.custom_algorithm import CustomNetwork
from asyncrl.models.custom_encoder import user_code_errors
from asyncrl.models.encoders import Timesteps

_TRIAL_AGENTS = 3


CustomUpdate = Update[CustomNetwork, Tensor]
"""The outputs are the core's features."""


def _update_input_statistics(update: CustomUpdate) -> None:
    if update.batch.first_use:
        update.model.inputs.update_statistics(update.batch.steps, update.valid, update.communicator.all_reduce)


def _forward(update: CustomUpdate) -> Tensor:
    [features], _ = update.model.features(update.batch.timesteps, update.batch.state)
    return features


def _loss(update: CustomUpdate) -> Loss:
    model, steps, shape = update.model, update.batch.steps, update.valid.shape
    env_fields = {"reward", "prev_reward", *(leaf.name for leaf in model.inputs.leaves)}
    terms = model.head.loss(update.outputs, as_float32(steps, env_fields))
    if not (isinstance(terms, Mapping) and "loss" in terms and all(x.shape == shape for x in terms.values())):
        raise RunError(
            f"{type(model.head).__name__}.loss must return a dict that has 'loss', with each value of "
            f"shape [T, B], here {list(shape)}. asyncrl takes the means, over the valid steps."
        )
    metrics = {f"algo/{name}": update.mean(x) for name, x in terms.items() if name != "loss"}
    metrics["policy_lag_mean"] = update.mean(update.version - steps["policy_version"])
    return Loss(update.mean(terms["loss"]), metrics)


class CustomAlgorithm(AlgorithmImplementation[CustomNetwork]):
    def build_model(self) -> CustomNetwork:
        with user_code_errors(f"The algorithm {self.config.algo!r}"):
            return CustomNetwork(self.spaces, self.config)

    def recipe(self, model: CustomNetwork, communicator: Communicator) -> Recipe[CustomNetwork, Tensor]:
        source = CircularBuffer(self.config, model.device)
        return Recipe(source=source, transforms=[_update_input_statistics], forward=_forward, losses=[_loss])

    def fields(self, model: CustomNetwork) -> dict[str, FieldSpec]:
        spaces, name = self.spaces, f"{type(model.head).__name__}.act"
        mask = torch.ones(_TRIAL_AGENTS, sum(spaces.action_choices), dtype=torch.bool) if spaces.masked else None
        with user_code_errors(name), torch.no_grad():
            outputs = dict(model.head.act(torch.zeros(_TRIAL_AGENTS, model.feature_size), mask, torch.Generator()))
            shapes = {key: list(x.shape) for key, x in outputs.items()}
        action = outputs.pop("action", torch.zeros(0))
        if action.numel() != _TRIAL_AGENTS * spaces.action_size or any(
            x[:1] != [_TRIAL_AGENTS] for x in shapes.values()
        ):
            raise SettingsError(
                f"{name} must return 'action' as [B, {spaces.action_size}], and all else as [B, ...]. "
                f"For B={_TRIAL_AGENTS} it returned {shapes}."
            )
        if taken := sorted(outputs.keys() & {*step_fields(spaces), STATE, "live_state", "owner", "generation"}):
            raise SettingsError(f"{name} records {taken[0]!r}, which a trajectory already has. Rename it.")
        return {key: FieldSpec(tuple(x.shape[1:]), x.numpy().dtype.name) for key, x in outputs.items()}

    def act(
        self, model: CustomNetwork, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        [features], state = model.features(timesteps, state)
        outputs = dict(model.head.act(features[0], timesteps[MASK][0] if MASK in timesteps else None, generator))
        outputs["action"] = outputs["action"].float().reshape(-1, self.spaces.action_size)
        return {name: x.unsqueeze(0) for name, x in outputs.items()}, state

    def value(self, model: CustomNetwork, timesteps: Timesteps, state: Tensor) -> Tensor:
        if (value := self.act(model, timesteps, state, None)[0].get("value")) is None:
            raise SettingsError(f"{self.config.algo} has no value. Return one from its act, as 'value'.")
        return value

    def has_value(self, model: CustomNetwork) -> bool:
        return "value" in self.fields(model)

    def evaluate_actions(self, model: CustomNetwork, timesteps: Timesteps, state: Tensor) -> dict[str, Tensor]:
        return {"features": model.features(timesteps, state)[0][0]}
