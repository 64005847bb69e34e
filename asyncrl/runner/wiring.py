"""From a plan to jobs, and the shared memory, queues and sockets that join them."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from typing import Any

from asyncrl.config.resolve import for_policy, with_preset
from asyncrl.core import plugins
from asyncrl.core.seeds import derive_seed
from asyncrl.envs.policy_mapping import EnvShard, agent_counts
from asyncrl.learners.pbt import mutable_settings
from asyncrl.runner import jobs
from asyncrl.runner.cuda_modes import cuda_modes, needs_cuda_modes
from asyncrl.runner.jobs import Job, Within
from asyncrl.runner.placement import assign_cores, pins_workers, shard_envs, worker_niceness
from asyncrl.runner.plan import Plan
from asyncrl.runner.policy_plan import PolicyPlan
from asyncrl.runs.checkpoints import NoCheckpoints
from asyncrl.runs.folder import RunFolder
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.shared_mem.queues import make_queue
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.system import machine
from asyncrl.system.core_claims import CoreClaim
from asyncrl.system.thread_count import ThreadCount
from asyncrl.workers.component import Component
from asyncrl.workers.evaluator import Evaluator
from asyncrl.workers.learner.hogwild import Keeper
from asyncrl.workers.learner.pbt import SearchSpace, make_board
from asyncrl.workers.learner.population import EvolvingMember, Member
from asyncrl.workers.learner.rank_learner import RankLearner
from asyncrl.workers.learner.worker import LearnerWorker
from asyncrl.workers.opponent_pool import OpponentPool
from asyncrl.workers.rollout import PolicyChannel


def wire(
    plan: Plan,
    folder: RunFolder,
    broadcast: Broadcast | None = None,
    local_rollout: Callable[..., Component] = jobs.local_rollout,
) -> list[Job]:
    """The jobs of a run, with the learners first and the rollout workers last."""
    c, w = plan.config, _Wiring(plan, folder, broadcast or Broadcast(), local_rollout)
    policies = range(c.num_policies)
    squads: list[Callable[[int], list[Job]]] = [partial(w.evaluator, p) for p in policies if c.eval_every_steps]
    if c.inference == "central":  # a kill can ruin their queues, so they restart together
        squads.append(w.central_samplers)
    else:
        squads += [partial(w.local_sampler, i) for i in range(c.num_workers)]
    lasting = [*map(w.learner, policies), *([w.pool()] if c.self_play == "pool" else [])]
    return [*lasting, *(job for make in squads for job in _Lives(make)())]


class _Lives:
    """Makes some jobs for the first time, and again for each restart."""

    def __init__(self, make: Callable[[int], list[Job]]) -> None:
        self._make, self._lives = make, itertools.count()

    def __call__(self) -> list[Job]:
        return [dataclasses.replace(job, renew=self) for job in self._make(next(self._lives))]


class _Policy:
    """What outlives a restart, for one policy: its slots, its weights and both ends of each link to its learner."""

    def __init__(self, number: int, plan: PolicyPlan, shares: list[list[EnvShard]]) -> None:
        c, self.algorithm = plan.algorithm.config, plan.algorithm
        parts = [(i, part) for i, own in enumerate(shares) for x in own for part in x.parts if part.policy == number]
        self.workers = [i for i, _ in parts]
        """Of each of its groups."""
        self.slots = Slots(plan.fields, c.rollout, [len(part.agents) for _, part in parts], plan.state_size)
        self.weights = SharedArrays(plan.shared) if plan.algorithm.hogwild else Weights(plan.shared)
        self.shaping = Broadcast() if c.with_pbt else None
        self.links = {i: Pipe() for i in dict.fromkeys(self.workers)}
        self.evaluation_link: tuple[Any, Any] = Pipe() if c.eval_every_steps else (None, None)

    def learners_ends(self) -> dict[str, Any]:
        weights = {"shared" if self.algorithm.hogwild else "weights": self.weights}
        return {"slots": self.slots, "samplers": [own for own, _ in self.links.values()], **weights}

    def channel(self, worker: int) -> PolicyChannel:
        return PolicyChannel(self.slots, self.links[worker][1], self.shaping)


class _Wiring:
    def __init__(
        self, plan: Plan, folder: RunFolder, broadcast: Broadcast, local_rollout: Callable[..., Component]
    ) -> None:
        c, hogwild = plan.config, plan.first.algorithm.hogwild
        self._plan, self._config, self._folder, self._broadcast = plan, c, folder, broadcast
        self._with_parts = partial(partial, plugins.with_parts, plugins.parts_of(c.algo, c.encoder))
        self._local_rollout = jobs.replica if hogwild else local_rollout
        self._shares = shard_envs(
            c, plan.agent_policies, plan.env_spec.vector_width or 1, c.num_envs * (plan.rank.index if plan.rank else 0)
        )
        plans = [*plan.policies, *([_past_of(plan)] if c.self_play == "pool" else [])]
        self._policies = [_Policy(number, own, self._shares) for number, own in enumerate(plans)]
        self._board = make_board(c.num_policies) if c.with_pbt else None
        allowed, usable = machine.allowed_cores(), machine.usable_cores()
        self._claim = CoreClaim(allowed, c.num_workers if pins_workers(c, allowed, usable) else 0)
        claimed_first = self._claim.cores + [core for core in allowed if core not in self._claim.cores]
        self._worker_cores, self._other_cores = assign_cores(c, claimed_first, usable)
        self._niceness = worker_niceness(c, usable)

    def learner(self, number: int) -> Job:
        plan, c, policy, own = self._plan, self._config, self._policies[number], self._folder.of_policy(number)
        handles = policy.learners_ends() | {"evaluator": policy.evaluation_link[0]}
        kind: Callable[..., Component] = Keeper if policy.algorithm.hogwild else LearnerWorker
        if plan.rank:
            kind = partial(RankLearner, rank=plan.rank)
        elif c.with_pbt:
            kind = partial(EvolvingMember, shares_games=bool(plan.env_spec.agents), genes=self._genes())
            handles |= {"board": self._board, "shaping": policy.shaping}
        elif c.num_policies > 1:
            kind = partial(Member, shares_games=bool(plan.env_spec.agents))
        checkpoints = own.checkpoints(c.keep_checkpoints) if plan.writes else NoCheckpoints(own.checkpoints().folder)
        files = plan.record(self._folder), checkpoints, own.replay, plan.policies[number].resume_from
        build = self._on_device(partial(kind, policy.algorithm, number, plan.env_spec.frame_skip, *files))
        if c.learner_threads > 1 and c.async_rl and not c.serial_mode:  # the count can change how sums are rounded
            build = partial(Within, ThreadCount(c.learner_threads).adapting, build)
        return Job(self._name("learner", number), build, handles, self._other_cores, c.learner_threads, saves=True)

    def pool(self) -> Job:
        past = self._policies[-1]
        build = partial(OpponentPool, past.algorithm, self._folder.checkpoints(), self._plan.first.resume_from)
        return Job("pool", self._with_parts(build), past.learners_ends(), self._other_cores)

    def evaluator(self, number: int, life: int) -> list[Job]:
        plan, c = self._plan, self._config
        # Its env's index follows those of the training envs, since an env may take a port or a folder from it.
        index = c.num_envs * (plan.rank.count if plan.rank else 1) // (plan.env_spec.vector_width or 1) + number
        build = self._with_parts(partial(Evaluator, c, plan.env_spec, self._folder, index, life))
        handles = {"learner": self._policies[number].evaluation_link[1]}
        return [Job(self._name("evaluator", number), build, handles)]

    def local_sampler(self, i: int, life: int) -> list[Job]:
        served = self._served_by(i)
        actors = {p: (own.algorithm, self._action_seed(p, i, life)) for p, own in served.items()}
        handles = {"weights": {p: own.weights for p, own in served.items()}}
        return [self._rollout(i, life, self._with_parts(partial(self._local_rollout, actors)), handles)]

    def central_samplers(self, life: int) -> list[Job]:
        requests = [make_queue(len(own.workers)) for own in self._policies]
        answers, wired = [make_queue(sum(len(share.parts) for share in own)) for own in self._shares], []
        for (p, own), i in itertools.product(enumerate(self._policies), range(self._config.policy_workers_per_policy)):
            build = self._on_device(partial(jobs.central_inference, p, own.algorithm, self._action_seed(p, i, life)))
            queues = {"requests": requests[p], "answers": [answers[worker] for worker in own.workers]}
            handles = {"slots": own.slots, "weights": own.weights, **queues}
            wired.append(Job(self._name(f"inference {i}", p), build, handles, self._other_cores))
        for i, queue in enumerate(answers):
            queues = {"requests": {p: requests[p] for p in self._served_by(i)}, "answers": queue}
            wired.append(self._rollout(i, life, jobs.central_rollout, queues))
        return wired

    def _rollout(self, i: int, life: int, build: Callable[..., Component], handles: dict[str, Any]) -> Job:
        c, served = self._config, self._served_by(i)
        spaces = {p: own.algorithm.spaces for p, own in served.items()}
        envs = {"env_spec": self._plan.env_spec, "spaces": spaces, "shares": self._shares[i], "seed": self._seed(life)}
        build = partial(build, **envs, reward_scale=c.reward_scale, synchronous=not c.async_rl)
        handles = handles | {"channels": {p: own.channel(i) for p, own in served.items()}, "broadcast": self._broadcast}
        return Job(f"rollout {i}", build, handles, self._worker_cores[i], niceness=self._niceness[i])

    def _on_device(self, build: Callable[..., Component]) -> Callable[..., Component]:
        """For a component that uses the run's device."""
        if needs_cuda_modes(self._config):
            build = partial(Within, partial(cuda_modes, self._config), build)
        return self._with_parts(build)

    def _served_by(self, worker: int) -> dict[int, _Policy]:
        return {p: own for p, own in enumerate(self._policies) if worker in own.links}

    def _name(self, job: str, policy: int) -> str:
        if policy == self._config.num_policies:
            return f"{job} of the pool"
        return job + f" of policy {policy}" * (self._config.num_policies > 1)

    def _genes(self) -> SearchSpace:
        plan, c = self._plan, self._config
        usual = with_preset({name: getattr(c, name) for name in ("algo", "preset", "use_rnn")}, plan.kind)
        folders = [self._folder.of_policy(p).checkpoints() for p in range(c.num_policies)]
        settings = {name: usual[name] for name in mutable_settings(c)}
        return SearchSpace(settings, plan.shaping, folders)

    def _seed(self, life: int) -> int:
        """Neither a resume nor a restart may replay the episodes and action noise of the first start."""
        seed = derive_seed(self._config.seed, "sampling", sum(own.progress.steps for own in self._plan.policies))
        return derive_seed(seed, "restart", life) if life else seed

    def _action_seed(self, policy: int, worker: int, life: int) -> int:
        # In lock step, it varies by group.
        seed = derive_seed(self._seed(life), "actions", worker if self._config.async_rl else 0)
        return derive_seed(seed, "policy", policy) if policy else seed


def _past_of(plan: Plan) -> PolicyPlan:
    """The pool acts as the policy does, in seats of its own."""
    live = plan.first.algorithm
    algorithm = type(live)(for_policy(plan.config, 0, agent_counts(plan.agent_policies)[1]), live.spaces)
    return dataclasses.replace(plan.first, algorithm=algorithm)
