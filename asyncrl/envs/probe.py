"""Building one env to learn its spaces and what it costs. It is closed before any other is built."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium.wrappers import FrameStackObservation

from asyncrl import pulse
from asyncrl.config.kinds import EnvCosts
from asyncrl.envs.one_of import OneOf
from asyncrl.envs.parallel import Agent, Game
from asyncrl.envs.task import Task
from asyncrl.envs.values import read_shaping, select_keys
from asyncrl.errors import SettingsError
from asyncrl.spaces import BadValue, Spaces
from asyncrl.trajectory import empty_row, input_columns

_MAX_STEPS, _ENOUGH_SEC = 5, 0.2
_SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class Probe:
    spaces: Spaces
    """Those of the first agent, if there are several."""
    vector_width: int | None
    costs: EnvCosts
    shaping: dict[str, float]
    agents: dict[Agent, Spaces] = field(default_factory=dict)
    """Empty unless it is a parallel env."""

    @property
    def named_agents(self) -> dict[str, Spaces]:
        return {str(agent): spaces for agent, spaces in self.agents.items()}


def probe(task: Task, timed: bool = False, warn: Callable[[str], None] = print, index: int = 0) -> Probe:
    memory = _memory() if timed else 0
    with task.blamed(), _leaving_no_engine(), contextlib.closing(task.make(index)) as env:
        pulse.beat()
        try:
            found, steps = (_one_agent if isinstance(env, gymnasium.Env) else _several_agents)(task, env)
        except BadValue as error:
            raise SettingsError(f"After a reset of {task.name}, {error}. Mend the env or its space.") from None
        if not timed:
            return found
        width, seconds = found.costs.width, _fastest(steps, warn)
        nbytes = task.env_bytes or max(_memory() - memory, 0) // width
        return replace(found, costs=replace(found.costs, step_seconds=seconds / width, nbytes=nbytes))


def _one_agent(task: Task, env: gymnasium.Env[Any, Any]) -> tuple[Probe, Iterator[float]]:
    """What is known after a reset, and the seconds that each later step takes."""
    spaces = _declared(task, *(getattr(env, name, None) for name in _SPACES))
    first = env.reset(seed=0)
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
        raise SettingsError(f"reset() of {task.name} must return (observation, info), as in Gymnasium.")
    spaces = Spaces(spaces.observation_space, env.action_space, _check_first(spaces, *first), _is_stacked(task, env))

    def steps(obs: Any, info: Mapping[str, Any]) -> Iterator[float]:
        random = np.random.default_rng(0)
        while True:
            action, started = spaces.random_action(random, obs, info), time.perf_counter()
            obs, _, terminated, truncated, info = env.step(action)
            yield time.perf_counter() - started
            _refuse_late_mask(spaces, obs, info)
            if terminated or truncated:
                obs, info = env.reset()

    vector: Any = env.envs if isinstance(env, OneOf) else None
    width = None if vector is None else vector.num_envs
    return Probe(spaces, width, EnvCosts(width or 1), read_shaping(env if vector is None else vector)), steps(*first)


def _several_agents(task: Task, env: Any) -> tuple[Probe, Iterator[float]]:
    if not all(callable(getattr(env, name, None)) for name in _SPACES):
        raise SettingsError(f"{task.name} needs the methods observation_space(agent) and action_space(agent).")
    agents = {a: _declared(task, env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
    game = Game(env, 0, task.score_key)
    masked = {agent: _check_first(agents[agent], *seen) for agent, seen in game.playing.items()}
    for agent, own in agents.items():  # one that joins later is taken to be like those with its spaces
        alike = (masks for other, masks in masked.items() if not own.mismatch(agents[other]))
        declared = own.find_mask(own.observation_space, {}) is not None
        agents[agent] = Spaces(own.observation_space, own.action_space, masked.get(agent, next(alike, declared)))

    def steps() -> Iterator[float]:
        random = np.random.default_rng(0)
        while game.playing:
            actions = {agent: agents[agent].random_action(random, *seen) for agent, seen in game.playing.items()}
            started = time.perf_counter()
            game.step(actions)
            yield time.perf_counter() - started
            for agent, seen in game.playing.items():
                _refuse_late_mask(agents[agent], *seen)

    first, *others = (read_shaping(env, agent) for agent in agents)
    shaping = first if all(own == first for own in others) else {}  # a policy has one shaping for all of its seats
    return Probe(next(iter(agents.values())), None, EnvCosts(agents=len(agents)), shaping, agents), steps()


def _declared(task: Task, *spaces: Any) -> Spaces:
    for name, space in zip(_SPACES, spaces, strict=True):
        if not isinstance(space, gymnasium.Space):
            raise SettingsError(f"{task.name} needs an {name} that is a space from gymnasium.spaces.")
    return Spaces(select_keys(spaces[0], task.obs_keys), spaces[1])


def _check_first(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> bool:
    """The result is whether it came with a mask."""
    row = empty_row(input_columns(spaces), 1)
    spaces.write_obs(obs, row, 0)
    for problem in spaces.bad_rows(row).values():
        raise BadValue(problem)
    if (mask := spaces.find_mask(obs, info)) is not None:
        spaces.read_mask(mask)
    return mask is not None


def _refuse_late_mask(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> None:
    if not spaces.masked and spaces.find_mask(obs, info) is not None:
        raise SettingsError("The env gives an action_mask from step() but not from reset(). Return it from both.")


@contextlib.contextmanager
def _leaving_no_engine() -> Iterator[None]:
    """An env that fails or is interrupted while it is being built cannot be closed."""
    before = set(psutil.Process().children(recursive=True))
    try:
        yield
    except BaseException:
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.Error):
                process.kill()
        raise


def _is_stacked(task: Task, env: gymnasium.Env[Any, Any]) -> bool:
    """Only where it is certain, since another wrapper may change the older frames."""
    if type(env) is FrameStackObservation:
        return env.padding_type in ("reset", "zero") and isinstance(env.observation_space, gymnasium.spaces.Box)
    return task.protocol is not None


def _fastest(steps: Iterator[float], warn: Callable[[str], None]) -> float:
    """Of a few, and of at least two, since a first step often loads or compiles something."""
    times: list[float] = []
    try:
        for seconds in steps:
            pulse.beat()
            times.append(seconds)
            if len(times) >= _MAX_STEPS or (len(times) >= 2 and sum(times) >= _ENOUGH_SEC):
                break
    except SettingsError:
        raise
    except Exception:  # the workers decide whether the run survives such faults
        warn(f"The env failed in a trial step before training:\n{traceback.format_exc().rstrip()}")
    return min(times, default=0.0)


def _memory() -> int:
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
