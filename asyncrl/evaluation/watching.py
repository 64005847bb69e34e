"""Showing a policy as it plays."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from asyncrl.config.command_settings import EnjoySettings
from asyncrl.core.errors import SettingsError
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.episodes import Episode
from asyncrl.evaluation.player import Player
from asyncrl.evaluation.players import open_player
from asyncrl.evaluation.video import Screen, Video, Window, WindowClosed
from asyncrl.runs.lookup import PathLike

_DEFAULT_FPS = 30


def watch(run: PathLike, settings: EnjoySettings) -> None:
    _, player = open_player(run, settings, render_mode="rgb_array")
    screen: Screen = Video(Path(settings.video)) if settings.video else Window(f"asyncrl: {player.env_spec.name}")
    count = settings.episodes or (1 if settings.video else None)
    with contextlib.closing(player.env_spec), contextlib.closing(screen), contextlib.suppress(WindowClosed):
        for number, episode in enumerate(show_episodes(player, screen, count), 1):
            note = {1: ", won", 0.5: ", drawn", 0: ", lost", None: ""}[episode.outcome]
            if episode.capped:
                note += ", cut off"
            print(f"Episode {number}: score {episode.score:g} in {episode.steps} steps{note}", flush=True)
    if isinstance(screen, Video):
        print(f"Wrote {screen.path}")


def show_episodes(player: Player, screen: Screen, count: int | None) -> Iterator[Episode]:
    with _rendering(player.env_spec, player.make_env) as env:

        def show() -> None:
            for frame in _render(env, player.env_spec):
                screen.show(frame, getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS)

        for index in itertools.islice(itertools.count(), count):
            yield player.play(env, index, show)


def check_renders(env_spec: EnvSpec) -> None:
    with env_spec.wrap_errors(), _rendering(env_spec, lambda mode: env_spec.make(render_mode=mode)) as env:
        env.reset(seed=0)
        _render(env, env_spec)


@contextlib.contextmanager
def _rendering(env_spec: EnvSpec, make: Callable[[str], gymnasium.Env[Any, Any]]) -> Iterator[gymnasium.Env[Any, Any]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*render_mode")  # `_render` raises a clearer error
        # Doom draws several frames in a step, and showing them all is far smoother.
        with contextlib.closing(make("rgb_array_list" if env_spec.source == "doom" else "rgb_array")) as env:
            yield env


def _render(env: gymnasium.Env[Any, Any], env_spec: EnvSpec) -> list[np.ndarray]:
    with env_spec.wrap_errors():
        try:
            rendered: Any = env.render()
        except NotImplementedError:
            rendered = None
    frames = rendered if isinstance(rendered, list) else [rendered]
    if not all(isinstance(f, np.ndarray) and f.ndim == 3 and f.shape[2] in (3, 4) for f in frames):
        raise SettingsError(
            f"{env_spec.name} cannot render. Its factory must take render_mode, and with 'rgb_array' its render() must "
            "return a height x width x 3 array. To score without rendering, use evaluate, or leave out --eval_video."
        )
    return [frame[..., :3].astype(np.uint8, copy=False) for frame in frames]
