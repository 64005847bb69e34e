"""The right kind of group for a task."""

from collections.abc import Callable, Sequence

from asyncrl.core.spaces import Spaces
from asyncrl.envs.batch.base import EnvBatch
from asyncrl.envs.batch.gym_envs import GymEnvBatch
from asyncrl.envs.batch.multi_agent import MultiAgentBatch
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.vector_envs import VectorEnvBatch
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec

OnFault = Callable[[str], None]


def open_shard(
    env_spec: EnvSpec,
    spaces: Sequence[Spaces],
    share: EnvShard,
    seed: int,
    on_fault: OnFault,
    reward_scale: float = 1.0,
) -> EnvBatch:
    """`spaces` are those of each of its parts."""
    if env_spec.agents:
        return MultiAgentBatch(env_spec, spaces, share, seed, on_fault, reward_scale)
    return make_env_batch(env_spec, spaces[0], share.envs, seed, on_fault, reward_scale, share.parts[0].agents)


def make_env_batch(
    env_spec: EnvSpec,
    spaces: Spaces,
    indices: range,
    seed: int,
    on_fault: OnFault,
    reward_scale: float = 1.0,
    ids: range | None = None,
) -> SingleAgentBatch:
    """For an env of one agent."""
    width = len(indices) if env_spec.native else env_spec.vector_width
    kind = VectorEnvBatch if width else GymEnvBatch
    return kind(env_spec, spaces, indices, ids or indices, width or 1, seed, on_fault, reward_scale)
