"""PQN's update (Gallici et al. 2024): regression on Q(lambda) returns that are fixed before a rollout's first epoch."""

import torch
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.epochs import Epochs
from asyncrl.learners.noise import Noise
from asyncrl.learners.policy_lag import PolicyLag
from asyncrl.learners.q_learning import Exploration, QAlgorithm
from asyncrl.learners.recipe import Loss, Recipe, Update
from asyncrl.models.q_network import QNetwork
from asyncrl.ops.q_learning import td_loss
from asyncrl.ops.returns import discounts, gae

PqnUpdate = Update[QNetwork, Tensor]
"""The outputs are the values [T, B] of the actions taken, as the network predicts them."""


class Pqn(QAlgorithm):
    def recipe(self, model: QNetwork, communicator: Communicator) -> Recipe[QNetwork, Tensor]:
        exploration = Exploration(model, self.config, communicator.size)
        noise = Noise(self.config, model.device)
        generator = noise.generator
        return Recipe(
            before_update=[lambda: model.draw_noise(generator)],
            source=Epochs(self.config, model.device, lambda rollout: _prepare_rollout(rollout, generator)),
            forward=lambda update: _forward(update, generator),
            losses=[_loss],
            stateful_parts=[exploration, noise, PolicyLag()],
        )


def _prepare_rollout(rollout: PqnUpdate, generator: torch.Generator | None) -> dict[str, Tensor]:
    c, model, batch, steps = rollout.config, rollout.model, rollout.batch, rollout.batch.steps
    timesteps = batch.bootstrap_inputs(c.use_rnn)
    last = model.predict(model(timesteps, batch.state)[0][-1:], generator)
    last_mask = timesteps[MASK][-1:] if MASK in timesteps else None
    best_values = torch.cat((steps["value"], model.values(last, last_mask).amax(-1)))
    model.inputs.update_statistics(steps, rollout.valid, rollout.communicator.all_reduce)
    discount = discounts(steps, c.gamma)
    rewards = model.inputs.rewards(steps["reward"], discount)
    # With the best action's value in place of V, GAE's value target is the Q(lambda) return.
    returns, _ = gae(best_values, rewards, discount.float(), rollout.valid, c.gae_lambda)
    return {"returns": model.rescale(returns)}


def _forward(update: PqnUpdate, generator: torch.Generator | None) -> Tensor:
    model, batch = update.model, update.batch
    prediction = model.predict(model(batch.timesteps, batch.state)[0], generator)
    return prediction.for_actions(model.actions.join(batch.steps["action"])).squeeze(-1)


def _loss(update: PqnUpdate) -> Loss:
    model, values, returns = update.model, update.outputs, update.batch.steps["returns"]
    weights = update.valid / update.valid_count.clamp(min=1)
    metrics = {
        "value_mean": (model.inputs.rewards.denormalize(model.unscale(values.detach())) * weights).sum(),
        "td_error": ((returns - values.detach()).abs() * weights).sum(),
    }
    return Loss((td_loss(values, returns, update.config.huber_delta) * weights).sum(), metrics)
