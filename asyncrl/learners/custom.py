"""Running a user's `asyncrl.Algorithm`, on the batches that IMPALA would get."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import STATE, FieldSpec, step_fields
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.learners.buffered import BufferedLearner
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import as_float32
from asyncrl.models.custom_algorithm import CustomNetwork
from asyncrl.models.custom_encoder import user_code_errors
from asyncrl.models.encoders import Timesteps

_TRIAL_ROWS = 3


class CustomLearner(BufferedLearner):
    def __init__(self, model: CustomNetwork, communicator: Communicator, config: Config) -> None:
        self._model = model
        self._env_columns = {"reward", "prev_reward", *(leaf.name for leaf in model.inputs.leaves)}
        super().__init__(model, communicator, config, config.batch_size // config.rollout)

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        batch, total = self._buffer.next(), self._communicator.total
        valid, count = batch.steps["valid"], total(batch.steps["valid"].sum())
        if batch.uses == 1:
            self._model.inputs.update_statistics(batch.steps, valid, total)
        [features], _ = self._model.features(batch.rows, batch.state)
        terms = self._model.head.loss(features, as_float32(batch.steps, self._env_columns))
        if not (isinstance(terms, Mapping) and "loss" in terms and all(x.shape == valid.shape for x in terms.values())):
            raise RunError(
                f"{type(self._model.head).__name__}.loss must return a dict that has 'loss', with each value of "
                f"shape [T, B], here {list(valid.shape)}. asyncrl takes the means, over the valid rows."
            )
        terms = {name if name == "loss" else f"algo/{name}": x for name, x in terms.items()}
        terms["policy_lag_mean"] = self.updates - batch.steps["policy_version"]
        means = {name: torch.where(valid, x, 0).sum() / count.clamp(min=1) for name, x in terms.items()}
        means["loss"].backward()
        norm = self._communicator.apply(self._optimizer, learning_rate)
        self.updates += 1
        totals = {"trained_steps": count, "grad_norm": norm, "skipped": ~norm.isfinite()}
        return self._communicator.totals({name: x.detach() for name, x in means.items()}) | totals

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "optimizer": self._optimizer.state_dict(), "batches": self._buffer.admitted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self._buffer.admitted = state["updates"], state["batches"]
        self._optimizer.load_state_dict(state["optimizer"])


class CustomAlgorithm(BaseAlgorithm[CustomNetwork]):
    def build_model(self) -> CustomNetwork:
        with user_code_errors(f"The algorithm {self.config.algo!r}"):
            return CustomNetwork(self.spaces, self.config)

    def build_learner(self, model: CustomNetwork, communicator: Communicator) -> CustomLearner:
        return CustomLearner(model, communicator, self.config)

    def fields(self, model: CustomNetwork) -> dict[str, FieldSpec]:
        spaces, name = self.spaces, f"{type(model.head).__name__}.act"
        mask = torch.ones(_TRIAL_ROWS, sum(spaces.action_choices), dtype=torch.bool) if spaces.masked else None
        with user_code_errors(name), torch.no_grad():
            outputs = dict(model.head.act(torch.zeros(_TRIAL_ROWS, model.feature_size), mask, torch.Generator()))
            shapes = {key: list(x.shape) for key, x in outputs.items()}
        action = outputs.pop("action", torch.zeros(0))
        if action.numel() != _TRIAL_ROWS * spaces.action_size or any(x[:1] != [_TRIAL_ROWS] for x in shapes.values()):
            raise SettingsError(
                f"{name} must return 'action' as [B, {spaces.action_size}], and all else as [B, ...]. "
                f"For B={_TRIAL_ROWS} it returned {shapes}."
            )
        if taken := sorted(outputs.keys() & {*step_fields(spaces), STATE, "live_state", "owner", "generation"}):
            raise SettingsError(f"{name} records {taken[0]!r}, which a trajectory already has. Rename it.")
        return {key: FieldSpec(tuple(x.shape[1:]), x.numpy().dtype.name) for key, x in outputs.items()}

    def act(
        self, model: CustomNetwork, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        [features], state = model.features(rows, state)
        outputs = dict(model.head.act(features[0], rows[MASK][0] if MASK in rows else None, generator))
        outputs["action"] = outputs["action"].float().reshape(-1, self.spaces.action_size)
        return {name: x.unsqueeze(0) for name, x in outputs.items()}, state

    def value(self, model: CustomNetwork, rows: Timesteps, state: Tensor) -> Tensor:
        if (value := self.act(model, rows, state, None)[0].get("value")) is None:
            raise SettingsError(f"{self.config.algo} has no value. Return one from its act, as 'value'.")
        return value

    def has_value(self, model: CustomNetwork) -> bool:
        return "value" in self.fields(model)

    def evaluate_actions(self, model: CustomNetwork, rows: Timesteps, state: Tensor) -> dict[str, Tensor]:
        return {"features": model.features(rows, state)[0][0]}

    def max_timesteps(self) -> int:
        return (self.config.circular_buffer_size + 1) * self.config.batch_size
