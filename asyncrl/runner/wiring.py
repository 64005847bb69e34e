"""From a plan to jobs: share out the envs and the cores, and allocate what joins the components."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from typing import Any

from asyncrl import machine, plugins
from asyncrl.config.settings import Config
from asyncrl.runner import jobs
from asyncrl.runner.jobs import Job
from asyncrl.runner.plan import Plan
from asyncrl.runs.folder import RunFolder
from asyncrl.seeds import derive_seed
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.bulletin import Bulletin
from asyncrl.shared_mem.queues import make_queue
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component
from asyncrl.workers.evaluator import Evaluator
from asyncrl.workers.hogwild import Keeper
from asyncrl.workers.learner import LearnerWorker

# On shared cores, a learner that is behind must get a whole one. Given equal shares, the workers fill their slots
# and then leave a core idle while it catches up.
_YIELDING = 12


def wire(
    plan: Plan,
    folder: RunFolder,
    bulletin: Bulletin | None = None,
    local_rollout: Callable[..., Component] = jobs.local_rollout,
) -> list[Job]:
    """The jobs of a run, with the learner first and the rollout workers last."""
    c, w = plan.config, _Wiring(plan, folder, bulletin or Bulletin(), local_rollout)
    squads: list[Callable[[int], list[Job]]] = [w.evaluator] if c.eval_every_steps else []
    if c.inference == "central":  # a kill can ruin their queues, so they restart together
        squads.append(w.central_samplers)
    else:
        squads += [partial(w.local_sampler, i) for i in range(c.num_workers)]
    return [w.learner(), *(job for make in squads for job in _Lives(make)())]


class _Lives:
    """Makes some jobs for the first time, and again for each restart."""

    def __init__(self, make: Callable[[int], list[Job]]) -> None:
        self._make, self._lives = make, itertools.count()

    def __call__(self) -> list[Job]:
        return [dataclasses.replace(job, renew=self) for job in self._make(next(self._lives))]


class _Wiring:
    """Holds what outlives a restart: the slots, the weights and both ends of each link to the learner."""

    def __init__(
        self, plan: Plan, folder: RunFolder, bulletin: Bulletin, local_rollout: Callable[..., Component]
    ) -> None:
        c, hogwild = plan.config, plan.algorithm.hogwild
        self._plan, self._config, self._folder, self._bulletin = plan, c, folder, bulletin
        self._with_parts = partial(partial, plugins.with_parts, plugins.parts_of(c.algo, c.encoder))
        self._local_rollout = jobs.replica if hogwild else local_rollout
        self._groups = _share_envs(c, plan.task.vector_width or 1)
        widths = [len(envs) for groups in self._groups for envs in groups.values()]
        self._policy: dict[str, Any] = {"slots": Slots(plan.columns, c.rollout, widths, plan.state_size)}
        self._policy |= {"shared": SharedArrays(plan.shared)} if hogwild else {"weights": Weights(plan.shared)}
        self._links = [Pipe() for _ in self._groups]
        self._evaluation_link: tuple[Any, Any] = Pipe() if c.eval_every_steps else (None, None)
        self._worker_cores, self._other_cores = share_cores(c, machine.allowed_cores(), machine.usable_cores())
        crowded = c.num_workers + c.learner_threads > machine.usable_cores()
        self._niceness = _YIELDING if crowded and c.async_rl and not hogwild else 0

    def learner(self) -> Job:
        plan, folder, c = self._plan, self._folder, self._config
        build = partial(
            Keeper if plan.algorithm.hogwild else LearnerWorker,
            plan.algorithm,
            plan.task.frame_skip,
            plan.record(folder),
            folder.checkpoints(c.keep_checkpoints),
            folder.replay,
            plan.resume_from,
        )
        handles = self._policy | {"samplers": [own for own, _ in self._links], "evaluator": self._evaluation_link[0]}
        return Job("learner", self._with_parts(build), handles, self._other_cores, c.learner_threads, saves=True)

    def evaluator(self, life: int) -> list[Job]:
        build = partial(Evaluator, self._config, self._plan.task, self._folder.videos, life)
        return [
            Job("evaluator", self._with_parts(build), {"learner": self._evaluation_link[1]}, niceness=self._niceness)
        ]

    def local_sampler(self, i: int, life: int) -> list[Job]:
        build = partial(self._local_rollout, self._plan.algorithm, self._action_seed(i, life))
        return [self._rollout(i, life, self._with_parts(build), self._policy)]

    def central_samplers(self, life: int) -> list[Job]:
        requests = make_queue(sum(map(len, self._groups)))
        own = [make_queue(len(groups)) for groups in self._groups]
        answers = [queue for queue, groups in zip(own, self._groups, strict=True) for _ in groups]
        handles, wired = self._policy | {"requests": requests, "answers": answers}, []
        for i in range(self._config.policy_workers_per_policy):
            build = partial(jobs.central_inference, self._plan.algorithm, self._action_seed(i, life))
            wired.append(Job(f"inference {i}", self._with_parts(build), handles, self._other_cores))
        for i, queue in enumerate(own):
            handles = {"slots": self._policy["slots"], "requests": requests, "answers": queue}
            wired.append(self._rollout(i, life, jobs.central_rollout, handles))
        return wired

    def _rollout(self, i: int, life: int, build: Callable[..., Component], handles: dict[str, Any]) -> Job:
        plan, c = self._plan, self._config
        envs = {"task": plan.task, "spaces": plan.algorithm.spaces, "groups": self._groups[i], "seed": self._seed(life)}
        build = partial(build, **envs, reward_scale=c.reward_scale, lock_step=not c.async_rl)
        handles = handles | {"learner": self._links[i][1], "bulletin": self._bulletin}
        return Job(f"rollout {i}", build, handles, self._worker_cores[i], niceness=self._niceness)

    def _seed(self, life: int) -> int:
        """Neither a resume nor a restart may replay the episodes and action noise of the first start."""
        seed = derive_seed(self._config.seed, "sampling", self._plan.progress.steps)
        return derive_seed(seed, "restart", life) if life else seed

    def _action_seed(self, worker: int, life: int) -> int:
        # In lock step, it varies by group.
        return derive_seed(self._seed(life), "actions", worker if self._config.async_rl else 0)


def _share_envs(config: Config, width: int) -> list[dict[int, range]]:
    """For each worker, the ids of its groups and the indices of their envs. A vector env of `width` stays whole."""
    ids, most_groups = itertools.count(), 2 if config.inference == "central" else 1
    return [
        {next(ids): range(g.start * width, g.stop * width) for g in share_out(own, min(most_groups, len(own)))}
        for own in share_out(range(config.num_envs // width), config.num_workers)
    ]


def share_out(items: range, parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by at most 1."""
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def share_cores(config: Config, allowed: list[int], usable: int) -> tuple[list[list[int] | None], list[int] | None]:
    """The cores of each rollout worker, and those of the other processes. None leaves it to the scheduler.

    A worker and its engines hand over to each other on every step, which is much faster on one core.
    """
    # Under a quota the cores are shared with strangers, who would all pick the first ones too.
    if not config.set_workers_cpu_affinity or usable < len(allowed):
        return [None] * config.num_workers, None
    spare = allowed[config.num_workers :]
    needed = config.learner_threads + (config.policy_workers_per_policy if config.inference == "central" else 0)
    return [[allowed[i % len(allowed)]] for i in range(config.num_workers)], spare if len(spare) >= needed else None
