"""The description of a learner worker, and the choice of its coordinator and hooks."""

from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.weights import Weights
from asyncrl.system.ranks import Rank
from asyncrl.workers.component import ComponentSpec, Emit
from asyncrl.workers.learner.coordinator import Coordinator
from asyncrl.workers.learner.evaluation import EvaluationHook
from asyncrl.workers.learner.hogwild import HogwildCoordinator
from asyncrl.workers.learner.hook import Hook
from asyncrl.workers.learner.pbt import PbtHandles, PbtHook, SearchSpace
from asyncrl.workers.learner.population import PopulationHook
from asyncrl.workers.learner.ranks import RankCoordinator
from asyncrl.workers.learner.worker import LearnerWorker
from asyncrl.workers.receiver import SlotLinks
from asyncrl.workers.tensor_sampler import TensorSampling


@dataclass(frozen=True)
class LearnerHandles:
    sampling: SlotLinks | TensorSampling
    weights: Weights | SharedArrays | None
    """The snapshot that inference follows, or the arrays that hogwild replicas share. A tensor env needs neither."""
    evaluator: Connection | None = None
    pbt: PbtHandles | None = None


@dataclass(frozen=True, kw_only=True)
class LearnerSpec(ComponentSpec[LearnerHandles]):
    algorithm: AlgorithmImplementation[Any]
    policy: int
    frame_skip: int
    record: dict[str, Any]
    """The run's config.json."""
    checkpoints: Checkpoints
    replay_folder: Path
    resume_from: Path | None
    rank: Rank | None
    shares_games: bool
    """Whether other policies that are being trained play in the same envs."""
    search_space: SearchSpace | None

    def build(self, handles: LearnerHandles, emit: Emit) -> LearnerWorker:
        def make_hooks(worker: LearnerWorker, saved: Checkpoint | None) -> list[Hook]:
            hooks: list[Hook] = []
            if self.search_space and handles.pbt:
                hooks.append(PbtHook(worker, self.search_space, handles.pbt, saved))
            if handles.evaluator:
                hooks.append(EvaluationHook(worker, handles.evaluator, self.shares_games))
            if worker.config.num_policies > 1:
                hooks.append(PopulationHook(worker, self.shares_games))
            return hooks

        coordinator = self._coordinator(handles)
        try:
            return LearnerWorker(self, handles, coordinator, make_hooks, emit)
        except BaseException:
            coordinator.close()
            raise

    def _coordinator(self, handles: LearnerHandles) -> Coordinator:
        if self.rank:
            return RankCoordinator(self.rank, self.algorithm.config)
        return HogwildCoordinator(handles.weights) if isinstance(handles.weights, SharedArrays) else Coordinator()
