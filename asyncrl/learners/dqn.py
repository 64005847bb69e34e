"""The update of every replay algorithm, from DQN to R2D2. Their specs and settings say how they differ."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV, FieldSpec, input_fields, step_fields
from asyncrl.learners import q_loss
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.replay import ReplaySource
from asyncrl.learners.q_learning import Exploration, QAlgorithm, epsilon_of
from asyncrl.learners.q_loss import QOutputs
from asyncrl.learners.recipe import Recipe, Stateful, Trajectories
from asyncrl.learners.target_network import TargetNetwork
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import QNetwork
from asyncrl.models.reward_scaler import RewardScaler
from asyncrl.ops.q_learning import epsilon_greedy, sequence_priority
from asyncrl.replay.archive import check_version
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import Arrays
from asyncrl.replay.resource_checks import check_capacity, check_disk
from asyncrl.system.transfers import upload


class InputStatistics(Stateful):
    """Updates the normalisers with each new step, so that a step counts once however often it is replayed.

    Ranks receive trajectories at different times, so they collect the steps and all-reduce before each update.
    """

    def __init__(self, model: QNetwork, communicator: Communicator, needs_host_scale: bool) -> None:
        self._model, self._communicator = model, communicator
        self._pending: list[dict[str, Tensor]] = []
        self.host_rewards = model.inputs.rewards
        """The reward scale on the host. With a GPU it is a twin, so that reading it does not wait for the device."""
        if needs_host_scale and model.device.type == "cuda":
            self.host_rewards = copy.deepcopy(model.inputs.rewards).cpu()

    def observe(self, trajectory: Trajectories, updates: int) -> None:
        if names := self._model.inputs.measured_fields():
            self._pending.append({name: torch.as_tensor(trajectory[name][:-1]).clone() for name in ("valid", *names)})
            if self._communicator.size == 1:
                self._update()

    def sync_ranks(self) -> None:
        if self._communicator.size > 1 and self._pending:
            self._update()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.host_rewards.load_state_dict(self._model.inputs.rewards.state_dict())

    def _update(self) -> None:
        first, inputs, all_reduce = self._pending[0], self._model.inputs, self._communicator.all_reduce
        steps = {name: torch.cat([x[name] for x in self._pending], 1) for name in first}
        if self.host_rewards is not inputs.rewards and inputs.rewards.enabled:
            self.host_rewards.update(steps["reward"].cpu(), steps["terminated"].cpu(), steps["valid"], all_reduce)
        steps = {name: upload(x, self._model.device) for name, x in steps.items()}
        inputs.update_statistics(steps, steps["valid"], all_reduce)
        self._pending = [{name: x[:, :0] for name, x in first.items()}]  # a rank with no new steps still takes part


class Dqn(QAlgorithm):
    def recipe(self, model: QNetwork, communicator: Communicator) -> Recipe[QNetwork, QOutputs]:
        c = self.config
        from_actors = c.prioritized and c.actor_priorities
        exploration = Exploration(model, c, communicator.size)
        statistics = InputStatistics(model, communicator, needs_host_scale=from_actors)
        target = TargetNetwork(model) if c.spec.has_target_network(c) else None
        priorities = partial(self._actor_priorities, model, statistics.host_rewards) if from_actors else None
        source = ReplaySource(c, self.layout(model), model.state_size, model.device, self.spaces.has_images, priorities)
        generator = exploration.generator
        return Recipe(
            before_update=[exploration.draw_noise, statistics.sync_ranks],
            source=source,
            transforms=[target.refresh_if_due] if target else [],
            forward=partial(q_loss.forward, generator=generator),
            targets=[
                partial(q_loss.fill_td_target, target_network=target.network if target else None, generator=generator)
            ],
            losses=[q_loss.td_loss],
            after_update=[source.update_priorities],
            stateful_parts=[exploration, statistics, target] if target else [exploration, statistics],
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

    def layout(self, model: QNetwork) -> Layout:
        c, fields = self.config, step_fields(self.spaces) | self.fields(model)
        unread = {ENV} if c.use_prev_action_reward else {ENV, "prev_action", "prev_reward"}
        inputs = tuple(name for name in input_fields(self.spaces) if name not in unread)
        kept = (*inputs, "action", "reward", "valid", "terminated", *self.fields(model))
        leaf = self.spaces.obs_leaves[0]
        return Layout(
            fields={name: fields[name] for name in kept},
            inputs=inputs,
            stacked=leaf.name if self.spaces.stacked and leaf.shape[0] > 1 else None,
            state_size=model.state_size if c.stored_state else 0,
            capacity=c.replay_capacity,
            envs=c.num_envs,
            rollout=c.rollout,
            burn_in=c.burn_in,
            length=c.sequence_length,
            stride=c.sequence_length - c.sequence_overlap,
            n_step=c.n_step,
            recurrent=c.use_rnn,
            padding={leaf.name: leaf.start for leaf in self.spaces.obs_leaves if leaf.choices},
        )

    def data_bytes(self, model: QNetwork) -> int:
        return self.layout(model).nbytes

    def check_resources(self, model: QNetwork, free_memory: int, folder: Path, resume: bool) -> None:
        layout = self.layout(model)
        check_capacity(layout, free_memory)
        if resume:
            check_version(folder)
        if (c := self.config).save_replay_every_sec:
            check_disk(layout, folder, c.train_for_steps, atari=bool(c.atari_frame_stack))
