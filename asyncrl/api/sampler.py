"""`asyncrl.Sampler`: the workers of a run, with the caller in the learner's place."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from asyncrl.api.training import ConfigSource, exit_if_imported_by_worker, gather_settings
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.trajectory import STATE
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batcher, as_float32
from asyncrl.learners.q_learning import epsilon_at
from asyncrl.models.q_network import QNetwork
from asyncrl.runner.launch import execute
from asyncrl.runner.monitoring.display import Display
from asyncrl.runner.plan import make_plan
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import write_json
from asyncrl.runs.lookup import PathLike
from asyncrl.system.signals import StopRequest
from asyncrl.system.torch_defaults import float32_default
from asyncrl.workers.learner.worker import starting_model
from asyncrl.workers.receiver import Trajectories, TrajectoryReceiver
from asyncrl.workers.weight_sync import WeightSync

_POLL_SEC = 0.002


class Sampler:
    """Collects batches for your own training loop. Takes the same settings as `run`, and writes no files until `save`.

        async with asyncrl.Sampler(env="CartPole-v1") as sampler:
            async for batch in sampler:
                ...  # train sampler.model

    The actors get `model`'s weights whenever the next batch is asked for. The loop ends at the run's limit.
    """

    def __init__(self, config: ConfigSource = None, **settings: Any) -> None:
        exit_if_imported_by_worker()
        given = gather_settings(config, settings)
        learners_work = {"eval_every_steps": None, "reward_info": ()}  # which some envs get by default
        given = given.changed({name: off for name, off in learners_work.items() if name not in given})
        self._plan = plan = make_plan(given, None)
        self.config = c = plan.config
        plan.env_spec.close()
        if (
            plan.first.algorithm.hogwild
            or plan.env_spec.tensor_env
            or c.eval_every_steps
            or c.batch_size % c.rollout
            or plan.has_opponents
            or c.num_policies > 1
        ):
            raise SettingsError(
                "A Sampler needs a batch_size that is a multiple of rollout. It does not support a3c, "
                "eval_every_steps, tensor envs, several policies or an opponent pool."
            )
        self.model = starting_model(plan.first.algorithm, None).place(c.device, c.precision, trainable=True)
        self._batcher = Batcher(c.batch_size // c.rollout, self.model.device)
        self._batches = 0
        leaves = plan.first.algorithm.spaces.obs_leaves
        self._remainders = {leaf.name: f"remainder/{leaf.name}" for leaf in leaves if leaf.dtype == "float64"}
        """For each float64 observation, the field that holds its float32 rounding error."""
        self._exit_stack: contextlib.AsyncExitStack | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        """The totals so far, and the means of the last 100 episodes."""
        return self._plan.first.progress.values()

    @float32_default()
    def evaluate(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The current `model`'s outputs on a batch, as [T + 1, B, ...] with gradients."""
        exact = {name: batch[name].double() + batch[key] for name, key in self._remainders.items() if key in batch}
        return self._plan.first.algorithm.evaluate_actions(self.model, {**batch, **exact}, batch[STATE])

    def save(self, run_dir: PathLike) -> Path:
        """Save `model` as a run that `evaluate`, `export`, `load_policy` and `init_from` accept, and return its folder.

        The folder must be new or empty, or one that this Sampler has saved to.
        """
        plan, folder = self._plan, RunFolder(Path(run_dir).expanduser().absolute())
        if folder.is_used() and not (folder.config.is_file() and folder.read_record().get("run_id") == plan.run_id):
            raise SettingsError(f"{folder.path} already holds other files. Save to a new or empty folder.")
        record, progress = plan.record(folder), plan.first.progress
        checkpoint = {
            "config": record,
            "spaces": plan.first.algorithm.spaces.describe(),
            "policy": 0,
            "model": self.model.state_dict(),
            "learner": {},
            "progress": progress.state_dict(),
        }
        with folder.locked(), folder.explain_errors():
            write_json(folder.config, record)
            folder.checkpoints(self.config.keep_checkpoints).save_latest(checkpoint, progress.steps)
        return folder.path

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncrl-sampler-"))))
            learner, *others = wire(self._plan, folder)
            handles = learner.handles
            self._weight_sync = WeightSync(self.model, handles.weights)
            self._weight_sync.publish(self._batches)
            self._receiver = TrajectoryReceiver(handles.sampling, not self.config.async_rl)
            stack.callback(self._receiver.close)
            self._stop = StopRequest()
            self._workers = asyncio.create_task(execute(self._plan, folder, Display(), self._stop, lambda *_: others))
            stack.push_async_callback(self._end)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._exit_stack = self._exit_stack, None
        if stack:
            await stack.aclose()

    async def __aiter__(self) -> AsyncIterator[dict[str, Tensor]]:
        progress, clock = self._plan.first.progress, asyncio.get_running_loop().time
        last = clock()
        while not progress.reached():
            if not self._exit_stack:
                raise RunError("A Sampler gives batches only within `async with`.")
            if isinstance(self.model, QNetwork):
                self.model.epsilon.fill_(epsilon_at(self.config, progress.steps))
            self._weight_sync.publish(self._batches)
            await asyncio.sleep(0)
            while not self._batcher.full:
                if self._workers.done():
                    self._workers.result()
                    raise RunError("The Sampler's workers have stopped.")
                if self._receiver.wait(0):
                    self._receiver.deliver(self._batcher.free_capacity, self._receive)
                else:
                    await asyncio.sleep(0 if self.config.serial_mode else _POLL_SEC)
            batch, now = self._batcher.full.popleft(), clock()
            if self._batches:  # the wait for the first batch is start-up time
                progress.seconds += now - last
            last = now
            self._batches += 1
            self.model.inputs.update_statistics(batch.steps, batch.steps["valid"], Communicator().all_reduce)
            timesteps = as_float32(batch.timesteps, {"reward", "prev_reward", "value", *self._remainders})
            timesteps |= {
                key: (batch.timesteps[name] - timesteps[name]).float() for name, key in self._remainders.items()
            }
            yield timesteps | {STATE: batch.state}

    def _receive(self, trajectory: Trajectories) -> None:
        self._plan.first.progress.add(trajectory)
        self._batcher.add(trajectory)

    async def _end(self) -> None:
        self._stop.finished = True
        if not self._workers.done():
            await self._workers
