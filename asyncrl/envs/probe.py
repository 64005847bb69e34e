"""Building one env to learn its spaces and what it costs. It is closed before any other is built."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium.wrappers import FrameStackObservation

from asyncrl import pulse
from asyncrl.config.kinds import EnvCosts
from asyncrl.envs.one_of import OneOf
from asyncrl.envs.task import Task
from asyncrl.envs.values import select_keys
from asyncrl.errors import SettingsError
from asyncrl.spaces import BadValue, Spaces
from asyncrl.trajectory import empty_row, input_columns

_MAX_STEPS, _ENOUGH_SEC = 5, 0.2


@dataclass(frozen=True)
class Probe:
    spaces: Spaces
    vector_width: int | None
    costs: EnvCosts


def probe(task: Task, timed: bool = False, warn: Callable[[str], None] = print) -> Probe:
    memory = _memory()
    with task.blamed(), _leaving_no_engine(), contextlib.closing(task.make()) as env:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise SettingsError(f"{task.name} needs an {name} that is a space from gymnasium.spaces.")
        spaces = Spaces(select_keys(env.observation_space, task.obs_keys), env.action_space)
        pulse.beat()
        first = env.reset(seed=0)
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
            raise SettingsError(f"reset() of {task.name} must return (observation, info), as in Gymnasium.")
        try:
            row = empty_row(input_columns(spaces), 1)
            spaces.write_obs(first[0], row, 0)
            for problem in spaces.bad_rows(row).values():
                raise BadValue(problem)
            if (mask := spaces.find_mask(*first)) is not None:
                spaces.read_mask(mask)
        except BadValue as error:
            raise SettingsError(f"After a reset of {task.name}, {error}. Mend the env or its space.") from None
        spaces = Spaces(spaces.observation_space, env.action_space, mask is not None, _is_stacked(task, env))
        vector_width = env.envs.num_envs if isinstance(env, OneOf) else None
        step, width = _time_a_step(env, spaces, *first, warn) if timed else 0.0, vector_width or 1
        costs = EnvCosts(width, step / width, task.env_bytes or max(_memory() - memory, 0) // width)
        return Probe(spaces, vector_width, costs)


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


def _time_a_step(
    env: gymnasium.Env[Any, Any], spaces: Spaces, obs: Any, info: Mapping[str, Any], warn: Callable[[str], None]
) -> float:
    """The fastest of a few, and of at least two, since a first step often loads or compiles something."""
    times: list[float] = []
    late_mask = False
    random = np.random.default_rng(0)
    try:
        while len(times) < 2 or (len(times) < _MAX_STEPS and sum(times) < _ENOUGH_SEC):
            pulse.beat()
            mask = spaces.read_mask(spaces.find_mask(obs, info))[None] if spaces.masked else None
            action = spaces.decode_actions(spaces.random_actions(random, 1, mask))[0]
            started = time.perf_counter()
            obs, _, terminated, truncated, info = env.step(action)
            times.append(time.perf_counter() - started)
            late_mask |= not spaces.masked and spaces.find_mask(obs, info) is not None
            if terminated or truncated:
                obs, info = env.reset()
    except Exception:  # the workers decide whether the run survives such faults
        warn(f"The env failed in a trial step before training:\n{traceback.format_exc().rstrip()}")
    pulse.beat()
    if late_mask:
        raise SettingsError("The env gives an action_mask from step() but not from reset(). Return it from both.")
    return min(times, default=0.0)


def _memory() -> int:
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
