"""Building a `Player`: its checkpoint, a matching env, and any other agents' policies."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from asyncrl.config.command_settings import PlaySettings
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin
from asyncrl.core.spaces import Spaces
from asyncrl.envs.parallel import Agent
from asyncrl.envs.policy_mapping import policy_by_agent
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.tensor.building import TensorOptions
from asyncrl.evaluation.held_out import blaming_eval_env_kwargs
from asyncrl.evaluation.matches import MatchPlayer
from asyncrl.evaluation.player import Player, default_num_envs, plays_sub_envs
from asyncrl.evaluation.saved_env import saved_env_spec, saved_kwargs
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.hub import local_path
from asyncrl.runs.lookup import PathLike, open_checkpoint, run_of


def open_player(
    run: PathLike,
    settings: PlaySettings,
    num_envs: int | None = None,
    device: str = "cpu",
    render_mode: str | None = None,
) -> tuple[Path, Player]:
    """Return the path of the checkpoint that the settings pick, and its player. The env's spaces are checked.

    The caller must close the player's `env_spec`.
    """
    load_plugin(vars(settings))
    run = local_path(run)
    path, checkpoint = open_checkpoint(run, settings.checkpoint, settings.policy)
    record, changes = checkpoint["config"], settings.eval_env_kwargs
    if changes is None:
        changes = saved_kwargs(record, "eval_env_kwargs")
    with blaming_eval_env_kwargs() if changes else contextlib.nullcontext():
        env_spec = saved_env_spec(record, settings.env, changes, settings.env_wrappers)
        rendering = render_mode if env_spec.source == "code" else None
        options = TensorOptions(num_envs, None if device == "cpu" else device, settings.seed, rendering)
        found = probe(env_spec, options=options)
    env_spec = found.completed(env_spec)
    with contextlib.ExitStack() as on_error:
        on_error.callback(env_spec.close)
        if not found.agents:
            _check_spaces_match(
                checkpoint, found.spaces, env_spec.name, "Check --env, --env_wrappers and --eval_env_kwargs."
            )
        _check_num_envs(env_spec, num_envs)
        env_indices = range(num_envs or default_num_envs(record["num_envs"], record.get("num_policies", 1)))
        player = make_player(run_of(run), checkpoint, env_spec, settings, env_indices, device, found)
        on_error.pop_all()
    return path, player


def make_player(
    run: Path,
    checkpoint: Checkpoint,
    env_spec: EnvSpec,
    settings: PlaySettings,
    env_indices: range,
    device: str = "cpu",
    found: Probe | None = None,
) -> Player:
    """Build the player for a checkpoint. Other agents' policies are loaded from the folder `run`."""
    if not env_spec.agents:
        check_has_opponents(env_spec, settings.opponent, "--opponent")
        return Player(checkpoint, env_spec, settings, env_indices, device)
    spaces = (found or probe(env_spec, index=env_indices[0])).agents
    mapping, our_policy = checkpoint["config"].get("policy_mapping"), checkpoint.get("policy", 0)
    agent_policies = policy_by_agent(mapping, spaces, our_policy)
    other_policies = {agent: policy for agent, policy in agent_policies.items() if policy != our_policy}
    for agent in agent_policies.keys() - other_policies.keys():
        _check_spaces_match(checkpoint, spaces[agent], f"{agent} of {env_spec.name}", "Check --env.")
    if settings.opponent:
        check_has_opponents(env_spec, settings.opponent, "--opponent")
        others = open_opponents(
            settings.opponent, other_policies or agent_policies, spaces, by_policy=bool(other_policies)
        )
    else:
        others = open_opponents(str(run), other_policies, spaces, by_policy=True)
    return MatchPlayer(checkpoint, env_spec, settings, env_indices, device, spaces, others)


def check_has_opponents(env_spec: EnvSpec, opponent: str | None, flag: str) -> None:
    if opponent and len(env_spec.agents) < 2:
        raise SettingsError(f"{env_spec.name} has one agent, and so no opponent. Leave out {flag}.")


def open_opponents(
    source: str, agent_policies: Mapping[Agent, int], spaces: Mapping[Agent, Spaces], by_policy: bool
) -> dict[Agent, Checkpoint | None]:
    """Load each agent's checkpoint. With `by_policy`, a multi-policy run supplies the policy that the agent maps to."""
    if source == "random":
        return dict.fromkeys(agent_policies)
    opened, path = {}, local_path(source)
    for policy in set(agent_policies.values()):
        opened[policy] = open_checkpoint(path)[1]
        if by_policy and opened[policy]["config"].get("policy_mapping") and path.is_dir():
            opened[policy] = open_checkpoint(path, policy=policy)[1]
    for agent, policy in agent_policies.items():
        _check_spaces_match(
            opened[policy], spaces[agent], f"{agent}, played by {source},", "Name another --opponent, or random."
        )
    return {agent: opened[policy] for agent, policy in agent_policies.items()}


def _check_num_envs(env_spec: EnvSpec, num_envs: int | None) -> None:
    if env_spec.agents and num_envs not in (None, 1):
        raise SettingsError(f"{env_spec.name} has agents, and so plays one game at a time. Leave out --num_envs.")
    width = env_spec.tensor_env.num_envs if env_spec.tensor_env else env_spec.vector_width
    if plays_sub_envs(env_spec) and num_envs not in (None, width):
        raise SettingsError(
            f"{env_spec.name} returns a vector env of {width} envs, which is built once. Leave out --num_envs."
        )


def _check_spaces_match(checkpoint: Checkpoint, spaces: Spaces, name: str, fix: str) -> None:
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        raise SettingsError(f"{name} does not fit this policy: {mismatch}. {fix}")
