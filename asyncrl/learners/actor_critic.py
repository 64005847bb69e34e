"""The actor-critic algorithms. With V-trace the base class is IMPALA, and without it A2C.

docs/algorithms.md has the formulas.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from asyncrl.config.settings import KL_ADAPTIVE
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners import actor_critic_losses as losses
from asyncrl.learners import actor_critic_targets as targets
from asyncrl.learners.actor_critic_targets import PolicyOutputs, PolicyUpdate
from asyncrl.learners.adaptive_rate import KlAdaptiveRate
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.circular_buffer import CircularBuffer
from asyncrl.learners.recipe import DataSource, Loss, Recipe, Stateful
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.encoders import Timesteps

PolicyRecipe = Recipe[ActorCritic, PolicyOutputs]
Transforms = Sequence[Callable[[PolicyUpdate], None]]


class ActorCriticAlgorithm(AlgorithmImplementation[ActorCritic]):
    def build_model(self) -> ActorCritic:
        return ActorCritic(self.spaces, self.config)

    def recipe(self, model: ActorCritic, communicator: Communicator) -> PolicyRecipe:
        return self.assemble(
            model,
            source=CircularBuffer(self.config, model.device),
            transforms=[targets.update_input_statistics],
            target_stages=[targets.returns_of_live_policy, targets.update_return_statistics],
            policy_loss=losses.policy_gradient,
        )

    def assemble(
        self,
        model: ActorCritic,
        *,
        source: DataSource,
        transforms: Transforms = (),
        target_stages: Transforms,
        policy_loss: Callable[[PolicyUpdate], Loss],
        kl: Callable[[PolicyUpdate], Tensor] = losses.kl_to_behaviour_policy,
        stateful_parts: Sequence[Stateful] = (),
    ) -> PolicyRecipe:
        """The recipe around the parts that differ between actor-critics.

        `target_stages` fill in the targets `returns` and `advantages`, in the units of the reward.
        """
        targets.clear_initial_variance(model)
        kl_penalty = losses.KlPenalty(self.config, model.device, kl)
        recipe = Recipe(
            source=source,
            transforms=[targets.mask_stale_steps, *transforms],
            forward=targets.forward,
            targets=[*target_stages, targets.normalize_advantages],
            losses=[policy_loss, losses.value_loss, kl_penalty.loss, losses.exploration_loss],
            diagnostics=[kl_penalty.diagnostics, losses.diagnostics],
            after_update=[kl_penalty.adapt],
            stateful_parts=[kl_penalty, *stateful_parts],
        )
        if self.config.lr_schedule not in KL_ADAPTIVE:
            return recipe
        adaptive = KlAdaptiveRate(self.config, model.device, source)
        return dataclasses.replace(
            recipe,
            losses=[*recipe.losses, adaptive.measure],
            learning_rate=adaptive.rate,
            after_update=[*recipe.after_update, adaptive.adapt],
            stateful_parts=[*recipe.stateful_parts, adaptive],
        )

    def fields(self, model: ActorCritic) -> dict[str, FieldSpec]:
        value = FieldSpec((), self.spaces.reward_dtype)
        return {"log_prob": FieldSpec(), "value": value, "distribution": FieldSpec((model.distribution.size,))}

    def act(
        self, model: ActorCritic, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        parameters, values, state = model.available_outputs(timesteps, state)
        policy = model.distribution(parameters, timesteps.get(MASK))
        action = policy.mode() if generator is None else policy.sample(generator)
        if values is None:
            return {"action": action}, state
        recorded = {
            "log_prob": policy.log_prob(action),
            "value": model.denormalize(values),
            "distribution": parameters,
        }
        return {"action": action, **recorded}, state

    def value(self, model: ActorCritic, timesteps: Timesteps, state: Tensor) -> Tensor:
        return model.denormalize(model(timesteps, state)[1])

    def outputs(self, model: ActorCritic, timesteps: Timesteps, state: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        parameters, values, state = model.available_outputs(timesteps, state)
        outputs = model.distribution.describe(parameters, timesteps.get(MASK))
        return outputs | ({} if values is None else {"value": model.denormalize(values)}), state

    def evaluate_actions(self, model: ActorCritic, timesteps: Timesteps, state: Tensor) -> dict[str, Tensor]:
        parameters, values, _ = model(timesteps, state)
        policy = model.distribution(parameters, timesteps.get(MASK))
        return {
            "log_prob": policy.log_prob(timesteps["action"]),
            "entropy": policy.entropy(),
            "value": model.returns.denormalize(values),
        }


class A3c(ActorCriticAlgorithm):
    """A2C's loss, summed over time and averaged over the envs (Mnih et al. 2016)."""

    def recipe(self, model: ActorCritic, communicator: Communicator) -> PolicyRecipe:
        return dataclasses.replace(
            super().recipe(model, communicator),
            scale_loss=lambda update, mean: mean * update.valid_count / len(update.batch.state),
        )
