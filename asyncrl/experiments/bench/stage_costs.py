"""What one step costs in each stage, timed alone on one core at several batch sizes."""

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.errors import RunError
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV, STATE, agents_of
from asyncrl.envs.batch.factory import open_shard
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.models.model import Model
from asyncrl.models.q_network import QNetwork
from asyncrl.runner.placement import shard_envs
from asyncrl.runner.plan import Plan
from asyncrl.shared_mem.queues import Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.system import machine
from asyncrl.system.threads import torch_threads
from asyncrl.system.torch_defaults import training_defaults
from asyncrl.workers.component import StageTimer
from asyncrl.workers.inference import PolicyRunner, acting_precision
from asyncrl.workers.receiver import Trajectories

_MAX_FAULTS = 5
_WARM_UP_UPDATES = 40
"""Enough for each common kind of update to be captured."""


class Cost(NamedTuple):
    seconds: float
    batch: int


class _FixedWeights:
    version = 0

    def fetch(self) -> None:
        pass


@training_defaults()
def stage_costs(plan: Plan, seconds: float) -> dict[str, Cost]:
    """Each stage gets a third of `seconds`. The learner's cost covers every use of a collected step."""
    c, budget = plan.first.algorithm.config, seconds / 3
    machine.keep_freed_memory()
    with machine.pinned(machine.allowed_cores()[:1]), torch_threads(1):
        env, sample = _env_cost(plan, model := _acting_model(plan), budget)
        widths = sorted({env.batch, c.num_envs, 2 * c.num_envs})
        inference = min(_inference_cost(plan, model, sample, width, budget / len(widths)) for width in widths)
        sizes = [c.batch_size]
        if c.spec.batch_is_multiple_of_rollout:  # otherwise the batch size is tied to the envs or to the replay ratio
            sizes = sorted({max(c.batch_size // c.rollout * halves // 2, 1) * c.rollout for halves in (1, 2, 4)})
        learner = min(_learner_cost(plan, sample, size, budget / len(sizes))[0] for size in sizes)
    return {"env": env, "inference": inference, "learner": learner}


@training_defaults()
def update_seconds(plan: Plan, seconds: float) -> float:
    """The time of one update on one thread, with the batching before it."""
    machine.keep_freed_memory()
    with torch_threads(1):
        return _learner_cost(plan, _env_cost(plan, _acting_model(plan), 0)[1], plan.config.batch_size, seconds)[1]


def _acting_model(plan: Plan) -> Model:
    c = plan.first.algorithm.config
    device = c.device if c.inference == "central" else "cpu"
    model = plan.first.algorithm.build_model().place(device, acting_precision(c, device), trainable=False)
    if isinstance(model, QNetwork):
        model.epsilon.fill_(c.epsilon_final)
    return model


def _timed(work: Callable[[], int], seconds: float) -> float:
    """Seconds per step. `work` returns the number of steps that it did, and its first call is a warm-up."""
    work()
    started, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() - started < seconds:
        steps += work()
    return (time.perf_counter() - started) / steps


def _actor(plan: Plan, model: Model, width: int) -> tuple[PolicyRunner, Slots]:
    slots = Slots(plan.first.fields, plan.config.rollout, [width], plan.first.state_size)
    return PolicyRunner(plan.first.algorithm, model, _FixedWeights(), 0, slots, StageTimer(lambda _: None)), slots


def _env_cost(plan: Plan, model: Model, seconds: float) -> tuple[Cost, Trajectories]:
    """The cost of one worker's envs, and a trajectory that the policy collected in them."""
    faults = itertools.count(1)

    def fail(text: str) -> None:
        if next(faults) >= _MAX_FAULTS:
            raise RunError(text)

    c, spaces, random = plan.config, plan.first.algorithm.spaces, np.random.default_rng(0)
    one_worker = dataclasses.replace(c, num_workers=1, num_envs=c.num_envs_per_worker, inference="local")
    [[shard]] = shard_envs(one_worker, plan.agent_policies, plan.env_spec.vector_width or 1)
    width = len(shard.groups[0].agents)
    actor, slots = _actor(plan, model, width)
    with plan.env_spec.wrap_errors(), contextlib.closing(open_shard(plan.env_spec, [spaces], shard, 0, fail)) as envs:
        timesteps = slots.timesteps(0)
        envs.reset_groups([timesteps[0]])
        for t in range(c.rollout):
            actor.act([Request(0, t)])
            envs.step_groups([timesteps[t]], [timesteps[t + 1]])
        sample, spent, steps = copy.deepcopy(slots.trajectory(0)), 0.0, 0
        for timestep, next_timestep in itertools.cycle(itertools.permutations(timesteps[-2:][::-1])):
            timestep["action"][:] = spaces.random_actions(random, width, timestep.get(MASK))
            started = time.perf_counter()
            envs.step_groups([timestep], [next_timestep])
            spent, steps = spent + time.perf_counter() - started, steps + int(np.count_nonzero(timestep["valid"]))
            if steps and spent >= seconds:
                break
    return Cost(spent / steps, width), sample


def _widened(sample: Trajectories, width: int) -> Trajectories:
    agents = np.arange(width) % len(sample[STATE])
    wide = {name: x.take(agents, axis=0 if name == STATE else 1) for name, x in sample.items()}
    wide[ENV][:] = range(width)
    return wide


def _inference_cost(plan: Plan, model: Model, sample: Trajectories, width: int, seconds: float) -> Cost:
    actor, slots = _actor(plan, model, width)
    for name, x in _widened(sample, width).items():
        slots.trajectory(0)[name][:] = x % plan.first.algorithm.config.num_envs if name == ENV else x
    time_indices = itertools.cycle(range(plan.config.rollout))

    def act() -> int:
        actor.act([Request(0, next(time_indices))])
        return width

    return Cost(_timed(act, seconds), width)


def _learner_cost(plan: Plan, sample: Trajectories, batch_size: int, seconds: float) -> tuple[Cost, float]:
    """The cost of a collected step, and the seconds of one update."""
    c = dataclasses.replace(plan.first.algorithm.config, batch_size=batch_size)
    algorithm: AlgorithmImplementation[Any] = type(plan.first.algorithm)(c, plan.first.algorithm.spaces)
    model = algorithm.build_model().place(c.device, c.precision, trainable=True)
    all_agents, start = _widened(sample, c.num_envs), 0
    with contextlib.closing(build_learner(algorithm, model, Communicator())) as learner:

        def train() -> int:
            nonlocal start
            steps = 0
            while not learner.ready():
                span = slice(start, min(start + learner.free_capacity(), c.num_envs))
                all_agents["policy_version"][:] = learner.updates
                learner.add(trajectory := agents_of(all_agents, span))
                steps, start = steps + int(np.count_nonzero(trajectory["valid"][:-1])), span.stop % c.num_envs
            while learner.ready():
                metrics = learner.update(c.learning_rate)
            metrics["skipped"].item()  # wait for the device
            return steps

        while c.spec.batch_is_multiple_of_rollout and learner.updates < c.num_epochs * (c.num_epochs - 1):
            train()  # the first batches are reused less
        while learner.capture.enabled and learner.updates < _WARM_UP_UPDATES:
            train()
        train()
        started, updates, steps = time.perf_counter(), learner.updates, 0
        while not steps or time.perf_counter() - started < seconds:
            steps += train()
        spent = time.perf_counter() - started
        return Cost(spent / steps, batch_size), spent / (learner.updates - updates)
