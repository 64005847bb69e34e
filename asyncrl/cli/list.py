"""The `list` command."""

from typing import Any

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.cli.command import Command
from asyncrl.config.settings import PRESETS

_OTHER_ENVS = {
    "CartPole-v1, ...": "Any registered Gymnasium id",
    "ALE/Pong-v5, ...": "Atari with sticky actions. PongNoFrameskip-v4 is the same as atari_pong",
    "envpool:Id-v0": "A task from EnvPool, which the envpool extra installs",
    "module:Id-v0": "An id that importing the module registers",
    "module:factory": "A function or class that returns a Gymnasium env or vector env, or a PettingZoo parallel env",
    "path/to/file.py:factory": "The same, from a file",
}


def _list(flags: dict[str, Any]) -> None:
    from asyncrl.envs.registry import built_in_envs

    sections = {
        "Algorithms (--algo)": {name: spec.help for name, spec in ALGORITHMS.items()},
        "Tasks (--env)": built_in_envs(),
        "Other envs (--env)": _OTHER_ENVS,
        "Presets (--preset)": PRESETS,
    }
    width = max(len(name) for entries in sections.values() for name in entries)
    for title, entries in sections.items():
        print(title, *(f"  {name:{width}}  {about}" for name, about in entries.items()), "", sep="\n")


COMMAND = Command("list", "Show the algorithms, tasks and presets.", (), _list)
