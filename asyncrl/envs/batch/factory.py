"""Choosing the env batch class for an env spec."""

from collections.abc import Callable, Sequence

from asyncrl.core.spaces import Spaces
from asyncrl.envs.batch.base import EnvBatch
from asyncrl.envs.batch.gym_envs import GymEnvBatch
from asyncrl.envs.batch.multi_agent import MultiAgentBatch
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.turn_based import TurnBasedBatch
from asyncrl.envs.batch.vector_envs import VectorEnvBatch
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec

OnFault = Callable[[str], None]


def open_shard(
    env_spec: EnvSpec,
    spaces: Sequence[Spaces],
    shard: EnvShard,
    seed: int,
    on_fault: OnFault,
    reward_scale: float = 1.0,
) -> EnvBatch:
    """Build the env batch of a shard. `spaces` has one entry per policy group."""
    if env_spec.agents:
        batch_class = TurnBasedBatch if env_spec.turn_based else MultiAgentBatch
        return batch_class(env_spec, spaces, shard, seed, on_fault, reward_scale)
    return make_env_batch(env_spec, spaces[0], shard.envs, seed, on_fault, reward_scale, shard.groups[0].agents)


def make_env_batch(
    env_spec: EnvSpec,
    spaces: Spaces,
    indices: range,
    seed: int,
    on_fault: OnFault,
    reward_scale: float = 1.0,
    agent_indices: range | None = None,
) -> SingleAgentBatch:
    """Build the env batch of a single-agent env."""
    width = len(indices) if env_spec.native else env_spec.vector_width
    batch_class = VectorEnvBatch if width else GymEnvBatch
    return batch_class(env_spec, spaces, indices, agent_indices or indices, width or 1, seed, on_fault, reward_scale)
