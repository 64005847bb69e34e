"""PPO's update (Schulman et al. 2017). The returns and advantages are fixed before a rollout's first epoch."""

from torch import Tensor

from asyncrl.learners import actor_critic_targets as targets
from asyncrl.learners.actor_critic import ActorCriticAlgorithm, PolicyRecipe
from asyncrl.learners.actor_critic_losses import clipped_surrogate
from asyncrl.learners.actor_critic_targets import PolicyUpdate
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.epochs import Epochs
from asyncrl.learners.recipe import Loss
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.ops.losses import probability_ratio


class Ppo(ActorCriticAlgorithm):
    def recipe(self, model: ActorCritic, communicator: Communicator) -> PolicyRecipe:
        source = Epochs(self.config, model.device, _prepare_rollout)
        return self.assemble(model, source=source, target_stages=[_stored_returns], policy_loss=_ppo_loss)


def _prepare_rollout(rollout: PolicyUpdate) -> dict[str, Tensor]:
    model, batch = rollout.model, rollout.batch
    targets.initialize_values(rollout)
    last_values = model(batch.bootstrap_inputs(rollout.config.use_rnn), batch.state)[1][-1:]
    fields = targets.returns_of_behaviour_policy(rollout, model.denormalize(last_values))
    model.inputs.update_statistics(batch.steps, rollout.valid, rollout.communicator.all_reduce)
    if model.returns.enabled:
        targets.pop_art(rollout, fields["returns"])
    return fields


def _stored_returns(update: PolicyUpdate) -> None:
    update.targets |= {name: update.batch.steps[name] for name in ("returns", "advantages")}


def _ppo_loss(update: PolicyUpdate) -> Loss:
    ratio, clip = (
        probability_ratio(update.outputs.log_prob, update.batch.steps["log_prob"]),
        update.config.ppo_clip_ratio,
    )
    return clipped_surrogate(update, ratio, 1 - clip, 1 + clip)
