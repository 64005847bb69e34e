"""What all the Q learners share: the network, how it acts, and how it explores."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import MASK, Spaces
from asyncrl.core.trajectory import ENV, FieldSpec
from asyncrl.learners.base import AlgorithmImplementation, in_reward_units
from asyncrl.learners.recipe import Stateful, Trajectories
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import QNetwork
from asyncrl.ops.q_learning import ILLEGAL, epsilon_greedy, epsilon_ladder
from asyncrl.ops.q_targets import pick

logger = logging.getLogger(__name__)

MAX_JOINT_ACTIONS = 1024


def epsilon_of(config: Config, model: QNetwork, envs: Tensor) -> Tensor | float:
    if not model.training:
        return config.eval_epsilon
    if config.epsilon_ladder:
        return epsilon_ladder(envs, config.num_envs, config.epsilon_ladder_base, config.epsilon_ladder_span)
    return model.epsilon


def epsilon_at(c: Config, steps: int) -> float:
    return c.epsilon_final + (c.epsilon_start - c.epsilon_final) * max(1 - steps / c.epsilon_decay_steps, 0)


class Exploration(Stateful):
    """Keeps the model's epsilon on its schedule."""

    def __init__(self, model: QNetwork, config: Config, ranks: int) -> None:
        self._model, self._config, self._ranks = model, config, ranks
        self.load_state_dict({"steps": 0})

    def observe(self, trajectory: Trajectories, updates: int) -> None:
        self._steps += int(np.count_nonzero(trajectory["valid"][:-1])) * self._ranks
        self._model.epsilon.fill_(epsilon_at(self._config, self._steps))

    def counters(self, updates: int) -> dict[str, Any]:
        c = self._config
        acting = epsilon_at(c, self._steps) if updates else c.epsilon_start  # it is published with the weights
        return {"epsilon": None if c.epsilon_ladder else acting}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        self._model.epsilon.fill_(epsilon_at(self._config, self._steps))


class QAlgorithm(AlgorithmImplementation[QNetwork]):
    value_needs_mask = True

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        if (count := math.prod(spaces.action_choices)) > MAX_JOINT_ACTIONS:
            raise SettingsError(
                f"{config.algo} learns a value for each combination of the action heads. {spaces.action_space} has "
                f"{count:,}, and the most is {MAX_JOINT_ACTIONS:,}. "
                "Use --algo appo or ppo, or wrap the env to give it fewer."
            )

    def build_model(self) -> QNetwork:
        return QNetwork(self.spaces, self.config)

    def fields(self, model: QNetwork) -> dict[str, FieldSpec]:
        """The values of the best action and of the one taken, in the model's `RewardScaler`."""
        return {"value": FieldSpec(), "q": FieldSpec()}

    def act(
        self, model: QNetwork, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        model.draw_noise(generator)
        values, state = self._values(model, timesteps, state, generator)
        if generator is None:
            action = values.argmax(-1)
        else:
            action = epsilon_greedy(values, epsilon_of(self.config, model, timesteps[ENV]), generator)
        return {"action": model.actions.split(action), "value": values.amax(-1), "q": pick(values, action)}, state

    def value(self, model: QNetwork, timesteps: Timesteps, state: Tensor) -> Tensor:
        return in_reward_units(model, self._values(model, timesteps, state, None)[0].amax(-1), timesteps)

    def outputs(self, model: QNetwork, timesteps: Timesteps, state: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        values, state = self._values(model, timesteps, state, None)
        legal, epsilon = values > ILLEGAL, self.config.eval_epsilon
        greedy = torch.zeros_like(values).scatter(-1, values.argmax(-1, keepdim=True), 1 - epsilon)
        probabilities = model.actions.sum_by_choice(greedy + epsilon * legal / legal.sum(-1, keepdim=True))
        values = torch.where(legal, in_reward_units(model, values, timesteps), -math.inf)
        return {"q_values": values, "value": values.amax(-1), "probabilities": probabilities}, state

    def evaluate_actions(self, model: QNetwork, timesteps: Timesteps, state: Tensor) -> dict[str, Tensor]:
        values, denormalize = self._values(model, timesteps, state, None)[0], model.inputs.rewards.denormalize
        return {
            "q": denormalize(pick(values, model.actions.join(timesteps["action"]))),
            "value": denormalize(values.amax(-1)),
        }

    def log_summary(self) -> None:
        c = self.config
        if not c.use_rnn and (
            c.spec.defining_settings.get("use_rnn") or c.match_rnn_parameters
        ):  # an ablation of the core
            with_core = type(self)(dataclasses.replace(c, use_rnn=True), self.spaces)
            count, recurrent = (sum(p.numel() for p in a.empty_model().parameters()) for a in (self, with_core))
            hint = "" if c.match_rnn_parameters else " --match_rnn_parameters evens that out."
            logger.info(
                f"This feed-forward network has {count:,} parameters, and the recurrent one has {recurrent:,}.{hint}"
            )

    def _values(
        self, model: QNetwork, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        features, state = model(timesteps, state)
        return model.values(model.predict(features, generator), timesteps.get(MASK)), state
