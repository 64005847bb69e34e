"""The right kind of group for a task."""

from collections.abc import Callable, Sequence

from asyncrl.envs.agent_group import AgentGroup
from asyncrl.envs.group import EnvGroup
from asyncrl.envs.members import Members
from asyncrl.envs.seating import Share
from asyncrl.envs.single_group import SingleGroup
from asyncrl.envs.task import Task
from asyncrl.envs.vector_group import VectorGroup
from asyncrl.spaces import Spaces

OnFault = Callable[[str], None]


def open_share(
    task: Task, spaces: Sequence[Spaces], share: Share, seed: int, on_fault: OnFault, reward_scale: float = 1.0
) -> Members:
    """`spaces` are those of each of its parts."""
    if task.agents:
        return AgentGroup(task, spaces, share, seed, on_fault, reward_scale)
    return make_group(task, spaces[0], share.envs, seed, on_fault, reward_scale, share.parts[0].columns)


def make_group(
    task: Task,
    spaces: Spaces,
    indices: range,
    seed: int,
    on_fault: OnFault,
    reward_scale: float = 1.0,
    ids: range | None = None,
) -> EnvGroup:
    """For an env of one agent."""
    width = len(indices) if task.native else task.vector_width
    kind = VectorGroup if width else SingleGroup
    return kind(task, spaces, indices, ids or indices, width or 1, seed, on_fault, reward_scale)
