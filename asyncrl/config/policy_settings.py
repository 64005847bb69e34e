"""The settings for several agents and policies, and the rules between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import AUTO, parse_int, parse_json, setting

_MAX_POLICIES, _DEFAULT_POPULATION = 256, 4


def _parse_policy_mapping(value: Any) -> dict[str, int]:
    example = '{"hunter_*": 0, "prey": 1}'
    try:
        mapping = {str(agent): parse_int(policy) for agent, policy in parse_json(value, example).items()}
    except (AttributeError, ValueError):
        raise ValueError(f"must map agents to the numbers of policies, such as '{example}'.") from None
    if set(mapping.values()) != set(range(len(set(mapping.values())))):
        raise ValueError("must number its policies from 0, and leave none out.")
    return mapping


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    """Several agents and policies"""

    num_policies: int = setting(
        AUTO,
        f"Number of policies to train. auto is the number in policy_mapping, or {_DEFAULT_POPULATION} if with_pbt is "
        "on, else 1.",
        low=1,
        high=_MAX_POLICIES,
    )
    policy_mapping: dict[str, int] = setting(
        {},
        "Maps agent names to policy indices, as JSON. A name may contain the wildcards * and ?.",
        parse=_parse_policy_mapping,
    )
    pbt_mix_policies_in_one_env: bool = setting(
        True,
        "With several policies and no policy_mapping, mix the policies in each env. If off, each env has one policy.",
    )
    self_play: str = setting(
        "current",
        "The opponents of a single shared policy: its current version, or also a pool of its past versions.",
        choices=("current", "pool"),
    )
    pool_share: float = setting(
        0.5, "Fraction of the envs in which the policy plays against the opponent pool.", low=1e-6, high=1
    )
    pool_size: int = setting(20, "Number of recent policy versions that the opponent pool keeps.", low=1)
    pool_every_steps: int = setting(
        50_000, "Steps between additions of the current policy to the opponent pool.", low=1
    )


@dataclass(frozen=True, kw_only=True)
class PbtSettings:
    """Population-based training"""

    with_pbt: bool = setting(
        False,
        "Use population-based training (PBT): weak policies copy strong ones, and hyperparameters and reward shaping "
        "mutate.",
    )
    pbt_period_env_steps: int | None = setting(
        None, "Frames per policy between PBT rounds. By default, a fortieth of the run, and at most 5M.", low=1
    )
    pbt_start_mutation: int = setting(0, "Frames per policy before the first PBT round.", low=0)
    pbt_replace_fraction: float = setting(
        0.3,
        "Fraction of the population at each end of the PBT ranking: the top is kept, and the bottom copies from it.",
        low=1e-6,
        high=0.5,
    )
    pbt_replace_reward_gap: float = setting(
        0.1, "PBT copies a donor only if the donor leads by more than this fraction of its score.", low=0
    )
    pbt_mutation_rate: float = setting(0.15, "Probability that PBT mutates each hyperparameter.", low=0, high=1)
    pbt_perturb_min: float = setting(
        1.1, "Smallest factor by which a PBT mutation multiplies or divides a hyperparameter.", low=1
    )
    pbt_perturb_max: float = setting(
        1.5, "Largest factor by which a PBT mutation multiplies or divides a hyperparameter.", low=1
    )
    pbt_reset_rate: float = setting(
        0.2, "Probability that a PBT mutation restores the default instead of perturbing the value.", low=0, high=1
    )
    pbt_optimize_gamma: bool = setting(False, "Let PBT also mutate an actor-critic's gamma.")


def default_policy_count(s: Mapping[str, Any]) -> int:
    return len(set(s["policy_mapping"].values())) or (_DEFAULT_POPULATION if s["with_pbt"] else 1)


def policy_problems(s: Mapping[str, Any], several_agents: bool, hogwild: bool) -> Iterator[str]:
    count, mapped, pool = s["num_policies"], len(set(s["policy_mapping"].values())), s["self_play"] == "pool"
    if (mapped or pool) and not several_agents:
        yield (
            f"{s['env']} has one agent. Leave out --policy_mapping and --self_play, or use a PettingZoo parallel env."
        )
    if mapped and mapped != count:
        yield f"--policy_mapping names {mapped} policies, and --num_policies is {count}. Leave out --num_policies."
    if s["with_pbt"] and mapped:
        yield "--with_pbt compares policies that do the same job. Leave out --policy_mapping."
    if s["with_pbt"] and count == 1 and not mapped:
        yield "--with_pbt needs a population. Raise --num_policies."
    if pool and count > 1:
        yield "--self_play=pool is for one policy. Leave it out: several policies play each other."
    if hogwild and (count > 1 or pool):
        yield f"{s['algo']}'s workers share one policy. Use --algo impala for several policies or a pool."
    if s["pbt_perturb_min"] > s["pbt_perturb_max"]:
        yield "--pbt_perturb_min is above --pbt_perturb_max. Swap them."
