"""The agent-to-policy mapping. Each agent of each env keeps its policy and its agent index for the whole run."""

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
"""The policy of each agent of one env. Index `num_policies` is the opponent pool."""


class PolicyAgents(NamedTuple):
    """One policy's agents in an env shard."""

    policy: int
    group: int
    """This group's index among the policy's groups."""
    agents: range
    """The agents' indices among all the agents of the policy."""


class EnvShard(NamedTuple):
    """Envs that are stepped together, and their agents' policies. `pool` is the opponent pool's index, if any."""

    envs: range
    groups: tuple[PolicyAgents, ...]
    agent_policies: tuple[AgentPolicies, ...]
    pool: int | None = None


def assign_policies(config: Config, agents: list[str], width: int) -> list[AgentPolicies]:
    """Each env's policies. `agents` is empty for a single-agent env. A vector env of `width` has one policy."""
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
        agent_policies = [_pool_policies(env, len(agents), c.pool_share) for env in range(c.num_envs)]
    else:
        agent_policies = [
            _mixed_policies(env, len(agents), count, c.pbt_mix_policies_in_one_env) for env in range(c.num_envs)
        ]
    if idle := sorted(set(range(count)) - set(agent_counts(agent_policies))):
        raise SettingsError(f"Policy {idle[0]} would have no env. Raise --num_envs to {count * width} or more.")
    return agent_policies


def agent_counts(agent_policies: list[AgentPolicies]) -> Counter[int]:
    return Counter(policy for policies in agent_policies for policy in policies)


def mapped_policies(mapping: Mapping[str, int], agents: list[str]) -> AgentPolicies:
    """Each agent's policy. An exact name wins over a wildcard, and an earlier wildcard over a later one."""
    keys = [a if a in mapping else next((key for key in mapping if fnmatchcase(a, key)), None) for a in agents]
    for key in mapping.keys() - set(keys):
        raise SettingsError(f"--policy_mapping: {key!r} picks no agent.{nearest(key, agents)} The env has {agents}.")
    if unmapped := [agent for agent, key in zip(agents, keys, strict=True) if key is None]:
        raise SettingsError(f"--policy_mapping gives no policy to {unmapped}. Add them, or a last entry for '*'.")
    return tuple(mapping[str(key)] for key in keys)


def policy_by_agent(mapping: Mapping[str, int] | None, agents: Collection[Agent], shared: int = 0) -> dict[Agent, int]:
    """Each agent's policy. With no mapping, every agent has the `shared` policy."""
    if not mapping:
        return dict.fromkeys(agents, shared)
    return dict(zip(agents, mapped_policies(mapping, list(map(str, agents))), strict=True))


def spaces_by_policy(config: Config, agents: Mapping[str, Spaces]) -> list[Spaces]:
    """Each policy's spaces. Raises if agents that share a policy have different spaces."""
    names = list(agents)
    agent_policies = list(policy_by_agent(config.policy_mapping, names).values())
    for name, policy in zip(names, agent_policies, strict=True):
        other = names[agent_policies.index(policy)]
        if not _same_spaces(agents[name], agents[other]):
            all_spaces = list(agents.values())
            first_match = [next(i for i, x in enumerate(all_spaces) if _same_spaces(x, y)) for y in all_spaces]
            suggested = {agent: sorted(set(first_match)).index(i) for agent, i in zip(names, first_match, strict=True)}
            raise SettingsError(
                f"{other} and {name} cannot share a policy. {other} has {_describe(agents[other])}, and {name} has "
                f"{_describe(agents[name])}. Separate them with --policy_mapping '{json.dumps(suggested)}'"
            )
    return [agents[names[agent_policies.index(p if config.policy_mapping else 0)]] for p in range(config.num_policies)]


def _same_spaces(a: Spaces, b: Spaces) -> bool:
    return a.masked == b.masked and not a.mismatch(b)


def _describe(spaces: Spaces) -> str:
    actions = "masked actions" if spaces.masked else "actions"
    return f"observations {spaces.observation_space} and {actions} {spaces.action_space}"


def _pool_policies(env: int, agents: int, pool_fraction: float) -> AgentPolicies:
    """Envs with pool opponents are spread evenly, from env 0. The one agent that the live policy controls rotates."""
    earlier_pool_envs = math.ceil(env * pool_fraction)
    if math.ceil((env + 1) * pool_fraction) == earlier_pool_envs:
        return (0,) * agents
    return tuple(int(agent != earlier_pool_envs % agents) for agent in range(agents))


def _mixed_policies(env: int, agents: int, policies: int, mix: bool) -> AgentPolicies:
    """With two agents, every ordered pair of policies meets in `policies * (policies - 1)` envs."""
    stride = 1 + env // policies % (policies - 1) if mix and policies > 1 else 0
    return tuple((env + agent * stride) % policies for agent in range(agents))
