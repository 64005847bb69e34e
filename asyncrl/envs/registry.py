"""Resolving `--env` to an `EnvSpec`."""

import dataclasses
import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as GymSpec

from asyncrl.core import plugins, user_code
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.envs import envpool_tasks
from asyncrl.envs.atari import protocol as atari_protocol
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.envs.atari.scores import RANDOM_AND_HUMAN
from asyncrl.envs.doom.tasks import DOOM_MATCHES, DOOM_SCENARIOS, MATCH_FRAME_SKIP
from asyncrl.envs.named_wrappers import NamedWrapper, named_wrappers
from asyncrl.envs.registered_ids import export_ids, portable
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.suites import suite_of
from asyncrl.envs.toys import TOY_ENVS

_DOOM_ENGINE_BYTES, _DOOM_SHM_BYTES, _EMULATOR_BYTES = 8 << 20, 256 << 10, 1 << 20


def built_in_envs() -> dict[str, str]:
    """Each built-in env's name and description."""
    return {
        **{name: scenario.description for name, scenario in DOOM_SCENARIOS.items()},
        **{name: match.scenario.description for name, match in DOOM_MATCHES.items()},
        **{f"atari_{game}": game.replace("_", " ").title() for game in RANDOM_AND_HUMAN},
        "atari_pong_flicker": "Pong with one frame, blanked half the time. Any game takes this suffix",
        **{name: str(toy.__doc__) for name, toy in TOY_ENVS.items()},
    }


def refers_to_code(name: str) -> bool:
    """Whether resolving this env name would import or run code that the name specifies."""
    return ":" in name and not (name.startswith(envpool_tasks.PREFIX) or named_protocol(name))


def find_env_spec(
    env: str | Callable[..., Any], kwargs: Mapping[str, Any], settings: Mapping[str, Any] = {}
) -> EnvSpec:
    """Resolve an env name or factory. `settings` is any subset of the run's settings."""
    if isinstance(env, str) and (protocol := named_protocol(env)):
        env_spec = _atari_spec(env, protocol.with_overrides(kwargs, settings))
    else:
        env_spec = _non_atari_spec(env, kwargs)
        if env_spec.source in ("code", "gymnasium"):
            env_spec = dataclasses.replace(env_spec, registered_ids=export_ids())
        if atari := [name for name, value in settings.items() if name.startswith("atari_") and value is not None]:
            raise SettingsError(
                f"--{atari[0]} is for the built-in Atari envs, and {env_spec.name} is not one. Leave it out."
            )
    env_spec = dataclasses.replace(env_spec, critic_obs_keys=tuple(settings.get("critic_obs_keys", ())))
    if wrappers := named_wrappers(settings.get("env_wrappers", ())):
        env_spec = _with_wrappers(env_spec, wrappers)
    return dataclasses.replace(env_spec, obs_keys=settings.get("obs_keys", ()), info_keys=settings.get("info_keys", ()))


def _with_wrappers(env_spec: EnvSpec, wrappers: tuple[NamedWrapper, ...]) -> EnvSpec:
    fixes = {"atari": "Use the --atari_ settings, or a plain id such as Pong-v4.", "envpool": "Use its --env_kwargs."}
    if fix := fixes.get(env_spec.source):
        raise SettingsError(f"--env_wrappers cannot apply to {env_spec.name}, which is a native vector env. {fix}")
    for wrapper in wrappers:
        wrapper.check()
    frame_skip = env_spec.frame_skip * math.prod(wrapper.frame_skip for wrapper in wrappers)
    return dataclasses.replace(env_spec, wrappers=wrappers, native=None, frame_skip=frame_skip)


def _atari_spec(name: str, protocol: atari_protocol.AtariProtocol) -> EnvSpec:
    from asyncrl.envs.atari.env import AtariGames

    games = functools.partial(AtariGames, protocol)
    return EnvSpec(
        name,
        "atari",
        games,
        frame_skip=atari_protocol.FRAME_SKIP,
        env_bytes=_EMULATOR_BYTES,
        native=games,
        protocol=protocol,
        clip_rewards=protocol.clip_rewards,
        episode_end_key="life_lost",
    )


def _non_atari_spec(env: str | Callable[..., Any], kwargs: Mapping[str, Any]) -> EnvSpec:
    if callable(env):
        inner = env.func if isinstance(env, functools.partial) else env
        name = f"{getattr(inner, '__module__', None)}:{getattr(inner, '__qualname__', type(inner).__name__)}"
        return EnvSpec(name, "code", env, kwargs)
    if env in plugins.REGISTERED["env"]:
        return EnvSpec(env, "code", plugins.find("env", env), kwargs)
    if env in DOOM_SCENARIOS:
        from asyncrl.envs.doom import guidance
        from asyncrl.envs.doom.env import FRAME_SKIP, DoomEnv

        factory: Callable[..., Any] = functools.partial(DoomEnv, env)
        env_spec = EnvSpec(env, "doom", factory, kwargs, FRAME_SKIP, "score", _DOOM_ENGINE_BYTES, _DOOM_SHM_BYTES)
        guided = DOOM_SCENARIOS[env].guided and all(kwargs.get(key, True) for key in guidance.SHAPES)
        return dataclasses.replace(env_spec, optional_info=guidance.SHAPES if guided else {})
    if env in DOOM_MATCHES:
        from asyncrl.envs.doom.match import DoomBots, DoomPlayers

        single_player = DOOM_MATCHES[env].players == 1
        factory = functools.partial(DoomBots if single_player else DoomPlayers, env)
        return EnvSpec(env, "doom", factory, kwargs, MATCH_FRAME_SKIP, "score", _DOOM_ENGINE_BYTES, _DOOM_SHM_BYTES)
    if env in TOY_ENVS:
        return EnvSpec(env, "toy", TOY_ENVS[env], kwargs)
    if env.startswith(envpool_tasks.PREFIX):
        return envpool_tasks.envpool_spec(env, kwargs)
    if refers_to_code(env):
        return _code_spec(env, kwargs)
    return _gymnasium_spec(env, env, kwargs)


def _code_spec(env: str, kwargs: Mapping[str, Any]) -> EnvSpec:
    location, _, attribute = env.rpartition(":")
    if location.endswith(".py"):
        location = str(Path(location).expanduser().resolve())
    module = user_code.load(location)
    name = f"{location}:{attribute}"
    if attribute in gymnasium.registry:
        env_spec = _gymnasium_spec(name, attribute, kwargs)
        return dataclasses.replace(env_spec, source="code", factory=_LazyFactory(location, attribute), native=None)
    if not callable(getattr(module, attribute, None)):
        known = [*(key for key, value in vars(module).items() if callable(value)), *gymnasium.registry]
        raise SettingsError(
            f"{location} has no function, class or env id named {attribute!r}.{nearest(attribute, known)}"
        )
    return EnvSpec(name, "code", _LazyFactory(location, attribute), kwargs)


@dataclasses.dataclass(frozen=True)
class _LazyFactory:
    """A factory that is pickled by name, so that the worker runs the module's imports itself."""

    location: str
    attribute: str

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # inspect.signature follows this
        module = user_code.load(self.location)
        if self.attribute in gymnasium.registry:
            return functools.partial(_make_registered, gymnasium.spec(self.attribute))
        return getattr(module, self.attribute)

    def __call__(self, **kwargs: Any) -> Any:
        return self.__wrapped__(**kwargs)


def _gymnasium_spec(name: str, env_id: str, kwargs: Mapping[str, Any]) -> EnvSpec:
    if env_id not in gymnasium.registry and (suite := suite_of(env_id)):
        suite.register(env_id)
    if env_id not in gymnasium.registry:
        importlib.import_module("ale_py")  # registers the Atari ids
    if env_id not in gymnasium.registry:
        hint = nearest(env_id, [*built_in_envs(), *plugins.REGISTERED["env"], *gymnasium.registry])
        raise SettingsError(
            f"There is no env named {env_id!r}.{hint} `asyncrl list` shows the built-in tasks. "
            "For your own env, use module:Id-v0, module:factory or path/to/file.py:factory, "
            "or name the file that registers it with --plugin."
        )
    # The spec is sent to the workers, so an id that only this process has registered works there too.
    spec = portable(gymnasium.spec(env_id))
    skip = {**spec.kwargs, **kwargs}.get("frameskip")
    # Keyword arguments and wrappers are written for the single env, and its vector form may not take them.
    has_vector = spec.vector_entry_point and not (kwargs or spec.additional_wrappers)
    native = functools.partial(gymnasium.make_vec, spec) if has_vector else None
    factory = functools.partial(_make_registered, spec)
    return EnvSpec(name, "gymnasium", factory, kwargs, skip if type(skip) is int else 1, native=native)


def _make_registered(spec: GymSpec, /, render_mode: str | None = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    if render_mode:
        kwargs["render_mode"] = render_mode
    try:
        # Spaces and observations are checked here anyway, with errors in place of warnings.
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except TypeError as error:
        if "unexpected keyword argument 'render_mode'" in str(error):
            raise SettingsError(f"{spec.id} cannot render: it takes no render_mode. Use evaluate.") from None
        if any(f"unexpected keyword argument '{key}'" in str(error) for key in kwargs):
            raise SettingsError(f"--env_kwargs do not fit {spec.id}: {str(error).split(' was raised')[0]}.") from None
        raise
