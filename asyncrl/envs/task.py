"""A task: the recipe by which any process builds its envs."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium
from gymnasium.vector import VectorEnv

from asyncrl.envs.atari_protocol import Protocol
from asyncrl.envs.one_of import OneOf
from asyncrl.envs.parallel import Agent, is_parallel
from asyncrl.errors import RunError, SettingsError

Source = Literal["doom", "atari", "toy", "gymnasium", "code"]


@dataclass(frozen=True)
class Task:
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
    """The part of that which is in /dev/shm."""
    obs_keys: tuple[str, ...] = ()
    info_keys: tuple[str, ...] = ()
    native: Callable[[int], VectorEnv[Any, Any, Any]] | None = None
    """Builds a vector env of any width."""
    vector_width: int | None = None
    """The width of the vector env that the factory returns, once a probe has found that it returns one."""
    agents: tuple[Agent, ...] = ()
    """Its possible agents, once a probe has found that the factory returns a parallel env."""
    protocol: Protocol | None = None
    clip_rewards: bool = False
    cut_key: str | None = None
    """The entry of a vector env's `info` that ends the training episode, while the game and its score go on."""

    caution: str = ""
    """What to tell the user before it is trained on."""

    def build(self, index: int = 0, seed: int = 0, render_mode: str | None = None) -> Any:
        """The factory gets `env_index`, `seed` and `render_mode` only if it names them."""
        offered = {"env_index": index, "seed": seed, "render_mode": render_mode}
        signature = inspect.signature(self.factory)
        kwargs = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
        kwargs = {**kwargs, **self.kwargs}
        takes_any = self.agents and any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
        if render_mode and ("render_mode" in kwargs or takes_any):  # PettingZoo's factories name nothing
            kwargs["render_mode"] = render_mode
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise SettingsError(f"--env_kwargs do not fit {self.name}: {error}.") from None
        env = self.factory(**kwargs)
        if not (isinstance(env, gymnasium.Env | VectorEnv) or is_parallel(env, self.name)):
            raise SettingsError(
                f"{self.name} returned a {type(env).__name__}. It must return a gymnasium.Env or VectorEnv, "
                "or a PettingZoo ParallelEnv with possible_agents."
            )
        return env

    def make(self, index: int = 0, seed: int = 0, render_mode: str | None = None) -> Any:
        """One Gymnasium env or parallel env, whatever the factory returns."""
        env = self.build(index, seed, render_mode)
        return OneOf(env) if isinstance(env, VectorEnv) else env

    def score_facts(self, score: float | None) -> dict[str, float | None]:
        """What is reported beside a score."""
        return self.protocol.score_facts(score) if self.protocol else {}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn what the env raises into a RunError that names it and holds the traceback."""
        try:
            yield
        except (SettingsError, RunError):
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            extra = " asyncrl's own extra has it too: pip install '.[mujoco]'." * ("mujoco" in str(error).lower())
            raise SettingsError(f"{self.name} needs a package: {str(error).rstrip('.')}.{extra}") from None
        except Exception as error:
            raise RunError(f"The env {self.name} failed:\n{traceback.format_exc()}") from error
