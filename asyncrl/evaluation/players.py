"""Setting up play: the checkpoint, an env that fits it, and whoever else takes part."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from asyncrl.config.command_settings import PlaySettings
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin
from asyncrl.core.spaces import Spaces
from asyncrl.envs.parallel import Agent
from asyncrl.envs.policy_mapping import policy_of_each
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.episodes import Player
from asyncrl.evaluation.matches import MatchPlayer
from asyncrl.evaluation.saved_env import saved_env_spec
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.lookup import PathLike, open_checkpoint, run_of


def open_player(run: PathLike, settings: PlaySettings) -> tuple[Path, Player]:
    """The checkpoint that the settings pick, and a player of it whose env is known to fit."""
    load_plugin(vars(settings))
    path, checkpoint = open_checkpoint(run, settings.checkpoint, settings.policy)
    env_spec = saved_env_spec(checkpoint["config"], settings.env)
    found = probe(env_spec)
    if not found.agents:
        _check_fits(checkpoint, found.spaces, env_spec.name, "Check --env.")
    env_spec = dataclasses.replace(env_spec, agents=tuple(found.agents))
    return path, make_player(run_of(Path(run).expanduser()), checkpoint, env_spec, settings, found=found)


def make_player(
    run: Path,
    checkpoint: Checkpoint,
    env_spec: EnvSpec,
    settings: PlaySettings,
    env_index: int = 0,
    found: Probe | None = None,
) -> Player:
    """`run` is where the run's other policies are."""
    if not env_spec.agents:
        check_has_opponents(env_spec, settings.opponent, "--opponent")
        return Player(checkpoint, env_spec, settings, env_index)
    spaces = (found or probe(env_spec, index=env_index)).agents
    mapping, own = checkpoint["config"].get("policy_mapping"), checkpoint.get("policy", 0)
    agent_policies = policy_of_each(mapping, spaces, own)
    foreign = {agent: policy for agent, policy in agent_policies.items() if policy != own}
    for agent in agent_policies.keys() - foreign.keys():
        _check_fits(checkpoint, spaces[agent], f"{agent} of {env_spec.name}", "Check --env.")
    if settings.opponent:
        check_has_opponents(env_spec, settings.opponent, "--opponent")
        others = open_opponents(settings.opponent, foreign or agent_policies, spaces, by_policy=bool(foreign))
    else:
        others = open_opponents(str(run), foreign, spaces, by_policy=True)
    return MatchPlayer(checkpoint, env_spec, settings, env_index, spaces, others)


def check_has_opponents(env_spec: EnvSpec, opponent: str | None, flag: str) -> None:
    if opponent and len(env_spec.agents) < 2:
        raise SettingsError(f"{env_spec.name} has one agent, and so no opponent. Leave out {flag}.")


def open_opponents(
    source: str, agent_policies: Mapping[Agent, int], spaces: Mapping[Agent, Spaces], by_policy: bool
) -> dict[Agent, Checkpoint | None]:
    """With `by_policy`, a run that has several gives each seat the policy of its own number."""
    if source == "random":
        return dict.fromkeys(agent_policies)
    opened = {}
    for policy in set(agent_policies.values()):
        opened[policy] = open_checkpoint(source)[1]
        if by_policy and opened[policy]["config"].get("policy_mapping") and Path(source).expanduser().is_dir():
            opened[policy] = open_checkpoint(source, policy=policy)[1]
    for agent, policy in agent_policies.items():
        _check_fits(
            opened[policy], spaces[agent], f"{agent}, played by {source},", "Name another --opponent, or random."
        )
    return {agent: opened[policy] for agent, policy in agent_policies.items()}


def _check_fits(checkpoint: Checkpoint, spaces: Spaces, name: str, fix: str) -> None:
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        raise SettingsError(f"{name} does not fit this policy: {mismatch}. {fix}")
