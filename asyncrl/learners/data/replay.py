"""The data source of the replay algorithms. It holds the replay ratio, and saves and restores the replay."""

import contextvars
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asyncrl.config.fields import defaults
from asyncrl.config.settings import Config
from asyncrl.core.seeds import derive_seed
from asyncrl.core.trajectory import STATE
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.data.prefetcher import Prefetcher
from asyncrl.learners.learner import Learner
from asyncrl.learners.recipe import DataSource, FinishedUpdate, Trajectories
from asyncrl.replay.archive import Archive, UnusableReplay
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import Arrays, Replay

logger = logging.getLogger(__name__)

_TIMESTEPS_PER_ADD = 400  # how far collection runs ahead of the ratio, or one env's rollout if that is more
_TASK_SETTINGS = ("env", "env_kwargs", "env_wrappers", "reward_scale", "reward_info", "reward_info_coeff")


class ReplaySource(DataSource):
    """It holds the replay ratio by being `ready`, and so taking no trajectory, for as long as updates are owed.

    `initial_priorities` gives those of new sequences. Without it, they get the highest priority so far.
    """

    publish_each_update = False

    def __init__(
        self,
        config: Config,
        layout: Layout,
        state_size: int,
        device: torch.device,
        has_images: bool,
        initial_priorities: Callable[[Arrays], np.ndarray] | None = None,
    ) -> None:
        self._config, self._layout, self._state_size, self._device = config, layout, state_size, device
        self._initial_priorities = initial_priorities
        # Sampling a small batch is mostly Python, which a thread cannot run in parallel.
        self._threaded = not config.serial_mode and (has_images or device.type != "cpu")
        self._prefetcher = self._empty_prefetcher(updates=0)
        self._owed_steps = 0.0
        self._archive: Archive | None = None
        self._saver, self._saving = ThreadPoolExecutor(1, "asyncrl replay saver"), Future[None]()
        self._saving.set_result(None)

    @property
    def replay(self) -> Replay:
        return self._prefetcher.replay

    def ready(self) -> bool:
        return self._owed_steps >= self._config.batch_size / 2

    def free_capacity(self) -> int:
        return max(_TIMESTEPS_PER_ADD // self._config.rollout, 1)

    def add(self, trajectory: Trajectories) -> None:
        c, replay = self._config, self.replay
        counted = max(replay.steps, c.replay_start)
        replay.add({name: x.cpu().numpy() if isinstance(x, torch.Tensor) else x for name, x in trajectory.items()})
        if replay.tree.total:
            self._owed_steps += c.replay_ratio * max(replay.steps - counted, 0)
        else:
            self._owed_steps = 0.0

    def next(self, learner: Learner) -> Batch:
        c = self._config
        beta = c.priority_beta
        if c.priority_beta_final is not None:
            beta += (c.priority_beta_final - c.priority_beta) * learner.fraction_done
        items, timesteps, steps, valid_steps = self._prefetcher.next(beta)
        self._owed_steps -= max(valid_steps, 1)
        state = steps[STATE] if STATE in steps else steps["weight"].new_zeros(len(steps["weight"]), self._state_size)
        return Batch(timesteps, steps, state, items=items)

    def update_priorities(self, update: FinishedUpdate) -> None:
        """An after-update stage."""
        if update.batch.items is not None and update.priorities is not None:
            self._prefetcher.queue_priorities(update.batch.items, update.priorities)

    def counters(self, updates: int) -> dict[str, Any]:
        return self.replay.metrics()

    def open(self, folder: Path, resume: bool, updates: int) -> float:
        c = self._config
        task = {name: value for name, value in vars(c).items() if name in _TASK_SETTINGS or name.startswith("atari_")}
        self._archive = Archive(folder, task, defaults(Config))
        if resume:
            self._clear(updates)  # for a new random stream
            try:
                self._archive.restore(self.replay)
                logger.info(f"Restored the replay, with {self.replay.metrics()['replay_size']:,} steps.")
            except UnusableReplay as why:
                self._clear(updates)
                logger.warning(f"The saved replay {why}. Refilling it with {c.replay_start:,} steps before any update.")
        return c.save_replay_every_sec

    def save(self, wait: bool) -> None:
        assert self._archive
        if wait or self._saving.done():
            self._saving.result()
            write = self._archive.begin_save(self.replay)
            self._saving = self._saver.submit(contextvars.copy_context().run, _save_or_warn, write)
        if wait:
            self._saving.result()

    def close(self) -> None:
        self._prefetcher.close()
        if self._archive:
            self._archive.cancelled = True
        self._saver.shutdown(wait=False)

    def _clear(self, updates: int) -> None:
        self._prefetcher.close()
        del self._prefetcher  # first, so that two replays are never in memory
        self._prefetcher = self._empty_prefetcher(updates)

    def _empty_prefetcher(self, updates: int) -> Prefetcher:
        c = self._config
        alpha, seed = c.priority_alpha if c.prioritized else 0.0, derive_seed(c.seed, "replay", updates)
        replay = Replay(self._layout, c.gamma, alpha, seed, self._initial_priorities)
        return Prefetcher(replay, c.batch_size // c.sequence_length, self._device, self._threaded)


def _save_or_warn(write: Callable[[], None]) -> None:
    try:
        write()
    except OSError as error:
        logger.warning(
            f"Cannot save the replay: {error.strerror}. The last whole save stays, and training goes on. "
            "Free some disk space, or give --save_replay_every_sec=0."
        )
