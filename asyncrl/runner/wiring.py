"""From a plan to jobs, and the shared memory, queues and sockets that connect them."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from typing import Any

from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.resolve import for_policy
from asyncrl.core import plugins
from asyncrl.core.seeds import derive_seed
from asyncrl.envs.policy_mapping import EnvShard, agent_counts
from asyncrl.learners.pbt import mutable_settings
from asyncrl.runner.cuda_modes import cuda_modes, needs_cuda_modes
from asyncrl.runner.jobs import ContextFactory, Job, ProcessOptions
from asyncrl.runner.placement import assign_cores, pins_workers, shard_envs, worker_niceness
from asyncrl.runner.plan import Plan, evaluation_envs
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
from asyncrl.workers.evaluator import EvaluatorSpec
from asyncrl.workers.inference import (
    InferenceHandles,
    InferenceSpec,
    LocalRolloutHandles,
    LocalRolloutSpec,
    PolicyRunnerSpec,
)
from asyncrl.workers.learner.hogwild import HogwildRolloutSpec
from asyncrl.workers.learner.job import LearnerHandles, LearnerSpec
from asyncrl.workers.learner.pbt import PbtHandles, SearchSpace, make_shared_scores
from asyncrl.workers.opponent_pool import PoolSpec
from asyncrl.workers.receiver import SlotLinks
from asyncrl.workers.rollout import CentralRolloutHandles, CentralRolloutSpec, PolicyChannel, SamplingSpec
from asyncrl.workers.tensor_sampler import TensorSampling

Jobs = list[Job[Any]]


def wire(
    plan: Plan,
    folder: RunFolder,
    broadcast: Broadcast | None = None,
    local_rollout: type[LocalRolloutSpec] = LocalRolloutSpec,
) -> Jobs:
    """The jobs of a run, with the learners first and the rollout workers last."""
    c, wiring = plan.config, _Wiring(plan, folder, broadcast or Broadcast(), local_rollout)
    jobs: Jobs = [wiring.learner(policy) for policy in range(c.num_policies)]
    if c.self_play == "pool":
        jobs.append(wiring.pool())
    if c.eval_every_steps:
        for policy in range(c.num_policies):
            jobs += _RestartGroup(partial(wiring.evaluator, policy))()
    if plan.env_spec.tensor_env:  # the learner steps it
        return jobs
    if c.inference == "central":  # a kill can corrupt their queues, so they restart together
        jobs += _RestartGroup(wiring.central_sampling)()
    else:
        for worker in range(c.num_workers):
            jobs += _RestartGroup(partial(wiring.local_sampling, worker))()
    return jobs


class _RestartGroup:
    """Makes jobs that restart together. `make` gets the number of restarts so far."""

    def __init__(self, make: Callable[[int], Jobs]) -> None:
        self._make, self._restarts = make, itertools.count()

    def __call__(self) -> Jobs:
        return [dataclasses.replace(job, restart=self) for job in self._make(next(self._restarts))]


class _PolicyResources:
    """One policy's slots, weights and both ends of each link to its learner. These outlive a restart."""

    def __init__(self, policy: int, plan: PolicyPlan, shards: list[list[EnvShard]]) -> None:
        c, self.algorithm = plan.algorithm.config, plan.algorithm
        groups = [
            (worker, group)
            for worker, worker_shards in enumerate(shards)
            for shard in worker_shards
            for group in shard.groups
            if group.policy == policy
        ]
        self.worker_of_group = [worker for worker, _ in groups]
        self.slots = Slots(plan.fields, c.rollout, [len(group.agents) for _, group in groups], plan.state_size)
        self.weights = SharedArrays(plan.weights_layout) if plan.algorithm.hogwild else Weights(plan.weights_layout)
        self.shaping = Broadcast() if c.with_pbt else None
        self.links = {worker: Pipe() for worker in dict.fromkeys(self.worker_of_group)}

    def learner_handles(self, evaluator: Any = None, pbt_scores: SharedArrays | None = None) -> LearnerHandles:
        pbt = PbtHandles(pbt_scores, self.shaping) if pbt_scores and self.shaping else None
        links = [learner_end for learner_end, _ in self.links.values()]
        return LearnerHandles(SlotLinks(self.slots, links), self.weights, evaluator, pbt)

    def channel(self, worker: int) -> PolicyChannel:
        return PolicyChannel(self.slots, self.links[worker][1], self.shaping)


class _Wiring:
    def __init__(
        self, plan: Plan, folder: RunFolder, broadcast: Broadcast, local_rollout: type[LocalRolloutSpec]
    ) -> None:
        c = plan.config
        self._plan, self._config, self._folder, self._broadcast = plan, c, folder, broadcast
        self._user_factories = plugins.factories_of(vars(c))
        self._device_contexts: list[ContextFactory] = [partial(cuda_modes, c)] if needs_cuda_modes(c) else []
        self._local_rollout = HogwildRolloutSpec if plan.first.algorithm.hogwild else local_rollout
        first_env = c.num_envs * plan.rank.index if plan.rank else 0
        if not plan.env_spec.tensor_env:
            self._shards = shard_envs(c, plan.agent_policies, plan.env_spec.vector_width or 1, first_env)
            plans = [*plan.policies, _pool_plan(plan)] if c.self_play == "pool" else plan.policies
            self._policies = [_PolicyResources(policy, each, self._shards) for policy, each in enumerate(plans)]
        self._evaluation_links: list[Any] = [Pipe() if c.eval_every_steps else (None, None) for _ in plan.policies]
        self._pbt_scores = make_shared_scores(c.num_policies) if c.with_pbt else None
        allowed, usable = machine.allowed_cores(), machine.usable_cores()
        self._claim = CoreClaim(allowed, c.num_workers if pins_workers(c, allowed, usable) else 0)
        claimed_first = self._claim.cores + [core for core in allowed if core not in self._claim.cores]
        worker_cores, self._other_cores = assign_cores(c, claimed_first, usable)
        self._rollout_processes = [
            ProcessOptions(cores, niceness=niceness)
            for cores, niceness in zip(worker_cores, worker_niceness(c, usable), strict=True)
        ]

    def learner(self, policy: int) -> Job[LearnerHandles]:
        plan, c, folder = self._plan, self._config, self._folder.of_policy(policy)
        checkpoints = folder.checkpoints(c.keep_checkpoints)
        spec = LearnerSpec(
            algorithm=plan.policies[policy].algorithm,
            policy=policy,
            frame_skip=plan.env_spec.frame_skip,
            record=plan.record(self._folder),
            checkpoints=checkpoints if plan.writes_files else NoCheckpoints(checkpoints.folder),
            replay_folder=folder.replay,
            resume_from=plan.policies[policy].resume_from,
            rank=plan.rank,
            shares_games=c.num_policies > 1 and bool(plan.env_spec.agents),
            search_space=self._search_space() if c.with_pbt else None,
        )
        contexts = list(self._device_contexts)
        if c.learner_threads > 1 and c.async_rl and not c.serial_mode:  # the count can change how sums are rounded
            contexts.append(ThreadCount(c.learner_threads).adapting)
        if plan.env_spec.tensor_env:
            sampling = TensorSampling(plan.env_spec, self._seed(0), self._broadcast)
            handles = LearnerHandles(sampling, None, self._evaluation_links[policy][0])
        else:
            handles = self._policies[policy].learner_handles(self._evaluation_links[policy][0], self._pbt_scores)
        process = ProcessOptions(self._other_cores, c.learner_threads, saves=True)
        return Job(self._name("learner", policy), spec, handles, process, self._user_factories, contexts)

    def pool(self) -> Job[LearnerHandles]:
        pool = self._policies[-1]
        spec = PoolSpec(pool.algorithm, self._folder.checkpoints(), self._plan.first.resume_from)
        return Job("pool", spec, pool.learner_handles(), ProcessOptions(self._other_cores), self._user_factories)

    def evaluator(self, policy: int, restarts: int) -> Jobs:
        plan, c = self._plan, self._config
        # An env may derive a port from its index. So these follow the training envs', and the policies' interleave.
        first = c.num_envs * (plan.rank.count if plan.rank else 1) // (plan.env_spec.vector_width or 1) + policy
        count = evaluation_envs(c)
        env_indices = range(first, first + count * c.num_policies, c.num_policies)
        spec = EvaluatorSpec(c, plan.eval_env_spec, self._folder, env_indices, restarted=restarts > 0)
        link = self._evaluation_links[policy][1]
        return [Job(self._name("evaluator", policy), spec, link, user_factories=self._user_factories)]

    def local_sampling(self, worker: int, restarts: int) -> Jobs:
        served = self._served_by(worker)
        actors = {policy: self._actor(policy, worker, restarts) for policy in served}
        spec = self._local_rollout(self._sampling(worker, restarts), actors)
        weights = {policy: resources.weights for policy, resources in served.items()}
        handles = LocalRolloutHandles(self._channels(worker), self._broadcast, weights)
        return [Job(f"rollout {worker}", spec, handles, self._rollout_processes[worker], self._user_factories)]

    def central_sampling(self, restarts: int) -> Jobs:
        requests = [make_queue(len(resources.worker_of_group)) for resources in self._policies]
        responses = [make_queue(sum(len(shard.groups) for shard in shards)) for shards in self._shards]
        jobs: Jobs = []
        for policy, resources in enumerate(self._policies):
            responses_by_group = [responses[worker] for worker in resources.worker_of_group]
            assert isinstance(resources.weights, Weights)
            handles = InferenceHandles(resources.slots, resources.weights, requests[policy], responses_by_group)
            process = ProcessOptions(self._other_cores)
            for i in range(self._config.policy_workers_per_policy):
                name = self._name(f"inference {i}", policy)
                spec = InferenceSpec(policy, self._actor(policy, i, restarts))
                jobs.append(Job(name, spec, handles, process, self._user_factories, self._device_contexts))
        for worker, process in enumerate(self._rollout_processes):
            worker_requests = {policy: requests[policy] for policy in self._served_by(worker)}
            queues = CentralRolloutHandles(self._channels(worker), self._broadcast, worker_requests, responses[worker])
            jobs.append(Job(f"rollout {worker}", CentralRolloutSpec(self._sampling(worker, restarts)), queues, process))
        return jobs

    def _sampling(self, worker: int, restarts: int) -> SamplingSpec:
        return SamplingSpec(
            env_spec=self._plan.env_spec,
            spaces={policy: resources.algorithm.spaces for policy, resources in self._served_by(worker).items()},
            shards=self._shards[worker],
            seed=self._seed(restarts),
            reward_scale=self._config.reward_scale,
            synchronous=not self._config.async_rl,
        )

    def _actor(self, policy: int, worker: int, restarts: int) -> PolicyRunnerSpec:
        # In a synchronous run the seed must not depend on the worker. There, `PolicyRunner` varies it by group.
        seed = derive_seed(self._seed(restarts), "actions", worker if self._config.async_rl else 0)
        return PolicyRunnerSpec(
            self._policies[policy].algorithm, derive_seed(seed, "policy", policy) if policy else seed
        )

    def _served_by(self, worker: int) -> dict[int, _PolicyResources]:
        return {policy: resources for policy, resources in enumerate(self._policies) if worker in resources.links}

    def _channels(self, worker: int) -> dict[int, PolicyChannel]:
        return {policy: resources.channel(worker) for policy, resources in self._served_by(worker).items()}

    def _name(self, job: str, policy: int) -> str:
        if policy == self._config.num_policies:
            return f"{job} of the pool"
        return f"{job} of policy {policy}" if self._config.num_policies > 1 else job

    def _search_space(self) -> SearchSpace:
        plan, c = self._plan, self._config
        chosen = {"algo": c.algo, "preset": c.preset, "use_rnn": c.use_rnn, "reward_info": c.reward_info}
        defaults = ResolvedSettings(chosen, plan.env_family, guided=bool(plan.env_spec.optional_info))
        checkpoints = [self._folder.of_policy(policy).checkpoints() for policy in range(c.num_policies)]
        return SearchSpace({name: defaults[name] for name in mutable_settings(c)}, plan.shaping, checkpoints)

    def _seed(self, restarts: int) -> int:
        """Neither a resume nor a restart may repeat the episodes and action noise of the first start."""
        seed = derive_seed(self._config.seed, "sampling", sum(each.progress.steps for each in self._plan.policies))
        return derive_seed(seed, "restart", restarts) if restarts else seed


def _pool_plan(plan: Plan) -> PolicyPlan:
    """The opponent pool acts as the policy does, for the agents that are mapped to it."""
    live = plan.first.algorithm
    algorithm = type(live)(for_policy(plan.config, 0, agent_counts(plan.agent_policies)[1]), live.spaces)
    return dataclasses.replace(plan.first, algorithm=algorithm)
