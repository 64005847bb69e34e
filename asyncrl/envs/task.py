"""A task: the recipe by which any process builds one env."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium

from asyncrl.errors import RunError, SettingsError
from asyncrl.spaces import BadValue, Spaces
from asyncrl.trajectory import empty_row, input_columns

Source = Literal["doom", "toy", "gymnasium", "code"]


@dataclass(frozen=True)
class Task:
    name: str
    source: Source
    factory: Callable[..., Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    frame_skip: int = 1
    score_key: str | None = None
    """The entry of `info` that is the episode's score so far. Without one, the score is the return."""
    env_bytes: int = 0
    """Memory that one env is known to take."""

    def make(self, index: int = 0, seed: int = 0, render_mode: str | None = None) -> gymnasium.Env[Any, Any]:
        """Build an env. The factory gets `env_index`, `seed` and `render_mode` only if it names them."""
        offered = {"env_index": index, "seed": seed, "render_mode": render_mode}
        signature = inspect.signature(self.factory)
        kwargs = {name: value for name, value in offered.items() if name in signature.parameters and value is not None}
        kwargs = {**kwargs, **self.kwargs}
        if render_mode and "render_mode" in kwargs:
            kwargs["render_mode"] = render_mode
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise SettingsError(f"--env_kwargs do not fit {self.name}: {error}.") from None
        env = self.factory(**kwargs)
        if not isinstance(env, gymnasium.Env):
            raise SettingsError(
                f"{self.name} returned a {type(env).__name__}. It must return one env, a subclass of gymnasium.Env."
            )
        return env

    def probe(self, seed: int = 0) -> Spaces:
        """Build one env, check its spaces and first observation, and close it."""
        with self.blamed(), closing(self.make(seed=seed)) as env:
            for name in ("observation_space", "action_space"):
                if not isinstance(getattr(env, name, None), gymnasium.Space):
                    raise SettingsError(f"{self.name} needs an {name} that is a space from gymnasium.spaces.")
            spaces = Spaces(env.observation_space, env.action_space)
            first = env.reset(seed=seed)
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
                raise SettingsError(f"reset() of {self.name} must return (observation, info), as in Gymnasium.")
            try:
                row = empty_row(input_columns(spaces), 1)
                spaces.write_obs(first[0], row, 0)
                for problem in spaces.bad_rows(row).values():
                    raise BadValue(problem)
                if (mask := spaces.find_mask(*first)) is not None:
                    spaces.read_mask(mask)
            except BadValue as error:
                raise SettingsError(f"After a reset of {self.name}, {error}. Mend the env or its space.") from None
            return Spaces(env.observation_space, env.action_space, masked=mask is not None)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn what the env raises into a RunError that names it and holds the traceback."""
        try:
            yield
        except (SettingsError, RunError):
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            raise SettingsError(f"{self.name} needs a package: {error}") from None
        except Exception as error:
            raise RunError(f"The env {self.name} failed:\n{traceback.format_exc()}") from error
