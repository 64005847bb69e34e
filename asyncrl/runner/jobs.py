"""A job: how to build one component, wherever it is placed. Only builders that need torch import it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.queues import Queue
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component, Emit, StageTimer
from asyncrl.workers.rollout import CentralInference, LocalInference, PolicyChannel, RolloutWorker

if TYPE_CHECKING:
    from asyncrl.learners.base import BaseAlgorithm


@dataclass(frozen=True)
class Job:
    name: str
    build: Callable[..., Component]
    """Called with `emit` and the handles. It travels by cloudpickle."""
    handles: dict[str, Any] = field(default_factory=dict)
    """Shared memory, queues and connections, which can travel only as a process starts."""
    cores: list[int] | None = None
    threads: int = 1
    niceness: int = 0
    saves: bool = False
    """It has work to save, so it is asked to stop and never interrupted."""
    renew: Callable[[], list["Job"]] | None = None
    """After a fault, replaces every job that has this same `renew`. Without one, a fault ends the run."""


class Within(Component):
    """The component that `build` makes, built and run inside `context()`."""

    def __init__(
        self, context: Callable[[], AbstractContextManager[None]], build: Callable[..., Component], **handles: Any
    ) -> None:
        self._context = context
        with context():
            self._component = build(**handles)

    def step(self, timeout: float) -> None:
        with self._context():
            self._component.step(timeout)
        self.finished = self._component.finished

    def save(self) -> None:
        with self._context():
            self._component.save()

    def finish(self) -> None:
        with self._context():
            self._component.finish()

    def close(self) -> None:
        self._component.close()


Actors = Mapping[int, tuple["BaseAlgorithm[Any]", int]]
"""For each policy that a worker serves, its algorithm and the seed of its actions."""


def local_rollout(
    actors: Actors, channels: Mapping[int, PolicyChannel], weights: Mapping[int, Weights], emit: Emit, **rollout: Any
) -> Component:
    from asyncrl.workers.inference import Actor, follow

    timer = StageTimer(emit)
    acts = {
        p: Actor(algorithm, *follow(algorithm, "cpu", weights[p]), seed, channels[p].slots, timer, emit).act
        for p, (algorithm, seed) in actors.items()
    }
    return RolloutWorker(channels=channels, inference=LocalInference(acts), timer=timer, emit=emit, **rollout)


def replica(
    actors: Actors,
    channels: Mapping[int, PolicyChannel],
    weights: Mapping[int, SharedArrays],
    emit: Emit,
    **rollout: Any,
) -> Component:
    from asyncrl.workers.inference import Actor
    from asyncrl.workers.learner.hogwild import Replica

    timer, (algorithm, seed), slots, [share] = StageTimer(emit), actors[0], channels[0].slots, rollout["shares"]
    own = Replica(algorithm, len(share.parts[0].agents), weights[0], slots, channels[0].learner, timer)
    inference = LocalInference({0: Actor(algorithm, own.model, own, seed, slots, timer, emit).act})
    return RolloutWorker(
        channels={0: PolicyChannel(slots, own)}, inference=inference, timer=timer, emit=emit, **rollout
    )


def central_rollout(requests: Mapping[int, Queue], answers: Queue, emit: Emit, **rollout: Any) -> Component:
    return RolloutWorker(inference=CentralInference(requests, answers), timer=StageTimer(emit), emit=emit, **rollout)


def central_inference(
    policy: int,
    algorithm: "BaseAlgorithm[Any]",
    action_seed: int,
    slots: Slots,
    weights: Weights,
    requests: Queue,
    answers: list[Queue],
    emit: Emit,
) -> Component:
    from asyncrl.workers.inference import Actor, InferenceWorker, follow

    timer = StageTimer(emit)
    actor = Actor(algorithm, *follow(algorithm, algorithm.config.device, weights), action_seed, slots, timer, emit)
    return InferenceWorker(policy, actor, requests, answers, slots.rollout, timer, emit)
