"""What all the Q learners share: the network, how it acts, and the step of its optimiser."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.core.spaces import MASK, Spaces
from asyncrl.core.trajectory import ENV, FieldSpec
from asyncrl.learners.base import BaseAlgorithm, Learner
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.optim import make_optimizer
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import QNetwork
from asyncrl.ops.q_learning import epsilon_greedy, epsilon_ladder, pick

MAX_JOINT_ACTIONS = 1024


def epsilon_of(config: Config, model: QNetwork, envs: Tensor) -> Tensor | float:
    if not model.training:
        return config.eval_epsilon
    if config.epsilon_ladder:
        return epsilon_ladder(envs, config.num_envs, config.epsilon_ladder_base, config.epsilon_ladder_span)
    return model.epsilon


def epsilon_at(c: Config, steps: int) -> float:
    return c.epsilon_final + (c.epsilon_start - c.epsilon_final) * max(1 - steps / c.epsilon_decay_steps, 0)


class QLearner(Learner):
    def __init__(self, model: QNetwork, communicator: Communicator, config: Config) -> None:
        self.config = config
        self._model, self._communicator = model, communicator
        self._optimizer = make_optimizer(model, config)
        communicator.join(model, self._optimizer)
        self._device = self._optimizer.weights.device
        self._generator = None if self._device.type == "meta" else torch.Generator(self._device)
        self._steps = 0
        self._lag: float | None = None
        self._start()

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        valid = trajectory["valid"][:-1]
        if valid.any():
            self._lag = self.updates - float(trajectory["policy_version"][:-1][valid].mean())
        self._steps += int(np.count_nonzero(valid)) * self._communicator.size
        self._model.epsilon.fill_(self._epsilon())

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        self._model.draw_noise(self._generator)
        loss, metrics = self._next_loss()
        loss.backward()
        norm = self._communicator.apply(self._optimizer, learning_rate)
        self.updates += 1
        whole = {"trained_steps": metrics.pop("trained_steps"), "grad_norm": norm, "skipped": ~norm.isfinite()}
        return self._communicator.totals(metrics | {"loss": loss.detach()}) | whole

    def retune(self, config: Config) -> None:
        self._optimizer.settings = config

    @abstractmethod
    def _next_loss(self) -> tuple[Tensor, dict[str, Tensor]]: ...

    def counters(self) -> dict[str, Any]:
        acting = self._epsilon() if self.updates else self.config.epsilon_start  # it travels with the weights
        epsilon = None if self.config.epsilon_ladder else acting
        return super().counters() | {"epsilon": epsilon, "policy_lag_mean": self._lag}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "steps": self._steps, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self._steps = state["updates"], state["steps"]
        self._optimizer.load_state_dict(state["optimizer"])
        self._start()

    def _start(self) -> None:
        self._model.epsilon.fill_(self._epsilon())
        if self._generator:
            self._generator.manual_seed(derive_seed(self.config.seed, "learner's noise", self.updates))

    def _epsilon(self) -> float:
        return epsilon_at(self.config, self._steps)


class QAlgorithm(BaseAlgorithm[QNetwork]):
    values_actions = True

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        fix = "Use --algo appo or ppo, or wrap the env to give it"
        if spaces.continuous_size:
            raise SettingsError(
                f"{config.algo} learns a value for each action, so it cannot take the continuous actions in "
                f"{spaces.action_space}. {fix} discrete ones."
            )
        if (count := math.prod(spaces.action_choices)) > MAX_JOINT_ACTIONS:
            raise SettingsError(
                f"{config.algo} learns a value for each combination of the action heads. {spaces.action_space} has "
                f"{count:,}, and the most is {MAX_JOINT_ACTIONS:,}. {fix} fewer."
            )

    def build_model(self) -> QNetwork:
        return QNetwork(self.spaces, self.config)

    def fields(self, model: QNetwork) -> dict[str, FieldSpec]:
        """The values of the best action and of the one taken, in the model's `RewardScaler`."""
        return {"value": FieldSpec(), "q": FieldSpec()}

    def act(
        self, model: QNetwork, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        model.draw_noise(generator)
        values, state = self._values(model, rows, state, generator)
        if generator is None:
            action = values.argmax(-1)
        else:
            action = epsilon_greedy(values, epsilon_of(self.config, model, rows[ENV]), generator)
        return {"action": model.actions.split(action), "value": values.amax(-1), "q": pick(values, action)}, state

    def value(self, model: QNetwork, rows: Timesteps, state: Tensor) -> Tensor:
        values = self._values(model, rows, state, None)[0].amax(-1)
        return model.inputs.rewards.denormalize(values.to(rows["prev_reward"].dtype))

    def evaluate_actions(self, model: QNetwork, rows: Timesteps, state: Tensor) -> dict[str, Tensor]:
        values, denormalize = self._values(model, rows, state, None)[0], model.inputs.rewards.denormalize
        return {
            "q": denormalize(pick(values, model.actions.join(rows["action"]))),
            "value": denormalize(values.amax(-1)),
        }

    def remarks(self) -> Iterator[str]:
        c = self.config
        if not c.use_rnn and (c.algo in ("r2d2", "drqn") or c.match_rnn_parameters):
            twin = type(self)(dataclasses.replace(c, use_rnn=True), self.spaces)
            own, recurrent = (sum(p.numel() for p in a.empty_model().parameters()) for a in (self, twin))
            hint = "" if c.match_rnn_parameters else " --match_rnn_parameters evens that out."
            yield f"This feed-forward network has {own:,} parameters, and the recurrent one has {recurrent:,}.{hint}"

    def _values(
        self, model: QNetwork, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        features, state = model(rows, state)
        return model.values(model.predict(features, generator), rows.get(MASK)), state
