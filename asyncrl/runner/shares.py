"""Sharing out the envs and the cores among the workers."""

import itertools
from collections import Counter

from asyncrl.config.settings import Config
from asyncrl.envs.seating import Part, Seats, Share, column_counts


def share_envs(config: Config, seats: list[Seats], width: int, first_index: int = 0) -> list[list[Share]]:
    """For each worker, its groups. A vector env of `width` stays whole. `first_index` is that of the first env."""
    groups, columns = Counter[int](), Counter[int]()
    most_groups, pool = 2 if config.inference == "central" else 1, 1 if config.self_play == "pool" else None

    def share(envs: list[int]) -> Share:
        tables, parts = tuple(seats[env] for env in envs), []
        for policy, count in sorted(column_counts(list(tables)).items()):
            parts.append(Part(policy, groups[policy], range(columns[policy], columns[policy] + count)))
            groups[policy], columns[policy] = groups[policy] + 1, columns[policy] + count
        return Share(range(first_index + envs[0], first_index + envs[-1] + 1), tuple(parts), tables, pool)

    def sole_policy(env: int) -> int | None:
        """A group of envs with one agent each has one policy."""
        return seats[env][0] if len(seats[env]) == 1 else None

    return [
        [
            share(list(envs))
            for group in share_out(own, min(most_groups, len(own)))
            for _, envs in itertools.groupby(range(group.start * width, group.stop * width), sole_policy)
        ]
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
    needed *= config.num_policies
    return [[allowed[i % len(allowed)]] for i in range(config.num_workers)], spare if len(spare) >= needed else None
