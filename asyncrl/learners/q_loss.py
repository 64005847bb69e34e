"""The loss of a batch from the replay, for every variant and kind of head. docs/q-learning.md has the formulas."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV, STATE
from asyncrl.learners.q import epsilon_of
from asyncrl.learners.q_targets import VARIANTS, Step, Variant
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import Prediction, QNetwork
from asyncrl.ops import q_learning as ops
from asyncrl.ops.statistics import AllReduce


class QLoss:
    def __init__(self, model: QNetwork, config: Config, generator: torch.Generator | None, total: AllReduce) -> None:
        self._model, self._config, self._generator, self._total = model, config, generator, total
        self._variant = VARIANTS.get(config.algo, Variant())
        self.target = copy.deepcopy(model).requires_grad_(False) if self._variant.has_target_network else None

    def __call__(self, rows: Timesteps, steps: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The loss, each item's new priority, and metrics. The arguments are those of a `Sample`."""
        c, model, valid = self._config, self._model, steps["valid"]
        start = steps[STATE] if STATE in steps else steps["weight"].new_zeros(valid.shape[1], model.state_size)
        trained = slice(c.burn_in, c.burn_in + len(valid))
        state = start
        if c.burn_in:
            with torch.no_grad():
                _, state = model(_part(rows, slice(c.burn_in)), start)
        features, state = model(_part(rows, trained), state)
        action, prediction = model.actions.join(steps["action"]), model.predict(features, self._generator)

        with torch.set_grad_enabled(self.target is None):
            online = None
            if c.double_q or self.target is None:
                online = torch.cat((features, model(_part(rows, slice(trained.stop, None)), state)[0]))
            targets = self._targets(rows, steps, start, action, online)
        losses, errors, values = self._compare(prediction, action, targets)

        count = self._total(valid.sum())
        shares = valid / count.clamp(min=1)
        metrics = {"value_mean": (model.inputs.rewards.denormalize(values) * shares).sum(), "trained_steps": count}
        if not c.distributional:
            metrics["td_error"] = (errors.abs() * shares).sum()
        priorities = ops.sequence_priority(errors, valid, c.priority_max_share) if c.prioritized else count
        return (losses * shares * steps["weight"]).sum(), priorities, metrics

    def _targets(
        self, rows: Timesteps, steps: Mapping[str, Tensor], start: Tensor, action: Tensor, online: Tensor | None
    ) -> Tensor:
        """[T, B, N]: what the prediction for the action taken should be. `online` has features from row `burn_in`."""
        c, model, variant, after = self._config, self._model, self._variant, steps["next"]
        masks = rows[MASK][c.burn_in :] if MASK in rows else None
        next_mask = None if masks is None else _at(masks, after)

        def values_of(network: QNetwork, features: Tensor, mask: Tensor | None) -> Tensor:
            return network.values(network.predict(features, self._generator), mask)

        skipped = int(self.target is not None and not (c.use_rnn or variant.reads_now))  # nothing reads row 0
        if self.target is None:
            assert online is not None
            judge, features = model, online
        else:
            judge = self.target
            judge.draw_noise(self._generator)
            features = judge(_part(rows, slice(skipped, None)), start)[0][c.burn_in :]
        next_features = _at(features, (after - skipped).clamp(min=0))
        prediction = judge.predict(next_features, self._generator)
        next_values = choosing = judge.values(prediction, next_mask)
        if c.double_q:
            assert online is not None
            choosing = values_of(model, _at(online, after), next_mask)
        elif c.distributional == "iqn":  # a draw of its own, or luck in the draw would raise the target
            choosing = values_of(judge, next_features, next_mask)
        if variant.explores:
            next_action = ops.epsilon_greedy(choosing, epsilon_of(c, model, steps[ENV]), self._generator)
        else:
            next_action = choosing.argmax(-1)

        reward, discount = model.inputs.rewards(steps["reward"], steps["discount"]), steps["discount"].float()
        if c.distributional == "c51":
            moved = torch.addcmul(reward[..., None], discount[..., None], model.atoms)
            return ops.project(moved, prediction.of(next_action).softmax(-1), model.atoms)
        if c.distributional == "iqn":
            quantiles = model.to_rewards(prediction.of(next_action))
            return model.to_own_units(torch.addcmul(reward[..., None], discount[..., None], quantiles))
        now = next_values
        if variant.reads_now:
            now = values_of(judge, features[: len(after)], None if masks is None else masks[: len(after)])
        targets = variant.target(Step(action, reward, discount, now, next_values, next_action), c)
        return model.to_own_units(torch.where(steps["valid"], targets, 0)).unsqueeze(-1)  # padding has no legal action

    def _compare(self, prediction: Prediction, action: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each step: its loss, the error that sets its priority, and its value in `RewardScaler`."""
        c, model, own = self._config, self._model, prediction.of(action)
        if c.distributional == "c51":
            log_p = own.log_softmax(-1)
            losses = -(targets * log_p).sum(-1)
            return losses, losses.detach(), log_p.detach().exp() @ model.atoms
        values = model.to_rewards(own.detach()).mean(-1)
        if prediction.levels is not None:
            losses = ops.quantile_loss(own, prediction.levels, targets, c.huber_delta)
            return losses, losses.detach(), values
        own, targets = own.squeeze(-1), targets.squeeze(-1)
        return ops.td_loss(own, targets, c.huber_delta), (targets - own).detach(), values


def _part(rows: Timesteps, span: slice) -> Timesteps:
    return {name: x[span] for name, x in rows.items()}


def _at(x: Tensor, rows: Tensor) -> Tensor:
    """x [T, B, N] at one row for each of [T', B] steps."""
    return x.gather(0, rows.unsqueeze(-1).expand(-1, -1, x.shape[-1]))
