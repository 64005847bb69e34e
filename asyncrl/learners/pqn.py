"""PQN (Gallici et al. 2024): one rollout from every env, then epochs of regression on its Q(lambda) returns."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import Batch, Batcher, Epochs, last_rows
from asyncrl.learners.q import QAlgorithm, QLearner
from asyncrl.models.q_network import QNetwork
from asyncrl.ops.q_learning import td_loss
from asyncrl.ops.returns import gae


class PqnLearner(QLearner):
    def __init__(self, model: QNetwork, communicator: Communicator, config: Config) -> None:
        super().__init__(model, communicator, config)
        self._batcher, self._epochs = Batcher(config.num_envs, self._device), Epochs(config)

    def ready(self) -> bool:
        return bool(self._epochs.left or self._batcher.full)

    def room(self) -> int:
        return self._batcher.room

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        super().add(trajectory)
        self._batcher.add(trajectory)

    def _next_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        if not self._epochs.left:
            self._begin_epochs(self._batcher.full.popleft())
        model, batch = self._model, self._epochs.next()
        prediction = model.predict(model(batch.rows, batch.state)[0], self._generator)
        values = prediction.of(model.actions.join(batch.rows["action"])).squeeze(-1)
        valid, targets = batch.rows["valid"], batch.rows["returns"]
        count = self._communicator.total(valid.sum())
        shares = valid / count.clamp(min=1)
        metrics = {"value_mean": model.inputs.rewards.denormalize(model.to_rewards(values))}
        metrics["td_error"] = (targets - values).abs()
        metrics = {name: (x.detach() * shares).sum() for name, x in metrics.items()} | {"trained_steps": count}
        return (td_loss(values, targets, self.config.huber_delta) * shares).sum(), metrics

    @torch.no_grad()
    def _begin_epochs(self, batch: Batch) -> None:
        c, model, steps = self.config, self._model, batch.steps
        rows = last_rows(batch, c.use_rnn)
        last = model.predict(model(rows, batch.state)[0][-1:], self._generator)
        best = torch.cat((steps["value"], model.values(last, rows[MASK][-1:] if MASK in rows else None).amax(-1)))
        model.inputs.update_statistics(steps, steps["valid"], self._communicator.total)
        discounts = c.gamma * (~steps["terminated"]).to(steps["reward"].dtype)
        rewards = model.inputs.rewards(steps["reward"], discounts)
        # With the best action's value in place of V, GAE's value target is the Q(lambda) return.
        returns, _ = gae(best, rewards, discounts.float(), steps["valid"], c.gae_lambda)
        self._epochs.begin(steps | {"returns": model.to_own_units(returns)}, batch.state, self.updates)


class Pqn(QAlgorithm):
    def build_learner(self, model: QNetwork, communicator: Communicator) -> PqnLearner:
        return PqnLearner(model, communicator, self.config)

    def max_timesteps(self) -> int:
        return 2 * self.config.num_envs * self.config.rollout
