"""The right kind of group for a task."""

from collections.abc import Callable

from asyncrl.envs.group import EnvGroup
from asyncrl.envs.single_group import SingleGroup
from asyncrl.envs.task import Task
from asyncrl.envs.vector_group import VectorGroup
from asyncrl.spaces import Spaces


def make_group(
    task: Task, spaces: Spaces, indices: range, seed: int, on_fault: Callable[[str], None], reward_scale: float = 1.0
) -> EnvGroup:
    width = len(indices) if task.native else task.vector_width
    return (VectorGroup if width else SingleGroup)(task, spaces, indices, width or 1, seed, on_fault, reward_scale)
