"""The learner worker: takes full slots, trains, publishes weights, saves, and decides when the run is done."""

import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from asyncrl.core.errors import RunError
from asyncrl.core.seeds import derive_seed, seed_globals, seeded_globals
from asyncrl.core.trajectory import ENV
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.metrics import UpdateLog
from asyncrl.learners.optim.schedule import learning_rate
from asyncrl.models.model import Model
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from asyncrl.runs.lookup import open_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.task_changes import changes_rewards, task_change
from asyncrl.runs.warm_start import fitting_weights
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.system.heartbeat import clock
from asyncrl.system.torch_defaults import float32_default, training_defaults
from asyncrl.workers.component import Component, Emit, Notice, Report, StageTimer
from asyncrl.workers.learner.checkpointing import Checkpointer
from asyncrl.workers.learner.evaluation import Evaluations
from asyncrl.workers.receiver import Trajectory, TrajectoryReceiver
from asyncrl.workers.weight_sync import WeightSync

_REPORT_EVERY_SEC, _WHILE_PUBLISHING_SEC = 0.5, 1e-3
_MOST_STALE_TRAJECTORIES = 100


def starting_model(algorithm: BaseAlgorithm[Any], saved: Checkpoint | None) -> Model:
    with seeded_globals(derive_seed(algorithm.config.seed, "weights")), float32_default():
        model = algorithm.empty_model() if saved else algorithm.build_model()
    if saved:
        model.load_state_dict(saved["model"])
    elif source := algorithm.config.init_from:
        saved = open_checkpoint(source)[1]
        model.load_state_dict(fitting_weights(model, saved), strict=False)
    if saved and changes_rewards(recorded_settings(saved["config"]), vars(algorithm.config)):
        model.reset_reward_statistics()
    return model


class LearnerWorker(Component):
    """`samplers` has a connection to each rollout worker. `record` is the run's config.json.

    `data` is the folder for what the learner saves apart from its checkpoints.
    """

    @training_defaults()
    def __init__(
        self,
        algorithm: BaseAlgorithm[Any],
        policy: int,
        frame_skip: int,
        record: dict[str, Any],
        checkpoints: Checkpoints,
        data: Path,
        resume_from: Path | None,
        slots: Slots,
        weights: Weights | None,
        samplers: list[Connection],
        evaluator: Connection | None,
        emit: Emit,
        communicator: Communicator | None = None,
    ) -> None:
        config = self._config = algorithm.config
        self._header = {"config": record, "spaces": algorithm.spaces.describe(), "policy": policy}
        self._policy, self._checkpoints, self._emit = policy, checkpoints, emit
        self._progress = Progress(config, frame_skip)
        saved = self._read(resume_from)
        self._model = starting_model(algorithm, saved).place(config.device, config.precision, trainable=True)
        self._learner = algorithm.build_learner(self._model, communicator or Communicator())
        self._restore(saved)
        seed_globals(derive_seed(config.seed, "learner's globals", self._progress.steps))
        self._data_period = self._learner.open_data(data, resume=resume_from is not None)
        self._pass_on_notices()
        self._weight_sync = WeightSync(self._model, weights) if weights else None
        self._publish()

        self._receiver = TrajectoryReceiver(slots, samplers, not config.async_rl, self._hear)
        self._timer, self._log = StageTimer(emit), UpdateLog()
        self._evaluations = evaluator and Evaluations(config, evaluator, checkpoints, self._progress, emit)
        self._saver = Checkpointer(config, checkpoints, self._progress, self._contents, not evaluator, emit)
        self._metrics: dict[str, float] = {}
        self._stale: dict[int, tuple[int, int]] = {}
        """For an env, the version of the weights that last acted, and for how many trajectories it has been old."""
        self._skips_are_news = True
        self._last_tick: float | None = None
        self._reported_at = self._data_saved_at = self._progress.seconds
        self._updates_at_start, self._rate, self._trained_enough = self._learner.updates, self._learning_rate(), False

    def step(self, timeout: float) -> None:
        if not self._trained_enough:
            self._train(timeout)
        if self._evaluations:
            self._evaluate(self._evaluations, timeout)
        self.finished = self._trained_enough and not (self._evaluations and self._evaluations.under_way)

    def save(self) -> None:
        if self._save_with_data():
            self._emit(Notice(f"Saved at {self._progress.steps:,} steps."))

    def finish(self) -> None:
        self._saver.save_final()
        if self._data_period:
            self._learner.save_data(wait=True)
        self._pass_on_notices()
        self._timer.flush()
        self._emit(Report(self._values(), final=True, reached=self._ended_by() or self._progress.reached()))

    def close(self) -> None:
        self._receiver.close()
        self._learner.close()
        self._checkpoints.drop_candidate()

    def _read(self, checkpoint: Path | None) -> Checkpoint | None:
        return read_checkpoint(checkpoint) if checkpoint else None

    def _restore(self, saved: Checkpoint | None) -> None:
        if saved:
            self._learner.load_state_dict(saved["learner"])
            self._progress.load_state_dict(saved["progress"])
            if task_change(recorded_settings(saved["config"]), vars(self._config)):
                self._progress.forget_scores()

    @training_defaults()
    def _train(self, timeout: float) -> None:
        self._saver.begin()
        self._tick()
        progress = self._progress
        if self._weight_sync and not self._weight_sync.settle():
            timeout = min(timeout, _WHILE_PUBLISHING_SEC)
        if self._may_update():
            started = time.perf_counter()
            self._log.add(self._learner.update(self._rate))
            if (self._config.async_rl and self._learner.publishes_each_update) or not self._learner.ready():
                self._publish(wait=not self._config.async_rl)
            self._timer.add("learner", started)
        elif self._wants_data() and self._receiver.wait(timeout):
            started = time.perf_counter()
            if not self._receiver.midway:
                self._before_new_steps()
            self._receiver.deliver(self._learner.room(), self._take)
            self._timer.add("learner", started)
        self._tick()

        first_update = self._learner.updates > self._updates_at_start and not self._metrics
        if first_update or progress.seconds - self._reported_at >= _REPORT_EVERY_SEC:
            self._emit(Report(self._values()))
            self._pass_on_notices()
        if self._data_period and progress.seconds - self._data_saved_at >= self._data_period:
            self._save_with_data()
        self._saver.save_if_due()
        self._trained_enough = self._ended_by() is not None
        if self._trained_enough and self._evaluations:
            self._saver.save()

    def _evaluate(self, evaluations: Evaluations, timeout: float) -> None:
        if evaluations.collect(timeout if self._trained_enough else 0):
            self._saver.save()  # so that a resume after a kill knows the score to beat
        if (self._trained_enough or self._settled()) and evaluations.due(final=self._trained_enough):
            self._start_evaluation()

    def _start_evaluation(self) -> None:
        assert self._evaluations
        with self._saver.surviving():
            contents = self._contents()
            self._evaluations.start(
                contents, {"policy": self._policy, "updates": self._learner.updates, **self._log.take_means()}
            )

    def _may_update(self) -> bool:
        return self._learner.ready()

    def _wants_data(self) -> bool:
        return True

    def _ended_by(self) -> str | None:
        """At any limit but that on time, what was collected is still trained on."""
        reached = self._progress.reached()
        return reached if reached == "train_for_seconds" or self._settled() else None

    def _tally(self) -> Progress:
        """Where new steps and seconds are counted."""
        return self._progress

    def _before_new_steps(self) -> None:
        """Schedules move now, so that the last steps still get a rate above 0."""
        self._rate, self._learner.fraction_done = self._learning_rate(), self._progress.fraction_done() or 0.0

    def _settled(self) -> bool:
        return not (self._learner.ready() or self._receiver.midway)

    def _take(self, trajectory: Trajectory) -> None:
        self._tally().add(trajectory)
        self._learner.add(trajectory)
        env, version = int(trajectory[ENV][0, 0]), int(trajectory["policy_version"][-2, 0])
        before, count = self._stale.get(env, (-1, 0))
        self._stale[env] = version, (count + 1) * (before == version < self._learner.updates)
        if count >= _MOST_STALE_TRAJECTORIES:
            raise RunError(
                f"New weights are not reaching inference. Env {env} has had those of update {version:,} for {count} "
                f"trajectories, and the policy lag has grown to {self._learner.updates - version:,}. Resume the run."
            )

    def _pass_on_notices(self) -> None:
        for text in self._learner.take_notices():
            self._emit(Notice(text))

    def _hear(self, message: Any) -> None:
        raise TypeError(f"a sampler sent {message!r}")

    def _publish(self, wait: bool = True) -> None:
        if self._weight_sync:
            self._weight_sync.publish(self._learner.updates, wait)

    def _tick(self) -> None:
        now = clock.read()
        self._tally().seconds += 0 if self._last_tick is None else now - self._last_tick
        self._last_tick = now

    def _learning_rate(self) -> float:
        return learning_rate(self._config, self._progress.steps, self._progress.fraction_done() or 0.0)

    def _read_updates(self) -> None:
        metrics, trained, skipped = self._log.read()
        self._metrics |= metrics
        self._progress.trained_steps += trained
        self._progress.skipped_updates += skipped
        if skipped and self._skips_are_news:
            self._skips_are_news = False
            self._emit(Notice("A gradient was NaN or infinite, and was not applied. skipped_updates counts these."))

    def _values(self) -> dict[str, Any]:
        self._read_updates()
        self._reported_at = self._progress.seconds
        current: dict[str, Any] = {"learning_rate": self._learning_rate(), "policy_lag_mean": None}
        current["steps_by_rank"] = self._progress.steps_by_rank
        if self._evaluations:
            current["eval_score_mean"] = self._evaluations.score
        return {
            "policy": self._policy,
            **self._progress.values(),
            **current,
            **self._learner.counters(),
            **self._metrics,
        }

    def _contents(self) -> Checkpoint:
        self._read_updates()
        state = {"learner": self._learner.state_dict(), "progress": self._progress.state_dict()}
        return {**self._header, "model": self._model.state_dict(), **state}

    def _save_with_data(self) -> bool:
        self._data_saved_at = self._progress.seconds
        if (saved := self._saver.save()) and self._data_period:
            self._learner.save_data(wait=False)
        return saved
