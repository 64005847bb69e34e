"""PPO (Schulman et al. 2017): one rollout from every env, then epochs of shuffled minibatches."""

from collections import deque

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.learners.actor_critic import ActorCriticAlgorithm, ActorCriticLearner
from asyncrl.learners.batches import Batch
from asyncrl.learners.team import Team
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.ops import losses
from asyncrl.seeds import derive_seed


class PpoLearner(ActorCriticLearner):
    """A feed-forward network's minibatches are shuffled steps. A recurrent one's are whole trajectories."""

    def __init__(self, model: ActorCritic, team: Team, config: Config) -> None:
        super().__init__(model, team, config)
        self._minibatches: deque[Tensor] = deque()

    def ready(self) -> bool:
        return bool(self._minibatches or self._batcher.full)

    def _batch_width(self) -> int:
        return self.config.num_envs

    def _next_batch(self) -> Batch:
        if not self._minibatches:
            self._begin_epochs(self._batcher.full.popleft())
        chosen = self._minibatches.popleft()
        rows = {name: x.index_select(1, chosen) for name, x in self._rows.items()}
        minibatch = Batch(rows, self._state.index_select(0, chosen), bootstraps=False)
        if not self._minibatches:
            del self._rows
        return minibatch

    @torch.no_grad()
    def _begin_epochs(self, batch: Batch) -> None:
        c, model, total, steps = self.config, self._model, self._team.total, batch.steps
        # Row T was not acted on, so it has no value yet. Only a core needs the rows before it.
        rows = batch.rows if c.use_rnn else {name: x[-1:] for name, x in batch.rows.items()}
        values = torch.cat((steps["value"], model.returns.undo(model(rows, batch.state)[1][-1:])))
        returns, advantages = super()._returns(batch, values, steps["valid"], steps["log_prob"])
        model.inputs.update_statistics(steps, steps["valid"], total)
        model.returns.update(returns, steps["valid"], total)

        self._rows, self._state = steps | {"returns": returns, "advantages": advantages}, batch.state
        if not c.use_rnn:
            self._rows = {name: x.flatten(0, 1)[None] for name, x in self._rows.items()}
            self._state = batch.state.repeat(c.rollout, 1)
        parts = min(-(-c.num_envs * c.rollout // c.batch_size), len(self._state))
        generator = torch.Generator().manual_seed(derive_seed(c.seed, "minibatches", self.updates))
        for _ in range(c.num_epochs):
            order = torch.randperm(len(self._state), generator=generator)
            self._minibatches += order.to(batch.state.device).tensor_split(parts)

    def _returns(self, batch: Batch, values: Tensor, valid: Tensor, valued_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        return batch.rows["returns"], batch.rows["advantages"]

    def _policy_terms(self, log_prob: Tensor, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        e = self.config.ppo_clip_ratio
        return losses.clipped_terms(ratio, advantages, 1 - e, 1 + e)


class Ppo(ActorCriticAlgorithm):
    learner = PpoLearner

    def held_rows(self) -> int:
        return 2 * self.config.num_envs * self.config.rollout
