"""From a plan to jobs: share out the envs and the cores, and allocate what joins the components."""

import itertools
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from typing import Any

from asyncrl import machine
from asyncrl.config.settings import Config
from asyncrl.runner import jobs
from asyncrl.runner.jobs import Job
from asyncrl.runner.plan import Plan
from asyncrl.runs.folder import RunFolder
from asyncrl.seeds import derive_seed
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.queues import Queue
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component
from asyncrl.workers.evaluator import Evaluator
from asyncrl.workers.hogwild import Keeper
from asyncrl.workers.learner import LearnerWorker

# On shared cores, a learner that is behind must get a whole one. Given equal shares, the workers fill their slots
# and then leave a core idle while it catches up.
_YIELDING = 12


def wire(plan: Plan, folder: RunFolder, local_rollout: Callable[..., Component] = jobs.local_rollout) -> list[Job]:
    """The jobs of a run, with the learner first and the rollout workers last."""
    c, algorithm = plan.config, plan.algorithm
    central = c.inference == "central"
    groups_by_worker = _share_envs(c, plan.task.vector_width or 1)
    widths = [len(envs) for groups in groups_by_worker for envs in groups.values()]
    slots = Slots(plan.columns, c.rollout, widths, plan.state_size)
    policy: dict[str, Any] = {"slots": slots}
    policy |= {"shared": SharedArrays(plan.shared)} if algorithm.hogwild else {"weights": Weights(plan.shared)}
    links = [Pipe() for _ in groups_by_worker]
    to_evaluator, to_learner = Pipe() if c.eval_every_steps else (None, None)
    worker_cores, other_cores = share_cores(c, machine.allowed_cores(), machine.usable_cores())
    crowded = c.num_workers + c.learner_threads > machine.usable_cores()
    niceness = _YIELDING if crowded and c.async_rl and not algorithm.hogwild else 0
    # A resumed run must not replay the episodes and action noise of its first start.
    seed = derive_seed(c.seed, "sampling", plan.progress.steps)

    def action_seed(worker: int) -> int:
        return derive_seed(seed, "actions", worker if c.async_rl else 0)  # in lock step, it varies by group

    learner = partial(
        Keeper if algorithm.hogwild else LearnerWorker,
        algorithm,
        plan.task.frame_skip,
        plan.record(folder),
        folder.checkpoints(c.keep_checkpoints),
        folder.replay,
        plan.resume_from,
    )
    handles = policy | {"samplers": [learner_end for learner_end, _ in links], "evaluator": to_evaluator}
    wired = [Job("learner", learner, handles, other_cores, c.learner_threads, saves=True)]
    if to_learner:
        evaluator = partial(Evaluator, c, plan.task, folder.videos)
        wired.append(Job("evaluator", evaluator, {"learner": to_learner}, niceness=niceness))

    queues: list[dict[str, Queue]] = []
    if central:
        requests = Queue(len(widths))
        queues = [{"requests": requests, "answers": Queue(len(groups))} for groups in groups_by_worker]
        answers = [own["answers"] for own, groups in zip(queues, groups_by_worker, strict=True) for _ in groups]
        for i in range(c.policy_workers_per_policy):
            build = partial(jobs.central_inference, algorithm, action_seed(i))
            wired.append(Job(f"inference {i}", build, policy | {"requests": requests, "answers": answers}, other_cores))

    for i, groups in enumerate(groups_by_worker):
        envs = {"task": plan.task, "spaces": algorithm.spaces, "groups": groups, "seed": seed}
        if central:
            build, handles = partial(jobs.central_rollout), {"slots": slots, **queues[i]}
        else:
            build, handles = (
                partial(jobs.replica if algorithm.hogwild else local_rollout, algorithm, action_seed(i)),
                policy,
            )
        build = partial(build, **envs, reward_scale=c.reward_scale, lock_step=not c.async_rl)
        wired.append(Job(f"rollout {i}", build, handles | {"learner": links[i][1]}, worker_cores[i], niceness=niceness))
    return wired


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
