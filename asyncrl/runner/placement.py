"""Assigning envs and cores to the workers."""

import itertools
from collections import Counter

from asyncrl.config.settings import Config
from asyncrl.envs.policy_mapping import AgentPolicies, EnvShard, PolicyAgents, agent_counts

# On shared cores, a learner that is behind must get a whole core. At equal priority, the workers fill their slots
# and then leave a core idle while the learner catches up.
_LOW_PRIORITY = 12


def shard_envs(
    config: Config, agent_policies: list[AgentPolicies], width: int, first_index: int = 0
) -> list[list[EnvShard]]:
    """Each worker's shards. A vector env of `width` envs is never split. Env indices start at `first_index`."""
    groups, agents = Counter[int](), Counter[int]()
    max_groups, pool = 2 if config.inference == "central" else 1, 1 if config.self_play == "pool" else None

    def make_shard(envs: list[int]) -> EnvShard:
        mappings, policy_groups = tuple(agent_policies[env] for env in envs), []
        for policy, count in sorted(agent_counts(list(mappings)).items()):
            policy_groups.append(PolicyAgents(policy, groups[policy], range(agents[policy], agents[policy] + count)))
            groups[policy], agents[policy] = groups[policy] + 1, agents[policy] + count
        return EnvShard(range(first_index + envs[0], first_index + envs[-1] + 1), tuple(policy_groups), mappings, pool)

    def sole_policy(env: int) -> int | None:
        """A group of envs with one agent each has one policy."""
        return agent_policies[env][0] if len(agent_policies[env]) == 1 else None

    return [
        [
            make_shard(list(envs))
            for group in split_evenly(worker_envs, min(max_groups, len(worker_envs)))
            for _, envs in itertools.groupby(range(group.start * width, group.stop * width), sole_policy)
        ]
        for worker_envs in split_evenly(range(config.num_envs // width), config.num_workers)
    ]


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive ranges whose sizes differ by at most 1."""
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def pins_workers(config: Config, allowed: list[int], usable: int) -> bool:
    """A worker and its engines take turns on every step, which is much faster on one core."""
    # Under a quota the cores are shared with other containers, whose claims are not visible in this one.
    return config.set_workers_cpu_affinity and not config.serial_mode and usable >= len(allowed)


def assign_cores(config: Config, allowed: list[int], usable: int) -> tuple[list[list[int] | None], list[int] | None]:
    """The cores of each rollout worker, and those of the other processes. None leaves it to the scheduler.

    The workers take the first of `allowed`.
    """
    if not pins_workers(config, allowed, usable):
        return [None] * config.num_workers, None
    spare = allowed[config.num_workers :]
    needed = config.learner_threads + (config.policy_workers_per_policy if config.inference == "central" else 0)
    needed *= config.num_policies
    return [[allowed[i % len(allowed)]] for i in range(config.num_workers)], spare if len(spare) >= needed else None


def worker_niceness(config: Config, cores: int) -> list[int]:
    """Each worker's niceness. Only workers on the cores that the learners need get a low priority.

    A low priority yields to every other program too, and cannot be raised again. So the workers on the first core
    always keep their priority.
    """
    # Far more workers than cores means that the envs mostly wait, and at a low priority they would wake late.
    if not config.async_rl or config.spec.hogwild or config.num_workers > 2 * cores:
        return [0] * config.num_workers
    unshared = max(cores - config.num_policies * config.learner_threads, 1)
    return [0 if i % cores < unshared else _LOW_PRIORITY for i in range(config.num_workers)]
