"""Building one env to find its spaces, step time and memory use. That env is closed before any other is built.

A tensor env is the exception. It is built once, as the run wants it, and stays open.
"""

import contextlib
import gc
import re
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
import psutil
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation

from asyncrl.config.context import EnvCosts
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import seeded_globals
from asyncrl.core.spaces import MASK, BadValue, Spaces
from asyncrl.core.trajectory import FieldSpec, empty_timestep
from asyncrl.core.user_threads import in_background
from asyncrl.envs.outputs import (
    read_info,
    read_reward,
    read_shaping,
    select_keys,
    text_entries,
    unwrapped,
    without_text,
)
from asyncrl.envs.parallel import Agent, AgentObservation
from asyncrl.envs.single_env_view import SingleEnvView
from asyncrl.envs.spec import EnvSpec, old_gym_message
from asyncrl.envs.tensor.building import TensorOptions, build_first
from asyncrl.envs.tensor.codec import Codec, actor_keys, find_mask, raise_if_any
from asyncrl.envs.tensor.env import TensorEnv
from asyncrl.envs.tensor.vector_view import VectorView
from asyncrl.envs.turns import is_turn_based, start_game
from asyncrl.envs.wrappers import MaskInInfo, layers, normalizes_rewards
from asyncrl.system import heartbeat

_MAX_STEPS, _TIME_BUDGET_SEC = 5, 0.2
_ZERO_SUM_GAMES, _ZERO_SUM_MAX_TURNS, _ZERO_SUM_BUDGET_SEC = 5, 5000, 5.0
_SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class Probe:
    spaces: Spaces
    """In a multi-agent env, the first agent's spaces."""
    vector_width: int | None
    costs: EnvCosts
    shaping: dict[str, float]
    agents: dict[Agent, Spaces] = field(default_factory=dict)
    """Each agent's spaces. Empty unless it is a multi-agent env."""
    normalizes_rewards: bool = False
    reuses_env_object: bool = False
    """The factory returns the same env every time."""
    tensor_env: TensorEnv | None = None
    info_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The numeric entries of the first `info`."""
    left_out: tuple[str, ...] = ()
    """The observation's text entries, which the policy does not see."""
    turn_based: bool = False
    zero_sum: bool = False
    """Whether it is turn-based, and the scores of a trial's random games summed to 0 without all being 0."""

    def completed(self, env_spec: EnvSpec) -> EnvSpec:
        """The spec, with what the probe has found."""
        found = replace(env_spec, vector_width=self.vector_width, tensor_env=self.tensor_env)
        return replace(found, agents=tuple(self.agents), turn_based=self.turn_based)

    @property
    def named_agents(self) -> dict[str, Spaces]:
        return {str(agent): spaces for agent, spaces in self.agents.items()}


def probe(env_spec: EnvSpec, trial: bool = False, index: int = 0, options: TensorOptions | None = None) -> Probe:
    """A `trial` also takes a few random steps, to time them and to check what they return."""
    earlier = set(psutil.Process().children(recursive=True))  # such as the fork server, which is still growing
    memory = _process_tree_rss(earlier) if trial else 0
    with env_spec.wrap_errors(), _kill_children_on_error(), seeded_globals(0), in_background():
        built = build_first(env_spec, index, options or TensorOptions())
        if isinstance(built, VectorView):
            return _probe_tensor_env(env_spec, built.tensor_env)
        with contextlib.closing(SingleEnvView(built) if isinstance(built, VectorEnv) else built) as env:
            heartbeat.beat()
            probe_env = _probe_single_agent if isinstance(env, gymnasium.Env) else _probe_multi_agent
            try:
                result, steps = probe_env(env_spec, env)
            except BadValue as error:
                raise SettingsError(f"After a reset of {env_spec.name}, {error}. {_fix(env_spec)}") from None
            if not trial:
                return result
            left_out = () if env_spec.obs_keys else _text_entries(env, result)
            try:
                seconds = _min_step_seconds(steps)
                result = replace(result, zero_sum=result.turn_based and _is_zero_sum(env, result.agents))
            except BadValue as error:
                raise SettingsError(f"After a step of {env_spec.name}, {error}. {_fix(env_spec)}") from None
            width = result.costs.width
            nbytes = env_spec.env_bytes or max(_process_tree_rss(earlier) - memory, 0) // width
        innermost = [weakref.ref(inner) for inner in _innermost(env)]
        result = replace(
            result, normalizes_rewards=normalizes_rewards(env.envs if isinstance(env, SingleEnvView) else env)
        )
        del env, built, steps
        reuses_env_object = env_spec.source in ("code", "gymnasium") and _returns_same_env(env_spec, index, innermost)
    return replace(
        result,
        reuses_env_object=reuses_env_object,
        left_out=left_out,
        costs=replace(result.costs, step_seconds=seconds / width, nbytes=nbytes),
    )


def _text_entries(env: Any, found: Probe) -> tuple[str, ...]:
    declared = [env.observation_space(agent) for agent in found.agents] or [env.observation_space]
    return tuple(dict.fromkeys(entry for space in declared for entry in text_entries(space)))


def _fix(env_spec: EnvSpec) -> str:
    return "Check --env_wrappers, or fix the env or its space." if env_spec.wrappers else "Fix the env or its space."


def _probe_tensor_env(env_spec: EnvSpec, env: TensorEnv) -> Probe:
    with contextlib.ExitStack() as on_error, torch.no_grad():
        on_error.callback(env.close)
        keys = env_spec.obs_keys or actor_keys(env.observation_space)
        spaces = _declared_spaces(replace(env_spec, obs_keys=keys), env.observation_space, env.action_space)
        obs, info = env.reset(0)
        spaces = Spaces(spaces.observation_space, spaces.action_space, find_mask(spaces, obs, info) is not None)
        try:
            raise_if_any((codec := Codec(env, spaces)).problems(codec.inputs(obs, info)))
        except BadValue as error:
            raise SettingsError(f"After a reset of {env_spec.name}, {error}. {_fix(env_spec)}") from None
        on_error.pop_all()
    costs = EnvCosts(env.num_envs, agents=env.agents if env.agents > 1 else 0, on_device=True)
    return Probe(spaces, env.width, costs, {}, tensor_env=env, info_shapes=_numeric_shapes(info, batched=True))


def _innermost(env: Any) -> list[Any]:
    """The objects that hold the state, without their wrappers."""
    inner = unwrapped(env.envs if isinstance(env, SingleEnvView) else env)
    if not isinstance(inner, SyncVectorEnv):
        return [inner]
    envs = [sub_env.unwrapped for sub_env in inner.envs]
    if len(set(map(id, envs))) < len(envs):
        raise SettingsError(
            "This SyncVectorEnv holds one env object several times, so its envs would step one another. "
            "Give it functions that each build a new env."
        )
    return envs


def _returns_same_env(env_spec: EnvSpec, index: int, built: list[weakref.ref[Any]]) -> bool:
    """Whether the factory returns one of `built` again. If all have been garbage collected, no build is needed."""
    if any(env() is not None for env in built):
        gc.collect()
    if not (alive := [env() for env in built if env() is not None]):
        return False
    heartbeat.beat()
    with contextlib.closing(env_spec.make(index)) as again:
        return any(inner is env for inner in _innermost(again) for env in alive)


def _probe_single_agent(env_spec: EnvSpec, env: gymnasium.Env[Any, Any]) -> tuple[Probe, Iterator[float]]:
    """The probe's result after a reset, and an iterator that steps the env and yields each step's seconds."""
    spaces = _declared_spaces(env_spec, *(getattr(env, name, None) for name in _SPACES))
    try:
        first = env.reset(seed=0)
    except TypeError as error:
        if match := re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise SettingsError(old_gym_message(env_spec.name, f"its reset takes no {match[1]}")) from None
        raise
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
        raise SettingsError(old_gym_message(env_spec.name, "its reset does not return (observation, info)"))
    spaces = Spaces(
        spaces.observation_space, env.action_space, _check_policy_input(spaces, *first), _is_stacked(env_spec, env)
    )

    def steps(obs: Any, info: Mapping[str, Any]) -> Iterator[float]:
        random = np.random.default_rng(0)
        while True:
            action, started = spaces.random_action(random, obs, info), time.perf_counter()
            obs, reward, terminated, truncated, info = _step(env_spec, env, action)
            seconds = time.perf_counter() - started
            read_reward(reward)
            for key in env_spec.info_keys:
                read_info(info, key)
            _check_no_late_mask(spaces, obs, info)
            if terminated or truncated:
                if not terminated:
                    _check_observation(spaces, obs)
                obs, info = env.reset()
            _check_policy_input(spaces, obs, info)
            yield seconds

    vector: Any = env.envs if isinstance(env, SingleEnvView) else None
    width = None if vector is None else vector.num_envs
    shaping = read_shaping(env if vector is None else vector)
    return Probe(spaces, width, EnvCosts(width or 1), shaping, info_shapes=_numeric_shapes(first[1])), steps(*first)


def _step(
    env_spec: EnvSpec, env: gymnasium.Env[Any, Any], action: Any
) -> tuple[Any, Any, bool, bool, Mapping[str, Any]]:
    try:
        obs, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:  # raised here, or in the first wrapper that unpacks the result
        if "(expected 5, got 4)" in str(error):
            raise SettingsError(old_gym_message(env_spec.name, "its step returns four values")) from None
        raise
    if not isinstance(info, Mapping):
        raise BadValue(f"info is a {type(info).__name__}, and must be a dict")
    return obs, reward, terminated, truncated, info


def _probe_multi_agent(env_spec: EnvSpec, env: Any) -> tuple[Probe, Iterator[float]]:
    if not all(callable(getattr(env, name, None)) for name in _SPACES):
        raise SettingsError(f"{env_spec.name} needs the methods observation_space(agent) and action_space(agent).")
    agents = {a: _declared_spaces(env_spec, env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
    masked = _masks_in_first_turns(env, agents) if is_turn_based(env) else {}
    game = start_game(env, 0, env_spec.score_key)
    masked |= {agent: _check_policy_input(agents[agent], *observed) for agent, observed in game.playing.items()}
    for agent, spaces in agents.items():  # an agent that joins later is assumed masked if those with its spaces are
        peers = (has_mask for other, has_mask in masked.items() if not spaces.mismatch(agents[other]))
        declared = spaces.find_mask(spaces.observation_space, {}) is not None
        agents[agent] = Spaces(spaces.observation_space, spaces.action_space, masked.get(agent, next(peers, declared)))

    def steps() -> Iterator[float]:
        random = np.random.default_rng(0)
        while game.playing:
            actions, started = _random_actions(agents, game.playing, random), time.perf_counter()
            game.step(actions)
            seconds = time.perf_counter() - started
            for agent, observed in game.playing.items():
                _check_no_late_mask(agents[agent], *observed)
                _check_policy_input(agents[agent], *observed)
            yield seconds

    first, *others = (read_shaping(env, agent) for agent in agents)
    shaping = first if all(other == first for other in others) else {}  # a policy has one shaping for all of its agents
    infos = _numeric_shapes(next((observed.info for observed in game.playing.values()), {}))
    costs = EnvCosts(agents=len(agents))
    spaces = next(iter(agents.values()))
    return Probe(spaces, None, costs, shaping, agents, info_shapes=infos, turn_based=is_turn_based(env)), steps()


def _random_actions(
    spaces: Mapping[Agent, Spaces], playing: Mapping[Agent, AgentObservation], random: np.random.Generator
) -> dict[Agent, Any]:
    return {agent: spaces[agent].random_action(random, *observed) for agent, observed in playing.items()}


def _masks_in_first_turns(env: Any, agents: Mapping[Agent, Spaces]) -> dict[Agent, bool]:
    """Whether each agent has an action mask, for those that get a turn early in a random game."""
    game, random, masked = start_game(env, 0, None), np.random.default_rng(0), dict[Agent, bool]()
    for _ in range(_MAX_STEPS * len(agents)):
        masked |= {agent: _check_policy_input(agents[agent], *observed) for agent, observed in game.playing.items()}
        if len(masked) == len(agents) or not game.playing:
            break
        heartbeat.beat()
        spaces = {x: Spaces(agents[x].observation_space, agents[x].action_space, masked[x]) for x in game.playing}
        game.step(_random_actions(spaces, game.playing, random))
    return masked


def _is_zero_sum(env: Any, agents: Mapping[Agent, Spaces]) -> bool:
    """Play random games until a few have had a winner, or one has scores that do not sum to 0."""
    random, decisive, deadline = np.random.default_rng(0), 0, time.monotonic() + _ZERO_SUM_BUDGET_SEC
    game = start_game(env, 1, None)
    for _ in range(_ZERO_SUM_MAX_TURNS):
        heartbeat.beat()
        game.step(_random_actions(agents, game.playing, random))
        if not game.playing:
            stakes = sum(map(abs, game.scores.values()))
            if abs(sum(game.scores.values())) > 1e-6 * stakes:
                return False
            decisive += stakes > 0
            game = start_game(env, None, None)
        if decisive == _ZERO_SUM_GAMES or time.monotonic() > deadline:
            break
    return decisive > 0


def _numeric_shapes(info: Mapping[str, Any], batched: bool = False) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for key, value in info.items():
        with contextlib.suppress(TypeError, ValueError):  # a ragged list, for example
            if isinstance(value, torch.Tensor) or np.asarray(value).dtype.kind in "biuf":
                shapes[key] = tuple(np.shape(value))[batched:]
    return shapes


def _declared_spaces(env_spec: EnvSpec, *spaces: Any) -> Spaces:
    for name, space in zip(_SPACES, spaces, strict=True):
        if not isinstance(space, gymnasium.Space):
            raise SettingsError(f"{env_spec.name} needs an {name} that is a space from gymnasium.spaces.")
    keys = env_spec.obs_keys and (*env_spec.obs_keys, *env_spec.critic_obs_keys)
    return Spaces(select_keys(spaces[0], keys) if keys else without_text(spaces[0]), spaces[1])


def _check_observation(spaces: Spaces, obs: Any) -> None:
    timestep = empty_timestep({leaf.name: FieldSpec(leaf.shape, leaf.dtype) for leaf in spaces.obs_leaves}, 1)
    spaces.write_obs(obs, timestep, 0)
    for problem in spaces.invalid_observations(timestep).values():
        raise BadValue(problem)


def _check_policy_input(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> bool:
    """Check an observation that is to be acted on. Returns whether it came with a mask."""
    _check_observation(spaces, obs)
    mask = spaces.find_mask(obs, info)
    if (spaces.masked or mask is not None) and not spaces.read_mask(mask).any():
        raise BadValue(f"{MASK} allows no action")
    return mask is not None


def _check_no_late_mask(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> None:
    if not spaces.masked and spaces.find_mask(obs, info) is not None:
        raise SettingsError("The env gives an action_mask from step() but not from reset(). Return it from both.")


@contextlib.contextmanager
def _kill_children_on_error() -> Iterator[None]:
    """Kill new child processes on an error, since an env that fails or is interrupted while built cannot be closed."""
    before = set(psutil.Process().children(recursive=True))
    try:
        yield
    except BaseException:
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.Error):
                process.kill()
        raise


def _is_stacked(env_spec: EnvSpec, env: gymnasium.Env[Any, Any]) -> bool:
    """Whether observations are certainly a frame stack. An outer wrapper may change the older frames."""
    env = next(layer for layer in layers(env) if not isinstance(layer, MaskInInfo))
    if type(env) is FrameStackObservation:
        return env.padding_type in ("reset", "zero") and isinstance(env.observation_space, gymnasium.spaces.Box)
    return env_spec.protocol is not None


def _min_step_seconds(steps: Iterator[float]) -> float:
    """The fastest of a few steps. At least two are taken, since the first often loads or compiles something."""
    times: list[float] = []
    for seconds in steps:
        heartbeat.beat()
        times.append(seconds)
        if len(times) >= _MAX_STEPS or (len(times) >= 2 and sum(times) >= _TIME_BUDGET_SEC):
            break
    return min(times, default=0.0)


def _process_tree_rss(excluded: set[psutil.Process]) -> int:
    parent, total = psutil.Process(), 0
    for process in {parent, *parent.children(recursive=True)} - excluded:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
