"""Sharing out the envs and the cores among the workers."""

import itertools
from collections import Counter

from asyncrl.config.settings import Config
from asyncrl.envs.policy_mapping import AgentPolicies, EnvShard, PolicyGroup, agent_counts

# On shared cores, a learner that is behind must get a whole one. Given equal shares, the workers fill their slots
# and then leave a core idle while it catches up.
_YIELDING = 12


def shard_envs(
    config: Config, agent_policies: list[AgentPolicies], width: int, first_index: int = 0
) -> list[list[EnvShard]]:
    """For each worker, its groups. A vector env of `width` stays whole. `first_index` is that of the first env."""
    groups, columns = Counter[int](), Counter[int]()
    most_groups, pool = 2 if config.inference == "central" else 1, 1 if config.self_play == "pool" else None

    def share(envs: list[int]) -> EnvShard:
        tables, parts = tuple(agent_policies[env] for env in envs), []
        for policy, count in sorted(agent_counts(list(tables)).items()):
            parts.append(PolicyGroup(policy, groups[policy], range(columns[policy], columns[policy] + count)))
            groups[policy], columns[policy] = groups[policy] + 1, columns[policy] + count
        return EnvShard(range(first_index + envs[0], first_index + envs[-1] + 1), tuple(parts), tables, pool)

    def sole_policy(env: int) -> int | None:
        """A group of envs with one agent each has one policy."""
        return agent_policies[env][0] if len(agent_policies[env]) == 1 else None

    return [
        [
            share(list(envs))
            for group in split_evenly(own, min(most_groups, len(own)))
            for _, envs in itertools.groupby(range(group.start * width, group.stop * width), sole_policy)
        ]
        for own in split_evenly(range(config.num_envs // width), config.num_workers)
    ]


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by at most 1."""
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def pins_workers(config: Config, allowed: list[int], usable: int) -> bool:
    """A worker and its engines hand over to each other on every step, which is much faster on one core."""
    # Under a quota the cores are shared with other containers, whose claims cannot be seen from this one.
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
    """Only the workers on the cores that the learners need give way to them.

    A low priority gives way to every other program too, and cannot be raised again. So the workers on the first core
    never have one.
    """
    # Far more workers than cores are there because their envs wait, and at a low priority they would wake late.
    if not config.async_rl or config.spec.hogwild or config.num_workers > 2 * cores:
        return [0] * config.num_workers
    unshared = max(cores - config.num_policies * config.learner_threads, 1)
    return [0 if i % cores < unshared else _YIELDING for i in range(config.num_workers)]
