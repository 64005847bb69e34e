"""EnvPool's tasks as Gymnasium vector envs. EnvPool is imported only when a task is used."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from asyncrl.core.errors import SettingsError, nearest
from asyncrl.envs.spec import EnvSpec
from asyncrl.system.threads import environment

PREFIX = "envpool:"

_ATARI_FRAMES_PER_SECOND = 60
_RESERVED = {
    **dict.fromkeys(("num_envs", "batch_size"), "Use --num_envs."),
    **dict.fromkeys(("seed", "env_seed"), "Use --seed."),
    **dict.fromkeys(("num_threads", "thread_affinity_offset"), "Each worker steps its envs on one thread."),
    **dict.fromkeys(("render_mode", "render_env_id"), "Use enjoy to render."),
    **dict.fromkeys(("env_type", "gym_reset_return_info", "max_num_players"), "Leave it out."),
}
_TRAINING_ONLY = {"reward_clip": False, "episodic_life": False}
"""Atari options that asyncrl applies in place of EnvPool, where they would hide a game's score."""
_TRIAL = """
import pickle, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path[:], task_id, options = pickle.load(sys.stdin.buffer)
try:
    import envpool
    pool = envpool.make(task_id, "gymnasium", num_threads=1, **options)
    pool.reset()
    if options.get("render_mode"):
        pool.render()
except Exception as error:
    sys.exit(str(error))
"""


def envpool_spec(name: str, kwargs: Mapping[str, Any]) -> EnvSpec:
    """The spec of `envpool:Id`. Raises SettingsError if the task cannot run with `kwargs`."""
    task_id = name.removeprefix(PREFIX)
    task = _checked_task(task_id, kwargs)
    if kwargs and (error := _trial_error(task_id, kwargs)):
        raise SettingsError(f"--env_kwargs do not fit {name}. EnvPool says: {error}")
    atari = _is_atari(task)
    return EnvSpec(
        name,
        "envpool",
        functools.partial(EnvPoolTask, task_id, 1),
        kwargs,
        frame_skip=task.config.frame_skip if atari else 1,  # MuJoCo's frame_skip counts physics steps
        native=functools.partial(EnvPoolTask, task_id, **kwargs),
        clip_rewards=atari and bool(task.config.reward_clip),
        episode_end_key="life_lost" if atari and task.config.episodic_life else None,
    )


class EnvPoolTask(VectorEnv[Any, Any, Any]):
    """A pool with one thread. EnvPool takes its seed at construction, so a seeded `reset` builds a new pool.

    Atari rewards are raw and an episode is a whole game. `info["life_lost"]` marks the loss of a life.
    """

    def __init__(self, task_id: str, num_envs: int, /, render_mode: str | None = None, **kwargs: Any) -> None:
        task = _import_envpool().make_spec(task_id, **kwargs)
        self._task_id, self.num_envs, self.render_mode = task_id, num_envs, render_mode
        self._atari = _is_atari(task)
        self._options = kwargs | {"render_mode": render_mode} | (_TRAINING_ONLY if self._atari else {})
        self._pool: Any = None
        if render_mode and (error := _trial_error(task_id, self._options | {"render_mode": "rgb_array"})):
            raise SettingsError(
                f"{PREFIX}{task_id} cannot render here. To score without rendering, use evaluate, or leave out "
                f"--eval_video. EnvPool says: {error}"
            )
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}
        if self._atari:
            self.metadata["render_fps"] = _ATARI_FRAMES_PER_SECOND / task.config.frame_skip
        with _without_bound_warnings():
            self.single_observation_space = task.gymnasium_observation_space
            self.single_action_space = task.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or self._pool is None:
            self.close_extras()
            first_seed = int(self.np_random.integers(2**31 - self.num_envs))  # EnvPool counts up from it, in int32
            self._pool = _import_envpool().make(
                self._task_id, "gymnasium", num_envs=self.num_envs, num_threads=1, seed=first_seed, **self._options
            )
        with _without_bound_warnings():
            obs, info = self._pool.reset()
        self._lives = info.get("lives")
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if isinstance(space := self.single_action_space, Discrete):
            actions = np.asarray(actions)
            if actions.min() < space.start or actions.max() >= space.start + space.n:  # EnvPool does not check
                raise ValueError(f"{self._task_id} has the actions {space}, and got {actions}")
        obs, rewards, terminated, truncated, info = self._pool.step(actions)
        if self._atari:  # some games count down to 0 lives a little before they end
            info["life_lost"] = (info["lives"] < self._lives) & (info["lives"] > 0)
            self._lives = info["lives"]
        return obs, rewards, terminated, truncated, info

    def render(self) -> Any:
        frames = self._pool.render(np.arange(self.num_envs)) if self.render_mode else None
        return None if frames is None else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool = None  # its threads end with it


@functools.cache
def _import_envpool() -> ModuleType:
    import matplotlib

    # The import sets these if they are unset, and would point Matplotlib at a fixed folder in /tmp.
    variables = {"MPLCONFIGDIR": matplotlib.get_cachedir(), "MPLBACKEND": "Agg", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    try:
        with environment({name: os.environ.get(name, value) for name, value in variables.items()}):
            return importlib.import_module("envpool")
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"An {PREFIX} env needs the package {error.name}. asyncrl's envpool extra has it: pip install '.[envpool]'."
        ) from None


def _checked_task(task_id: str, kwargs: Mapping[str, Any]) -> Any:
    """EnvPool's own spec of the task."""
    envpool, name = _import_envpool(), PREFIX + task_id
    if task_id not in (known := envpool.list_all_envs()):
        raise SettingsError(
            f"EnvPool has no task named {task_id!r}.{nearest(task_id, known, PREFIX)} "
            "envpool.list_all_envs() lists its tasks."
        )
    try:
        task = envpool.make_spec(task_id)
    except ImportError as error:  # a system library is missing
        raise SettingsError(f"{name} cannot be loaded. {error}") from None
    # Their options name the engine's executable, and a saved run must not be able to choose a program to run.
    if type(task).__name__ == "VizdoomEnvSpec":
        raise SettingsError(f"EnvPool's Doom tasks, such as {task_id}, are not supported. Use the built-in doom_ envs.")
    if task.config.max_num_players > 1:
        raise SettingsError(f"{name} has several players, and only EnvPool's single-player tasks are supported.")
    for key in kwargs:
        if key in _RESERVED:
            raise SettingsError(f"asyncrl sets EnvPool's {key} itself, so --env_kwargs cannot. {_RESERVED[key]}")
    try:
        return envpool.make_spec(task_id, **kwargs)
    except TypeError as error:
        defaults = {key: value for key, value in task.config._asdict().items() if key not in _RESERVED}
        if unknown := next((key for key in kwargs if f"keyword argument '{key}'" in str(error)), None):
            problem = f"it has no option {unknown!r}.{nearest(unknown, defaults)} It has {', '.join(defaults)}"
        else:
            examples = {key: defaults[key] for key in kwargs if key in defaults}
            problem = f"a value has the wrong type. The defaults are {examples}"
    except (ValueError, RuntimeError) as error:
        problem = str(error).rstrip(".")
    raise SettingsError(f"--env_kwargs do not fit {name}: {problem}.")


def _trial_error(task_id: str, options: Mapping[str, Any]) -> str | None:
    """Try the task in another process, since EnvPool ends its process on a bad value, or if it finds no OpenGL."""
    return _run_trial(pickle.dumps((sys.path, task_id, dict(options))))


@functools.cache
def _run_trial(arguments: bytes) -> str | None:
    import matplotlib

    trial = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", "-c", _TRIAL],
        input=arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"MPLCONFIGDIR": matplotlib.get_cachedir()},
    )
    if not trial.returncode:
        return None
    message = trial.stdout.decode(errors="replace").partition("***")[0].strip()  # a C++ stack follows the stars
    return message.rpartition("\n")[2] or f"nothing, and ends its process with status {trial.returncode}."


def _without_bound_warnings() -> AbstractContextManager[object]:
    """EnvPool builds its float32 spaces from float64 bounds, which Gymnasium warns of."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _is_atari(task: Any) -> bool:
    return type(task).__name__ == "AtariEnvSpec"
