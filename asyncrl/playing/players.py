"""Setting up play: the checkpoint, an env that fits it, and whoever else takes part."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from asyncrl.config.playing import PlaySettings
from asyncrl.envs.parallel import Agent
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.seating import policy_of_each
from asyncrl.envs.task import Task
from asyncrl.errors import SettingsError
from asyncrl.playing.episodes import Player
from asyncrl.playing.matches import MatchPlayer
from asyncrl.playing.rebuild import task_of
from asyncrl.playing.source import PathLike, open_checkpoint, run_of
from asyncrl.plugins import load_plugin
from asyncrl.runs.checkpoints import Contents
from asyncrl.spaces import Spaces


def open_player(run: PathLike, settings: PlaySettings) -> tuple[Path, Player]:
    """The checkpoint that the settings pick, and a player of it whose env is known to fit."""
    load_plugin(vars(settings))
    path, checkpoint = open_checkpoint(run, settings.checkpoint, settings.policy)
    task = task_of(checkpoint["config"], settings.env)
    found = probe(task)
    if not found.agents:
        _check_fits(checkpoint, found.spaces, task.name, "Check --env.")
    task = dataclasses.replace(task, agents=tuple(found.agents))
    return path, make_player(run_of(Path(run).expanduser()), checkpoint, task, settings, found=found)


def make_player(
    run: Path, checkpoint: Contents, task: Task, settings: PlaySettings, env_index: int = 0, found: Probe | None = None
) -> Player:
    """`run` is where the run's other policies are."""
    if not task.agents:
        check_has_opponents(task, settings.opponent, "--opponent")
        return Player(checkpoint, task, settings, env_index)
    spaces = (found or probe(task, index=env_index)).agents
    mapping, own = checkpoint["config"].get("policy_mapping"), checkpoint.get("policy", 0)
    seats = policy_of_each(mapping, spaces, own)
    foreign = {agent: policy for agent, policy in seats.items() if policy != own}
    for agent in seats.keys() - foreign.keys():
        _check_fits(checkpoint, spaces[agent], f"{agent} of {task.name}", "Check --env.")
    if settings.opponent:
        check_has_opponents(task, settings.opponent, "--opponent")
        others = open_opponents(settings.opponent, foreign or seats, spaces, by_policy=bool(foreign))
    else:
        others = open_opponents(str(run), foreign, spaces, by_policy=True)
    return MatchPlayer(checkpoint, task, settings, env_index, spaces, others)


def check_has_opponents(task: Task, opponent: str | None, flag: str) -> None:
    if opponent and len(task.agents) < 2:
        raise SettingsError(f"{task.name} has one agent, and so no opponent. Leave out {flag}.")


def open_opponents(
    source: str, seats: Mapping[Agent, int], spaces: Mapping[Agent, Spaces], by_policy: bool
) -> dict[Agent, Contents | None]:
    """With `by_policy`, a run that has several gives each seat the policy of its own number."""
    if source == "random":
        return dict.fromkeys(seats)
    opened = {}
    for policy in set(seats.values()):
        opened[policy] = open_checkpoint(source)[1]
        if by_policy and opened[policy]["config"].get("policy_mapping") and Path(source).expanduser().is_dir():
            opened[policy] = open_checkpoint(source, policy=policy)[1]
    for agent, policy in seats.items():
        _check_fits(
            opened[policy], spaces[agent], f"{agent}, played by {source},", "Name another --opponent, or random."
        )
    return {agent: opened[policy] for agent, policy in seats.items()}


def _check_fits(checkpoint: Contents, spaces: Spaces, name: str, fix: str) -> None:
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        raise SettingsError(f"{name} does not fit this policy: {mismatch}. {fix}")
