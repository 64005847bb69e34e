"""PPO (Schulman et al. 2017): one rollout from every env, then epochs of shuffled minibatches."""

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.learners.actor_critic import ActorCriticAlgorithm, ActorCriticLearner
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import Batch, Epochs, last_rows
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.ops import losses


class PpoLearner(ActorCriticLearner):
    def __init__(self, model: ActorCritic, communicator: Communicator, config: Config) -> None:
        super().__init__(model, communicator, config)
        self._epochs = Epochs(config)

    def ready(self) -> bool:
        return bool(self._epochs.left or self._batcher.full)

    def _batch_width(self) -> int:
        return self.config.num_envs

    def _next_batch(self) -> Batch:
        if not self._epochs.left:
            self._begin_epochs(self._batcher.full.popleft())
        return self._epochs.next()

    @torch.no_grad()
    def _begin_epochs(self, batch: Batch) -> None:
        c, model, total, steps = self.config, self._model, self._communicator.total, batch.steps
        rows = last_rows(batch, c.use_rnn)
        self._start_values(steps)
        values = torch.cat((self._acting_values(steps), model.to_rewards(model(rows, batch.state)[1][-1:])))
        returns, advantages = super()._returns(batch, values, steps["valid"], steps["log_prob"])
        model.inputs.update_statistics(steps, steps["valid"], total)
        self._update_returns(returns, steps["valid"])
        self._epochs.begin(steps | {"returns": returns, "advantages": advantages}, batch.state, self.updates)

    def _returns(self, batch: Batch, values: Tensor, valid: Tensor, valued_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        return batch.rows["returns"], batch.rows["advantages"]

    def _policy_terms(self, log_prob: Tensor, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        e = self.config.ppo_clip_ratio
        return losses.clipped_terms(ratio, advantages, 1 - e, 1 + e)


class Ppo(ActorCriticAlgorithm):
    learner = PpoLearner

    def steps_before_training(self) -> int:
        return self.config.num_envs * self.config.rollout

    def max_timesteps(self) -> int:
        return 2 * self.config.num_envs * self.config.rollout
