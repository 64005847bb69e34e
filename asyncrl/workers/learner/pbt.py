"""One policy's part in population-based training. There is no controller, and no policy waits for another.

At the end of each period a policy saves a checkpoint, and writes its score to shared memory. Once all have finished
that period, it compares their latest scores. A policy that is far ahead does so whenever the slowest has finished one
more period, since it may stop before they catch up. It may then copy another's checkpoint (exploit) and mutate its
hyperparameters (explore).
"""

import dataclasses
import logging
import math
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.pbt import mutate, round_at, select
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.workers.learner.hook import Hook
from asyncrl.workers.learner.worker import LearnerWorker

logger = logging.getLogger(__name__)

_SHAPING = "shaping/"


class SearchSpace(NamedTuple):
    """What can mutate, and where each policy keeps its checkpoints."""

    settings: dict[str, float]
    """With their defaults, which may not be what the run starts from."""
    shaping: dict[str, float]
    """The env's reward shaping constants."""
    checkpoints: list[Checkpoints]


class PbtHandles(NamedTuple):
    scores: SharedArrays
    """From `make_shared_scores`, and shared by the whole population."""
    shaping: Broadcast
    """To this policy's envs."""


def make_shared_scores(policies: int) -> SharedArrays:
    return SharedArrays({"round": FieldSpec((policies,), "int64"), "score": FieldSpec((policies,), "float64")})


class PbtHook(Hook):
    def __init__(
        self, worker: LearnerWorker, space: SearchSpace, handles: PbtHandles, saved: Checkpoint | None
    ) -> None:
        self._worker, self._space, self._handles = worker, space, handles
        self._config, self._policy, self._progress = worker.config, worker.spec.policy, worker.progress
        shaping = {_SHAPING + name: value for name, value in space.shaping.items()}
        self._defaults = space.settings | shaping
        self._initial: dict[str, float] = {name: getattr(worker.config, name) for name in space.settings} | shaping
        self._values, self._copies = dict(self._initial), 0
        self._scored_round, self._pending_round = self._round(), 0
        if state := saved and saved.get("pbt"):  # a setting that is changed on resuming wins over the mutated one
            self._copies = state["copies"]
            self._values |= {k: x for k, x in state["values"].items() if state["origin"][k] == self._initial.get(k)}
        elif self._policy:
            self._change(mutate(self._values, self._defaults, self._config, self._random()), "starts with")
        self._apply()

    def after_training(self) -> None:
        if self._worker.training_done:
            return
        self._share_score_if_due()
        if 0 < self._pending_round <= self._handles.scores["round"].min() and self._worker.idle:
            self._pending_round = 0
            self._exploit_and_explore()

    def metrics(self) -> dict[str, float]:
        return {f"pbt/{name}": value for name, value in {"copies": self._copies, **self._values}.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"pbt": {"values": self._values, "origin": self._initial, "copies": self._copies}}

    def _share_score_if_due(self) -> None:
        progress, scores = self._progress, self._handles.scores
        if (now := self._round()) > self._scored_round and progress.frames >= self._config.pbt_start_mutation:
            self._scored_round = now
            if progress.score is not None and self._worker.checkpointer.save():
                scores["score"][self._policy], scores["round"][self._policy] = progress.score, now
                self._pending_round = self._pending_round or min(now, int(scores["round"].min()) + 1)

    def _exploit_and_explore(self) -> None:
        random, scores = self._random(), self._handles.scores["score"].tolist()
        donor, mutates = select(scores, self._policy, self._config, random)
        if donor is not None and (checkpoint := self._read(donor)):
            self._copies += 1
            values = {name: x for name, x in checkpoint["pbt"]["values"].items() if name in self._values}
            event = f"(score {scores[self._policy]:.4g}) copies policy {donor} (score {scores[donor]:.4g})"
            self._change(self._values | values, event, always_log=True)
            self._worker.model.load_state_dict(checkpoint["model"])
            self._worker.learner.load_from_donor(checkpoint["learner"])
            self._progress.load_recent_episodes(checkpoint["progress"])
            self._worker.publish()
        if mutates:
            self._change(mutate(self._values, self._defaults, self._config, random), "mutates")
        self._apply()

    def _apply(self) -> None:
        """Give the current values to the learner and the envs. An `lr_schedule` scales with the learning rate."""
        c = self._config
        changes: dict[str, Any] = {name: self._values[name] for name in self._space.settings}
        if not isinstance(c.lr_schedule, str) and c.learning_rate:
            factor = changes["learning_rate"] / c.learning_rate
            changes["lr_schedule"] = tuple((step, rate * factor) for step, rate in c.lr_schedule)
        self._worker.learner.set_hyperparameters(dataclasses.replace(self._worker.config, **changes))
        if self._space.shaping:
            self._handles.shaping.post({name: self._values[_SHAPING + name] for name in self._space.shaping})

    def _read(self, donor: int) -> Checkpoint | None:
        try:
            latest = self._space.checkpoints[donor].read_latest()
        except SettingsError as error:
            logger.warning(f"PBT: policy {self._policy} cannot copy policy {donor}. {error}")
            return None
        return latest[1] if latest and "pbt" in latest[1] else None

    def _change(self, values: dict[str, float], event: str, always_log: bool = False) -> None:
        changes = [
            f"{k} {self._values[k]:.4g} -> {x:.4g}" for k, x in values.items() if not math.isclose(x, self._values[k])
        ]
        self._values = values
        if changes or always_log:
            ending = f": {', '.join(changes)}." if changes else "."
            logger.info(f"PBT at {self._progress.frames:,} frames: policy {self._policy} {event}{ending}")

    def _round(self) -> int:
        return round_at(self._config, self._progress.frames, self._progress.fraction_done() or 0.0)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._config.seed, "pbt", self._progress.frames))
