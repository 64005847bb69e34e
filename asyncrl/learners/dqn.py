"""The learner of every replay algorithm, from DQN to R2D2."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.seeds import derive_seed
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV, FieldSpec, input_fields, step_fields
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.prefetcher import Prefetcher
from asyncrl.learners.q import QAlgorithm, QLearner, epsilon_of
from asyncrl.learners.q_loss import QLoss
from asyncrl.models.encoders import Timesteps
from asyncrl.models.q_network import QNetwork
from asyncrl.ops.q_learning import epsilon_greedy, sequence_priority
from asyncrl.replay.archive import Archive, Unusable, check_version
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import Arrays, Replay
from asyncrl.replay.resource_checks import check_capacity, check_disk

_ROWS_AT_A_TIME = 400  # how far collection runs ahead of the ratio, or one env's rollout if that is more
_MEANING = ("env", "env_kwargs", "reward_scale")


class ReplayLearner(QLearner):
    """It holds the replay ratio by being `ready`, and so taking no trajectory, for as long as it owes updates."""

    publishes_each_update = False

    def __init__(
        self, model: QNetwork, communicator: Communicator, config: Config, layout: Layout, images: bool
    ) -> None:
        super().__init__(model, communicator, config)
        self._layout = layout
        # A small batch is mostly Python, which a thread would only take turns at.
        self._threaded = not config.serial_mode and (images or self._device.type != "cpu")
        self.loss = QLoss(model, config, self._generator, communicator.total)
        self._prefetcher = self._new_feeder()
        self._owed, self._target_updates = 0.0, 0
        self._archive: Archive | None = None
        self._saver, self._saving = ThreadPoolExecutor(1, "asyncrl replay saver"), Future[None]()
        self._saving.set_result(None)
        self._notices: list[str] = []
        self._unmeasured: list[dict[str, Tensor]] = []

    @property
    def replay(self) -> Replay:
        return self._prefetcher.replay

    def ready(self) -> bool:
        return self._owed >= self.config.batch_size / 2

    def room(self) -> int:
        return max(_ROWS_AT_A_TIME // self.config.rollout, 1)

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        super().add(trajectory)
        if names := self._model.inputs.measured_fields():
            self._unmeasured.append({name: torch.tensor(trajectory[name][:-1]) for name in ("valid", *names)})
            if self._communicator.size == 1:
                self._measure()
        c, replay = self.config, self.replay
        counted = max(replay.steps, c.replay_start)
        replay.add(trajectory)
        self._owed = self._owed + c.replay_ratio * max(replay.steps - counted, 0) if replay.tree.total else 0.0

    def _measure(self) -> None:
        """Update the normalisers. Ranks add trajectories at different times, so they do this at every update."""
        parts = self._unmeasured
        steps = {name: torch.cat([part[name] for part in parts], 1).to(self._device) for name in parts[0]}
        self._model.inputs.update_statistics(steps, steps["valid"], self._communicator.total)
        self._unmeasured = [{name: x[:, :0] for name, x in parts[0].items()}]

    def _next_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        c, target = self.config, self.loss.target
        if self._communicator.size > 1 and self._unmeasured:
            self._measure()
        if target is not None and self.updates % c.target_update_every == 0:
            target.load_state_dict(self._model.state_dict())
            self._target_updates += 1
        rise = 0 if c.priority_beta_final is None else c.priority_beta_final - c.priority_beta
        fed = self._prefetcher.next(c.priority_beta + rise * self.fraction_done)
        loss, priorities, metrics = self.loss(fed.rows, fed.steps)
        if c.prioritized:
            self._prefetcher.give_back(fed.items, priorities)
        self._owed -= max(fed.valid_steps, 1)
        return loss, metrics

    def counters(self) -> dict[str, Any]:
        targets = {} if self.loss.target is None else {"target_updates": self._target_updates}
        return super().counters() | targets | self.replay.metrics()

    def state_dict(self) -> dict[str, Any]:
        target = None if self.loss.target is None else self.loss.target.state_dict()
        return super().state_dict() | {"target": target, "target_updates": self._target_updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.loss.target is not None:
            self.loss.target.load_state_dict(state["target"])
            self._target_updates = state["target_updates"]

    def open_data(self, folder: Path, resume: bool) -> float:
        meaning = (name for name in vars(self.config) if name in _MEANING or name.startswith("atari_"))
        self._archive = Archive(folder, {name: getattr(self.config, name) for name in meaning})
        if resume:
            self._renew()  # with a random stream of its own
            try:
                self._archive.restore(self.replay)
                self._notices.append(f"Restored the replay, with {self.replay.metrics()['replay_size']:,} steps.")
            except Unusable as why:
                self._renew()
                start = self.config.replay_start
                self._notices.append(f"The saved replay {why}. Refilling it with {start:,} steps before any update.")
        return self.config.save_replay_every_sec

    def save_data(self, wait: bool) -> None:
        assert self._archive
        if wait or self._saving.done():
            self._saving.result()
            self._saving = self._saver.submit(self._write, self._archive.begin_save(self.replay))
        if wait:
            self._saving.result()

    def take_notices(self) -> list[str]:
        return [self._notices.pop(0) for _ in range(len(self._notices))]

    def close(self) -> None:
        self._prefetcher.close()
        if self._archive:
            self._archive.cancelled = True
        self._saver.shutdown(wait=False)

    def _write(self, save: Callable[[], None]) -> None:
        try:
            save()
        except OSError as error:
            self._notices.append(
                f"Cannot save the replay: {error.strerror}. The last whole save stays, and training goes on. "
                "Free some disk space, or give --save_replay_every_sec=0."
            )

    def _renew(self) -> None:
        self._prefetcher.close()
        del self._prefetcher  # first, so that two replays are never in memory
        self._prefetcher = self._new_feeder()

    def _new_feeder(self) -> Prefetcher:
        c = self.config
        alpha, judge = c.priority_alpha * c.prioritized, self._judge if c.prioritized and c.actor_priorities else None
        replay = Replay(self._layout, c.gamma, alpha, derive_seed(c.seed, "replay", self.updates), judge)
        return Prefetcher(replay, c.batch_size // c.sequence_length, self._device, self._threaded)

    def _judge(self, steps: Arrays) -> np.ndarray:
        """The error of the values that the actor had."""
        x, own = {name: torch.from_numpy(array) for name, array in steps.items()}, self._model.to_own_units
        reward = self._model.inputs.rewards(x["reward"], x["discount"])
        errors = own(torch.addcmul(reward, x["discount"].float(), x["next_value"])) - own(x["q"])
        return sequence_priority(errors, x["valid"], self.config.priority_max_share).numpy()


class Dqn(QAlgorithm):
    def build_learner(self, model: QNetwork, communicator: Communicator) -> ReplayLearner:
        return ReplayLearner(model, communicator, self.config, self.layout(model), self.spaces.has_images)

    def fields(self, model: QNetwork) -> dict[str, FieldSpec]:
        return super().fields(model) if self.config.actor_priorities else {}

    def act(
        self, model: QNetwork, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        c, recorded = self.config, self.fields(model)
        if recorded or c.use_rnn or generator is None or not (state.is_cpu and self.spaces.has_images):
            outputs, state = super().act(model, rows, state, generator)
            return {name: outputs[name] for name in ("action", *recorded)}, state
        # Nothing needs the values of an env that acts at random, and early in a run most do.
        blind = model.actions.only_legal(torch.zeros(1, len(state), model.actions.count), rows.get(MASK))
        action = model.actions.split(epsilon_greedy(blind, 1.0, generator))
        greedy = torch.rand(len(state), generator=generator) >= epsilon_of(c, model, rows[ENV][0])
        if greedy.any():
            seen = rows if greedy.all() else {name: x[:, greedy] for name, x in rows.items()}
            model.draw_noise(generator)
            action[:, greedy] = model.actions.split(self._values(model, seen, state[greedy], generator)[0].argmax(-1))
        return {"action": action}, state

    def steps_before_training(self) -> int:
        return self.config.replay_start + self.config.num_envs * self.config.sequence_length

    def max_timesteps(self) -> int:
        c = self.config
        return 3 * c.batch_size // c.sequence_length * (c.burn_in + c.sequence_length + 1)

    def layout(self, model: QNetwork) -> Layout:
        c, columns = self.config, step_fields(self.spaces) | self.fields(model)
        unread = {ENV} if c.use_prev_action_reward else {ENV, "prev_action", "prev_reward"}
        inputs = tuple(name for name in input_fields(self.spaces) if name not in unread)
        kept = (*inputs, "action", "reward", "valid", "terminated", *self.fields(model))
        leaf = self.spaces.obs_leaves[0]
        return Layout(
            fields={name: columns[name] for name in kept},
            inputs=inputs,
            stacked=leaf.name if self.spaces.stacked and leaf.shape[0] > 1 else None,
            state_size=model.state_size * c.stored_state,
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
