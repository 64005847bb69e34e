"""The update of every Q learner with a replay, from DQN to R2D2. Their specs and settings say how they differ."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV, FieldSpec
from asyncrl.learners import q_loss
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.noise import Noise
from asyncrl.learners.policy_lag import PolicyLag
from asyncrl.learners.q_learning import Exploration, QAlgorithm, epsilon_of
from asyncrl.learners.q_loss import QOutputs
from asyncrl.learners.recipe import Recipe
from asyncrl.learners.replay_algorithm import InputStatistics, ReplayAlgorithm
from asyncrl.learners.target_network import TargetNetwork
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import QNetwork
from asyncrl.models.reward_scaler import RewardScaler
from asyncrl.ops.q_learning import epsilon_greedy, sequence_priority
from asyncrl.replay.replay import Arrays


class Dqn(QAlgorithm, ReplayAlgorithm[QNetwork]):
    def recipe(self, model: QNetwork, communicator: Communicator) -> Recipe[QNetwork, QOutputs]:
        c = self.config
        from_actors = c.prioritized and c.actor_priorities
        exploration = Exploration(model, c, communicator.size)
        statistics = InputStatistics(model, communicator, needs_host_scale=from_actors)
        target = TargetNetwork(model) if c.spec.has_target_network(c) else None
        priorities = partial(self._actor_priorities, model, statistics.host_rewards) if from_actors else None
        source = self.replay_source(model, priorities)
        noise = Noise(c, model.device)
        generator = noise.generator
        return Recipe(
            before_update=[partial(model.draw_noise, generator), statistics.sync_ranks],
            source=source,
            transforms=[target.refresh_if_due] if target else [],
            forward=partial(q_loss.forward, generator=generator),
            targets=[
                partial(q_loss.fill_td_target, target_network=target.network if target else None, generator=generator)
            ],
            losses=[q_loss.td_loss],
            after_update=[source.update_priorities],
            stateful_parts=[exploration, noise, PolicyLag(), statistics, *filter(None, [target])],
        )

    def _actor_priorities(self, model: QNetwork, scale: RewardScaler, steps: Arrays) -> np.ndarray:
        """The priorities of new sequences, from the TD errors of the values that the actor recorded."""
        x = {name: torch.from_numpy(array) for name, array in steps.items()}
        reward = scale(x["reward"], x["discount"])
        errors = model.rescale(torch.addcmul(reward, x["discount"].float(), x["next_value"])) - model.rescale(x["q"])
        return sequence_priority(errors, x["valid"], self.config.priority_max_share).numpy()

    def fields(self, model: QNetwork) -> dict[str, FieldSpec]:
        return super().fields(model) if self.config.actor_priorities else {}

    def act(
        self, model: QNetwork, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        c, recorded = self.config, self.fields(model)
        if generator is None or self.acts_statically(model):
            outputs, state = super().act(model, timesteps, state, generator)
            return {name: outputs[name] for name in ("action", *recorded)}, state
        # Nothing needs the values of an env that acts at random, and early in a run most do.
        equal_values = model.actions.mask_illegal(torch.zeros(1, len(state), model.actions.count), timesteps.get(MASK))
        action = model.actions.split(epsilon_greedy(equal_values, 1.0, generator))
        greedy = torch.rand(len(state), generator=generator) >= epsilon_of(c, model, timesteps[ENV][0])
        if greedy.any():
            seen = timesteps if greedy.all() else {name: x[:, greedy] for name, x in timesteps.items()}
            model.draw_noise(generator)
            action[:, greedy] = model.actions.split(self._values(model, seen, state[greedy], generator)[0].argmax(-1))
        return {"action": action}, state

    def acts_statically(self, model: QNetwork) -> bool:
        return (
            bool(self.fields(model)) or self.config.use_rnn or model.device.type != "cpu" or not self.spaces.has_images
        )
