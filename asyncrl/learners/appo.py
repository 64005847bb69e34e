"""APPO's update, in the IMPACT form (Luo et al. 2020) and the clipped form (Petrenko et al. 2020)."""

from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.learners import actor_critic_targets as targets
from asyncrl.learners.actor_critic import ActorCriticAlgorithm, PolicyRecipe
from asyncrl.learners.actor_critic_losses import clipped_surrogate
from asyncrl.learners.actor_critic_targets import PolicyUpdate
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.data.circular_buffer import CircularBuffer
from asyncrl.learners.recipe import Loss
from asyncrl.learners.target_network import REFRESH, TargetNetwork
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.ops import losses

_MAX_RATIO = 20.0


class Appo(ActorCriticAlgorithm):
    def recipe(self, model: ActorCritic, communicator: Communicator) -> PolicyRecipe:
        c, source = self.config, CircularBuffer(self.config, model.device)
        if not c.spec.has_target_network(c):
            returns = targets.returns_of_live_policy if c.with_vtrace else _returns_once_per_batch
            return self.assemble(
                model,
                source=source,
                transforms=[targets.update_input_statistics],
                target_stages=[returns, targets.update_return_statistics],
                policy_loss=_behaviour_ratio_loss,
            )
        target = TargetPolicy(model)
        return self.assemble(
            model,
            source=source,
            transforms=[targets.update_input_statistics],
            target_stages=[target.evaluate, _returns_of_target_policy, targets.update_return_statistics],
            policy_loss=_impact_loss,
            kl=_kl_from_target_policy,
            stateful_parts=[target],
        )


class TargetPolicy(TargetNetwork[ActorCritic]):
    def schedule(self, batch: Batch, updates: int, config: Config) -> list[str]:
        events = super().schedule(batch, updates, config)
        if batch.cached_at != self.refreshes:
            batch.cache, batch.cached_at = {}, self.refreshes
        return events

    def evaluate(self, update: PolicyUpdate) -> None:
        """Refresh if it is due, and fill in the target policy. It runs at most once on a batch for each refresh."""
        batch = update.batch
        self.refresh_if_due(update)
        if REFRESH in update.events:
            batch.cache = {"target": update.outputs.distribution_params.detach()}
        elif not batch.cache:
            batch.cache = {"target": self.network(batch.steps, batch.state)[0]}
        policy = update.model.distribution(batch.cache["target"], batch.steps.get(MASK))
        update.distributions["target"] = policy
        update.targets["target_log_prob"] = policy.log_prob(batch.steps["action"])


def _returns_of_target_policy(update: PolicyUpdate) -> None:
    update.targets |= targets.compute_returns(update, update.outputs.values, update.targets["target_log_prob"])


def _impact_loss(update: PolicyUpdate) -> Loss:
    behaviour_log_prob, clip = update.batch.steps["log_prob"], update.config.ppo_clip_ratio
    ratio = losses.impact_ratio(update.outputs.log_prob, update.targets["target_log_prob"], behaviour_log_prob)
    return clipped_surrogate(update, ratio, 1 - clip, 1 + clip)


def _kl_from_target_policy(update: PolicyUpdate) -> Tensor:
    return update.distributions["target"].kl(update.outputs.policy)


def _returns_once_per_batch(update: PolicyUpdate) -> None:
    batch = update.batch
    batch.cache = batch.cache or targets.returns_of_behaviour_policy(update, update.outputs.values[-1:])
    update.targets |= batch.cache


def _behaviour_ratio_loss(update: PolicyUpdate) -> Loss:
    ratio = losses.probability_ratio(update.outputs.log_prob, update.batch.steps["log_prob"])
    high = 1 + update.config.ppo_clip_ratio
    return clipped_surrogate(update, ratio.clamp(1 / _MAX_RATIO, _MAX_RATIO), 1 / high, high)
