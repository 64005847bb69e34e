"""Which policy plays each agent of each env. A seat keeps its policy, and its column, for the whole run."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.core.spaces import Spaces
from asyncrl.envs.parallel import Agent

AgentPolicies = tuple[int, ...]
"""The policy of each agent of one env. Number `num_policies` is the pool of past versions."""


class PolicyGroup(NamedTuple):
    """One policy's agents in a group of envs."""

    policy: int
    group: int
    """Its number among that policy's groups."""
    agents: range
    """The agents' numbers among all that the policy plays."""


class EnvShard(NamedTuple):
    """A group of envs, and who plays in them. `pool` is the number that stands for the past versions, if any."""

    envs: range
    parts: tuple[PolicyGroup, ...]
    agent_policies: tuple[AgentPolicies, ...]
    pool: int | None = None


def assign_policies(config: Config, agents: list[str], width: int) -> list[AgentPolicies]:
    """For each env. `agents` is empty for an env of one. A vector env of `width` has one policy."""
    c, count = config, config.num_policies
    if not agents:
        agent_policies: list[AgentPolicies] = [
            (env // width * count // (c.num_envs // width),) for env in range(c.num_envs)
        ]
    elif c.policy_mapping:
        agent_policies = [mapped_policies(c.policy_mapping, agents)] * c.num_envs
    elif c.self_play == "pool":
        if len(agents) < 2:
            raise SettingsError(f"{c.env} has one agent, and so no opponent. Leave out --self_play.")
        agent_policies = [_against_the_pool(env, len(agents), c.pool_share) for env in range(c.num_envs)]
    else:
        agent_policies = [_mixed(env, len(agents), count, c.pbt_mix_policies_in_one_env) for env in range(c.num_envs)]
    if idle := sorted(set(range(count)) - set(agent_counts(agent_policies))):
        raise SettingsError(f"Policy {idle[0]} would have no env. Raise --num_envs to {count * width} or more.")
    return agent_policies


def agent_counts(agent_policies: list[AgentPolicies]) -> Counter[int]:
    return Counter(policy for table in agent_policies for policy in table)


def mapped_policies(mapping: Mapping[str, int], agents: list[str]) -> AgentPolicies:
    """An agent's own name wins over a wildcard, and an earlier wildcard over a later one."""
    keys = [a if a in mapping else next((key for key in mapping if fnmatchcase(a, key)), None) for a in agents]
    for key in mapping.keys() - set(keys):
        raise SettingsError(f"--policy_mapping: {key!r} picks no agent.{nearest(key, agents)} The env has {agents}.")
    if left_out := [agent for agent, key in zip(agents, keys, strict=True) if key is None]:
        raise SettingsError(f"--policy_mapping gives no policy to {left_out}. Add them, or a last entry for '*'.")
    return tuple(mapping[str(key)] for key in keys)


def policy_of_each(mapping: Mapping[str, int] | None, agents: Collection[Agent], shared: int = 0) -> dict[Agent, int]:
    """With no mapping, all have the `shared` policy."""
    if not mapping:
        return dict.fromkeys(agents, shared)
    return dict(zip(agents, mapped_policies(mapping, list(map(str, agents))), strict=True))


def spaces_by_policy(config: Config, agents: Mapping[str, Spaces]) -> list[Spaces]:
    """Refuses agents that would share a policy and do not share their spaces."""
    names = list(agents)
    agent_policies = list(policy_of_each(config.policy_mapping, names).values())
    for name, policy in zip(names, agent_policies, strict=True):
        if not _alike(own := agents[name], theirs := agents[other := names[agent_policies.index(policy)]]):
            kinds = [next(i for i, x in enumerate(agents.values()) if _alike(x, mine)) for mine in agents.values()]
            fitting = {agent: sorted(set(kinds)).index(kind) for agent, kind in zip(names, kinds, strict=True)}
            raise SettingsError(
                f"{other} and {name} cannot share a policy. {other} has {_describe(theirs)}, and {name} has "
                f"{_describe(own)}. Give each kind its own, with --policy_mapping '{json.dumps(fitting)}'"
            )
    return [agents[names[agent_policies.index(p if config.policy_mapping else 0)]] for p in range(config.num_policies)]


def _alike(a: Spaces, b: Spaces) -> bool:
    return a.masked == b.masked and not a.mismatch(b)


def _describe(spaces: Spaces) -> str:
    return f"observations {spaces.observation_space} and {'masked ' * spaces.masked}actions {spaces.action_space}"


def _against_the_pool(env: int, agents: int, share: float) -> AgentPolicies:
    """Such envs are spread evenly, from the first on. The live policy's one seat moves round."""
    before = math.ceil(env * share)
    if math.ceil((env + 1) * share) == before:
        return (0,) * agents
    return tuple(int(seat != before % agents) for seat in range(agents))


def _mixed(env: int, agents: int, policies: int, mix: bool) -> AgentPolicies:
    """With two agents, every ordered pair of policies meets in `policies * (policies - 1)` envs."""
    stride = 1 + env // policies % (policies - 1) if mix and policies > 1 else 0
    return tuple((env + seat * stride) % policies for seat in range(agents))
