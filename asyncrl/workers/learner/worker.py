"""The learner worker: takes full slots, trains, publishes weights, and decides when the run is done."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncrl.config.schedule import scheduled_at
from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError
from asyncrl.core.seeds import derive_seed, seed_globals, seeded_globals
from asyncrl.core.trajectory import ENV
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.metrics import UpdateLog
from asyncrl.learners.network_health import NetworkHealth
from asyncrl.learners.optim.schedule import learning_rate
from asyncrl.models.model import Model
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.curve_points import CurvePoints
from asyncrl.runs.lookup import open_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.rewards import RewardStats
from asyncrl.runs.task_changes import changes_rewards, task_change
from asyncrl.runs.warm_start import fitting_weights
from asyncrl.shared_mem.weights import Weights
from asyncrl.system.heartbeat import clock
from asyncrl.system.torch_defaults import float32_default, training_defaults
from asyncrl.workers.component import Component, Emit, Report, StageTimer
from asyncrl.workers.learner.checkpointing import CheckpointHook
from asyncrl.workers.learner.coordinator import Coordinator
from asyncrl.workers.learner.hook import Hook
from asyncrl.workers.receiver import Trajectories, TrajectoryReceiver
from asyncrl.workers.tensor_sampler import TensorSampler, TensorSampling
from asyncrl.workers.weight_sync import WeightSync

if TYPE_CHECKING:
    from asyncrl.workers.learner.job import LearnerHandles, LearnerSpec

logger = logging.getLogger(__name__)

_REPORT_EVERY_SEC, _TIMEOUT_WHILE_PUBLISHING_SEC = 0.5, 1e-3
_MAX_STALE_TRAJECTORIES = 100


def starting_model(algorithm: AlgorithmImplementation[Any], saved: Checkpoint | None) -> Model:
    """A model with the weights of the checkpoint, of `init_from`, or else newly initialised."""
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
    """The public members are for its coordinator and its hooks. `make_hooks` gets the checkpoint that is resumed."""

    @training_defaults()
    def __init__(
        self,
        spec: "LearnerSpec",
        handles: "LearnerHandles",
        coordinator: Coordinator,
        make_hooks: Callable[["LearnerWorker", Checkpoint | None], list[Hook]],
        emit: Emit,
    ) -> None:
        c = spec.algorithm.config
        self.spec, self.emit, self._coordinator = spec, emit, coordinator
        saved = coordinator.load_checkpoint(spec.resume_from)
        self.model = starting_model(spec.algorithm, saved).place(c.device, c.precision, trainable=True)
        self.learner = build_learner(spec.algorithm, self.model, coordinator.communicator)
        self.progress, self.update_log = Progress(c, spec.frame_skip), UpdateLog()
        if saved:
            self.learner.load_state_dict(saved["learner"])
            self.progress.load_state_dict(saved["progress"])
            if task_change(recorded_settings(saved["config"]), vars(c)):
                self.progress.forget_scores()
        seed_globals(derive_seed(c.seed, "learner's globals", self.progress.steps))

        self.training_done = False
        self._weight_sync = WeightSync(self.model, handles.weights) if isinstance(handles.weights, Weights) else None
        if self._weight_sync and c.inference == "central" and c.device.startswith("cuda"):
            self._weight_sync.keep_on_device()
        self._timer = StageTimer(emit if coordinator.runs_updates else lambda _: None)
        self.receiver: TrajectoryReceiver | TensorSampler
        if isinstance(handles.sampling, TensorSampling):
            self.receiver = TensorSampler(handles.sampling, spec.algorithm, self.learner, self._timer, self.save)
        else:
            self.receiver = TrajectoryReceiver(handles.sampling, not c.async_rl, coordinator.on_message)
        self._metrics: dict[str, float] = {}
        self._stale: dict[int, tuple[int, int]] = {}
        """For an env, the version of the weights that last acted, and for how many trajectories it has been old."""
        self._warned_of_skips = self._has_reported = False
        self._last_tick: float | None = None
        self._reported_at, self._updates_at_start = self.progress.seconds, self.learner.updates
        self._curve_points, self._rewards = CurvePoints(self.progress.steps), RewardStats(c.num_envs)
        self._health = NetworkHealth(self.model)

        self.checkpointer = CheckpointHook(self, tracks_best=handles.evaluator is None)
        self.hooks = [self.checkpointer, *make_hooks(self, saved)]
        self.advance_schedules()
        self.publish()
        coordinator.attach(self)
        for hook in self.hooks:
            hook.on_start()

    @property
    def config(self) -> Config:
        """The settings, with any hyperparameters that the schedule or PBT has changed."""
        return self.learner.config

    @property
    def idle(self) -> bool:
        """Whether everything that was received has been trained on."""
        return not (self.learner.ready() or self.receiver.midway)

    def step(self, timeout: float) -> None:
        with self._coordinator.guard():
            if not self.training_done:
                self._train(timeout)
            for hook in self.hooks:
                hook.after_step(timeout)
        self.finished = self.training_done and not any(hook.pending for hook in self.hooks)

    def save(self) -> None:
        with self._coordinator.guard():
            self.checkpointer.save_on_request()

    def finish(self) -> None:
        with self._coordinator.guard():
            self._coordinator.before_finish()
            self.checkpointer.save_final()
            self._timer.flush()
            self.report(final=True, reached=self._coordinator.stop_reason() or self.progress.reached())

    def close(self) -> None:
        self.receiver.close()
        self.learner.close()
        self.spec.checkpoints.drop_candidate()
        self._coordinator.close()  # last, since it may hang after a rank is lost

    def publish(self, wait: bool = True) -> None:
        if self._weight_sync:
            self._weight_sync.publish(self.learner.updates, wait)

    def scheduled_learning_rate(self) -> float:
        return learning_rate(self.config, self.progress.steps, self.progress.fraction_done() or 0.0)

    def advance_schedules(self) -> None:
        due = scheduled_at(self.config.schedule, self.progress.steps)
        if changes := {name: value for name, value in due.items() if value != getattr(self.config, name)}:
            self.learner.set_hyperparameters(dataclasses.replace(self.config, **changes))
            values = ", ".join(f"{name} {value:g}" for name, value in changes.items())
            logger.info(f"Schedule at {self.progress.steps:,} steps: {values}.")
        self._learning_rate = self.scheduled_learning_rate()
        self.learner.fraction_done = self.progress.fraction_done() or 0.0

    def restart_clock(self) -> None:
        """Do not count the time since the last turn as training time."""
        self._last_tick = None

    def report(self, final: bool = False, reached: str | None = None, curve_point: bool = False) -> None:
        self._read_updates()
        self._coordinator.refresh_weights()
        self._reported_at, self._has_reported = self.progress.seconds, True
        values: dict[str, Any] = {
            "policy": self.spec.policy,
            **self.progress.values(),
            **self._rewards.read(has_score=self.progress.score is not None),
            "learning_rate": self.scheduled_learning_rate(),
            "update_mode": self._coordinator.update_mode(),
            "policy_lag_mean": None,
            "steps_by_rank": self.progress.steps_by_rank,
            **self.learner.counters(),
            **self._health.metrics(),
            **self._metrics,
        }
        for hook in self.hooks:
            values |= hook.metrics()
        self.emit(Report(values, final, reached, curve_point))

    def checkpoint(self) -> Checkpoint:
        return self._coordinator.snapshot(self.live_checkpoint)

    def live_checkpoint(self) -> Checkpoint:
        """A checkpoint whose tensors are still the learner's, on its device."""
        self._read_updates()
        checkpoint = {
            "config": self.spec.record,
            "spaces": self.spec.algorithm.spaces.describe(),
            "policy": self.spec.policy,
            "model": self.model.state_dict(),
            "learner": self.learner.state_dict(),
            "progress": self.progress.state_dict(),
        }
        for hook in self.hooks:
            checkpoint |= hook.state_dict()
        return checkpoint

    @training_defaults()
    def _train(self, timeout: float) -> None:
        """Make one update, or else receive one trajectory."""
        learner, coordinator, asynchronous = self.learner, self._coordinator, self.config.async_rl
        for hook in self.hooks:
            hook.before_training()
        self._tick()
        if self._weight_sync and not self._weight_sync.flush():
            timeout = min(timeout, _TIMEOUT_WHILE_PUBLISHING_SEC)
        if coordinator.may_update():
            started = time.perf_counter()
            self.update_log.add(learner.update(self._learning_rate))
            if (asynchronous and learner.source.publish_each_update) or not learner.ready():
                self.publish(wait=not asynchronous)
            self._timer.add("learner", started)
        elif coordinator.wants_data() and self.receiver.wait(timeout):
            started = time.perf_counter()
            if not self.receiver.midway:
                coordinator.before_new_steps()
            self.receiver.deliver(learner.free_capacity(), self._receive)
            self._timer.add("learner", started)
        self._tick()

        first_update = learner.updates > self._updates_at_start and not self._metrics
        due = first_update or self.progress.seconds - self._reported_at >= _REPORT_EVERY_SEC
        # A point does not bring the first report forward, so that callbacks get the losses from the start if they can.
        curve_point = (due or self._has_reported) and self._take_curve_point()
        if due or curve_point:
            self.report(curve_point=curve_point)
        self.training_done = coordinator.stop_reason() is not None
        for hook in self.hooks:
            hook.after_training()

    def _take_curve_point(self) -> bool:
        """A point waits until its steps have been trained on. The one at the limit is the final report."""
        progress = self.progress
        return (
            self.idle and self._curve_points.take(progress.steps, progress.fraction_done()) and not progress.reached()
        )

    def _receive(self, trajectory: Trajectories) -> None:
        self._rewards.add(trajectory)
        self._health.observe(trajectory, self.learner.updates)
        self._coordinator.local_progress().add(trajectory)
        self._coordinator.on_trajectory(trajectory)
        if self._weight_sync:
            self._check_weights_arrive(trajectory)

    def _check_weights_arrive(self, trajectory: Trajectories) -> None:
        env, version = int(trajectory[ENV][0, 0]), int(trajectory["policy_version"][:-1].max())
        previous, count = self._stale.get(env, (-1, 0))
        self._stale[env] = version, count + 1 if previous == version < self.learner.updates else 0
        if count >= _MAX_STALE_TRAJECTORIES:
            raise RunError(
                f"New weights are not reaching inference. Env {env} has had those of update {version:,} for {count} "
                f"trajectories, and the policy lag has grown to {self.learner.updates - version:,}. Resume the run."
            )

    def _tick(self) -> None:
        now = clock.read()
        if self._last_tick is not None:
            self._coordinator.local_progress().seconds += now - self._last_tick
        self._last_tick = now

    def _read_updates(self) -> None:
        metrics, trained, skipped = self.update_log.read()
        self._metrics |= metrics
        self.progress.trained_steps += trained
        self.progress.skipped_updates += skipped
        if skipped and not self._warned_of_skips:
            self._warned_of_skips = True
            logger.warning("A gradient was NaN or infinite, and was not applied. skipped_updates counts these.")
