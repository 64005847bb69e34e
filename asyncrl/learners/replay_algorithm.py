"""What the algorithms with a replay share: what they store, and how they keep their input statistics."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncrl.core.trajectory import ENV, input_fields, step_fields
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.replay import ReplaySource
from asyncrl.learners.recipe import M, Stateful, Trajectories
from asyncrl.models.model import Model
from asyncrl.replay.archive import check_version
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import PriorityFunction
from asyncrl.replay.resource_checks import check_capacity, check_disk
from asyncrl.system.transfers import upload


class InputStatistics(Stateful):
    """Updates the normalisers with each new step, so that a step counts once however often it is replayed.

    Ranks receive trajectories at different times, so they collect the steps and all-reduce before each update.
    """

    def __init__(self, model: Model, communicator: Communicator, needs_host_scale: bool = False) -> None:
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


class ReplayAlgorithm(AlgorithmImplementation[M]):
    def replay_source(self, model: M, initial_priorities: PriorityFunction | None = None) -> ReplaySource:
        return ReplaySource(
            self.config, self.layout(model), model.state_size, model.device, self.spaces.has_images, initial_priorities
        )

    def layout(self, model: M) -> Layout:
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

    def data_bytes(self, model: M) -> int:
        return self.layout(model).nbytes

    def check_resources(self, model: M, free_memory: int, folder: Path, resume: bool) -> None:
        layout = self.layout(model)
        check_capacity(layout, free_memory)
        if resume:
            check_version(folder)
        if (c := self.config).save_replay_every_sec:
            check_disk(layout, folder, c.train_for_steps, atari=bool(c.atari_frame_stack))
