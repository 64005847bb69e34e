"""The env spec: a picklable description from which any process can build the env."""

import copy
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
from gymnasium.vector import VectorEnv

from asyncrl.core.errors import RunError, SettingsError, Stopped
from asyncrl.core.user_code import describe_exit
from asyncrl.envs.atari.protocol import AtariProtocol
from asyncrl.envs.named_wrappers import NamedWrapper, apply_wrappers
from asyncrl.envs.parallel import Agent
from asyncrl.envs.registered_ids import import_ids
from asyncrl.envs.single_env_view import SingleEnvView
from asyncrl.envs.tensor.detection import as_tensor_env
from asyncrl.envs.wrappers import adapt

if TYPE_CHECKING:
    from asyncrl.envs.tensor.env import TensorEnv

Source = Literal["doom", "atari", "toy", "gymnasium", "envpool", "code"]


@dataclass(frozen=True)
class EnvSpec:
    name: str
    source: Source
    factory: Callable[..., Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    frame_skip: int = 1
    score_key: str | None = None
    """The entry of `info` that is the episode's score so far. Without one, the score is the sum of the rewards."""
    env_bytes: int = 0
    """Memory that one env is known to take."""
    shm_bytes: int = 0
    """How much of `env_bytes` is in /dev/shm."""
    obs_keys: tuple[str, ...] = ()
    critic_obs_keys: tuple[str, ...] = ()
    info_keys: tuple[str, ...] = ()
    optional_info: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of entries of `info` that take time to compute. A keyword of the same name turns one on."""
    wrappers: tuple[NamedWrapper, ...] = ()
    native: Callable[[int], VectorEnv[Any, Any, Any]] | None = None
    """Builds a vector env of any width."""
    vector_width: int | None = None
    """The width of the vector env that the factory returns, once a probe has found that it returns one."""
    agents: tuple[Agent, ...] = ()
    """The env's possible agents, once a probe has found that the factory returns a multi-agent env."""
    turn_based: bool = False
    """Whether the probe has found that those agents take turns."""
    protocol: AtariProtocol | None = None
    clip_rewards: bool = False
    episode_end_key: str | None = None
    """The entry of a vector env's `info` that ends the training episode, while the game and its score go on."""
    registered_ids: Mapping[str, bytes] = field(default_factory=dict)
    """The Gymnasium ids that the factory may use, and that a worker would otherwise lack."""
    tensor_env: "TensorEnv | None" = None
    """The factory's result, once a probe has found it to be a tensor env. It is built only once, and stays open."""

    def build(self, index: int = 0, seed: int = 0, render_mode: str | None = None, **extra: Any) -> Any:
        """Call the factory, passing `env_index`, `seed` and `render_mode` only if its signature has them.

        A factory that takes a single dict, as RLlib's do, gets `kwargs` as that dict. Each env gets a deep copy.
        A tensor env is returned as a vector env.
        """
        if self.tensor_env:
            return _vector_view(self.tensor_env, owns=False)
        import_ids(self.registered_ids)
        offered = {"env_index": index, "seed": seed, "render_mode": render_mode, **extra}
        signature = inspect.signature(self.factory)
        kwargs = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
        env_kwargs = copy.deepcopy(dict(self.kwargs))
        kwargs |= _as_arguments(signature, kwargs, env_kwargs)
        takes_any = self.agents and any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
        if render_mode and ("render_mode" in kwargs or takes_any):  # PettingZoo's factories take only **kwargs
            kwargs["render_mode"] = render_mode
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise SettingsError(f"--env_kwargs do not fit {self.name}: {error}.") from None
        env = self.factory(**kwargs)
        if tensor_env := as_tensor_env(env, self.name):
            if self.wrappers:
                tensor_env.close()
                raise SettingsError(
                    f"--env_wrappers cannot apply to {self.name}, which is a tensor env. Wrap it in its factory."
                )
            return _vector_view(tensor_env, owns=True)
        if self.wrappers and (isinstance(env, gymnasium.Env | VectorEnv) or hasattr(env, "possible_agents")):
            env = apply_wrappers(env, self.wrappers, self.name)
        if isinstance(env, gymnasium.Env | VectorEnv):
            return adapt(env)
        if not hasattr(env, "possible_agents"):
            if any(base.__module__.partition(".")[0] == "gym" for base in type(env).__mro__):
                raise SettingsError(old_gym_message(self.name, "it is a gym.Env"))
            raise SettingsError(
                f"{self.name} returned a {type(env).__name__}. It must return a gymnasium.Env or VectorEnv, "
                "a PettingZoo ParallelEnv or AECEnv with possible_agents, or a tensor env with num_envs, device, "
                "single_observation_space, single_action_space, reset and step."
            )
        return env

    def make(self, index: int = 0, seed: int = 0, render_mode: str | None = None) -> Any:
        """One Gymnasium env or multi-agent env, whatever the factory returns."""
        env = self.build(index, seed, render_mode)
        return SingleEnvView(env) if isinstance(env, VectorEnv) else env

    def giving_info(self, keys: Collection[str]) -> "EnvSpec":
        """The same env, with those of its optional entries that are among `keys`."""
        return replace(self, kwargs={**self.kwargs, **{key: True for key in self.optional_info if key in keys}})

    def close(self) -> None:
        if self.tensor_env:
            with self.wrap_errors():
                self.tensor_env.close()

    def score_metrics(self, score: float | None) -> dict[str, float | None]:
        """Metrics derived from a score, such as Atari's human-normalised score."""
        return self.protocol.score_metrics(score) if self.protocol else {}

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Turn what the env raises into a RunError that names it and holds the traceback."""
        try:
            yield
        except (SettingsError, RunError, Stopped):
            raise
        except SystemExit as error:
            raise SettingsError(describe_exit(f"The env {self.name}", error)) from None
        except gymnasium.error.DependencyNotInstalled as error:
            is_mujoco = "mujoco" in str(error).lower()
            extra = " asyncrl's mujoco extra has it too: pip install '.[mujoco]'." if is_mujoco else ""
            raise SettingsError(f"{self.name} needs a package: {str(error).rstrip('.')}.{extra}") from None
        except Exception as error:
            if self.wrappers and _raised_by_wrapper(error):
                raise SettingsError(
                    f"--env_wrappers do not fit {self.name}: {error!r}. Check their keywords and their order."
                ) from None
            raise RunError(f"The env {self.name} failed:\n{traceback.format_exc()}") from error


def old_gym_message(name: str, evidence: str) -> str:
    return (
        f"{name} follows the old Gym API: {evidence}. Port it to Gymnasium, where reset(seed=, options=) returns "
        "(observation, info) and step returns (observation, reward, terminated, truncated, info). Or wrap it with "
        "Shimmy (pip install shimmy): shimmy.GymV21CompatibilityV0(env=...), or GymV26CompatibilityV0 for Gym 0.26."
    )


def _raised_by_wrapper(error: Exception) -> bool:
    """Whether one of Gymnasium's wrappers failed in its own work, and not in the env below it."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [name for name in modules if not name.startswith(("numpy", "gymnasium.spaces", "gymnasium.vector.utils"))]
    return callers[-1].startswith("gymnasium.wrappers")


def _vector_view(tensor_env: "TensorEnv", owns: bool) -> VectorEnv[Any, Any, Any]:
    from asyncrl.envs.tensor.vector_view import VectorView  # it imports torch

    return VectorView(tensor_env, owns)


def _as_arguments(signature: inspect.Signature, offered: Mapping[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` as they are, or as one argument if the factory's only parameter is a config that they do not name."""
    parameters = [x for name, x in signature.parameters.items() if name not in offered]
    if len(parameters) != 1 or parameters[0].kind is not parameters[0].POSITIONAL_OR_KEYWORD:
        return kwargs
    name = parameters[0].name
    is_config = name == "_" or name.lower().endswith(("config", "cfg", "ctx", "context"))
    wanted = kwargs or parameters[0].default is parameters[0].empty
    return {name: kwargs} if is_config and wanted and name not in kwargs else kwargs
