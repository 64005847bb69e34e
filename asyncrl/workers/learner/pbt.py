"""One policy's part in population-based training. There is no controller, and nobody waits.

At the end of each period a policy saves, and enters its score on a shared board. Once all have entered that round, it
compares scores that were earned with equal frames, and may copy from another's checkpoint.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.pbt import judge, mutate, round_at
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.progress import Progress
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.workers.component import Emit, Notice

_SHAPING = "shaping/"


class SearchSpace(NamedTuple):
    """What can change, and where the population keeps its checkpoints."""

    settings: dict[str, float]
    """Their defaults, which may not be what the run starts from."""
    shaping: dict[str, float]
    checkpoints: list[Checkpoints]


def make_board(policies: int) -> SharedArrays:
    return SharedArrays({"round": FieldSpec((policies,), "int64"), "score": FieldSpec((policies,), "float64")})


class Evolution:
    def __init__(
        self, config: Config, policy: int, genes: SearchSpace, board: SharedArrays, progress: Progress, emit: Emit
    ) -> None:
        self._given, self._policy, self._genes, self._board = config, policy, genes, board
        self._progress, self._emit = progress, emit
        shaping = {_SHAPING + name: value for name, value in genes.shaping.items()}
        self._defaults = genes.settings | shaping
        self._origin: dict[str, float] = {name: getattr(config, name) for name in genes.settings} | shaping
        self._values, self._copies = dict(self._origin), 0
        self._entered, self._unreviewed = self._round(), 0

    def start(self, saved: Mapping[str, Any] | None) -> None:
        """A setting that is changed on resuming wins over the one that evolved."""
        if saved:
            self._copies = saved["copies"]
            self._values |= {k: x for k, x in saved["values"].items() if saved["origin"][k] == self._origin.get(k)}
        elif self._policy:
            self._change(mutate(self._values, self._defaults, self._given, self._random()), "starts with")

    def enter_if_due(self, save: Callable[[], bool]) -> None:
        p = self._progress
        if (now := self._round()) > self._entered and p.frames >= self._given.pbt_start_mutation:
            self._entered = now
            if p.score is not None and save():
                self._board["score"][self._policy], self._board["round"][self._policy] = p.score, now
                self._unreviewed = self._unreviewed or now

    def may_review(self) -> bool:
        return 0 < self._unreviewed <= self._board["round"].min()

    def review(self) -> Checkpoint | None:
        """Change the values, and give the checkpoint to go on from, if it is another's."""
        self._unreviewed, random, scores = 0, self._random(), self._board["score"].tolist()
        verdict, copied = judge(scores, self._policy, self._given, random), None
        if verdict.donor is not None and (copied := self._read(verdict.donor)):
            self._copies += 1
            theirs = {name: x for name, x in copied["pbt"]["values"].items() if name in self._values}
            what = (
                f"(score {scores[self._policy]:.4g}) copies policy {verdict.donor} (score {scores[verdict.donor]:.4g})"
            )
            self._change(self._values | theirs, what, always=True)
        if verdict.mutates:
            self._change(mutate(self._values, self._defaults, self._given, random), "mutates")
        return copied

    def config(self) -> Config:
        """A schedule of rates is scaled as the rate is."""
        c = self._given
        changes: dict[str, Any] = {name: self._values[name] for name in self._genes.settings}
        if not isinstance(c.lr_schedule, str) and c.learning_rate:
            factor = changes["learning_rate"] / c.learning_rate
            changes["lr_schedule"] = tuple((step, rate * factor) for step, rate in c.lr_schedule)
        return dataclasses.replace(c, **changes)

    def shaping(self) -> dict[str, float]:
        return {name: self._values[_SHAPING + name] for name in self._genes.shaping}

    def metrics(self) -> dict[str, float]:
        return {f"pbt/{name}": value for name, value in {"copies": self._copies, **self._values}.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values, "origin": self._origin, "copies": self._copies}

    def _read(self, donor: int) -> Checkpoint | None:
        try:
            latest = self._genes.checkpoints[donor].read_latest(lambda text: self._emit(Notice(text)))
        except SettingsError as error:
            self._emit(Notice(f"PBT: policy {self._policy} cannot copy policy {donor}. {error}"))
            return None
        return latest[1] if latest and "pbt" in latest[1] else None

    def _change(self, values: dict[str, float], what: str, always: bool = False) -> None:
        changes = [
            f"{k} {self._values[k]:.4g} -> {x:.4g}" for k, x in values.items() if not math.isclose(x, self._values[k])
        ]
        self._values = values
        if changes or always:
            told = f"PBT at {self._progress.frames:,} frames: policy {self._policy} {what}"
            self._emit(Notice(told + (f": {', '.join(changes)}." if changes else ".")))

    def _round(self) -> int:
        return round_at(self._given, self._progress.frames, self._progress.fraction_done() or 0.0)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._given.seed, "pbt", self._progress.frames))
