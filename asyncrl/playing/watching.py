"""Showing a policy as it plays."""

import contextlib
import itertools
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from asyncrl.config.playing import EnjoySettings
from asyncrl.envs.task import Task
from asyncrl.errors import SettingsError
from asyncrl.playing.episodes import Player
from asyncrl.playing.screens import Closed, Screen, Video, Window
from asyncrl.playing.source import PathLike

_DEFAULT_FPS = 30


def watch(run: PathLike, settings: EnjoySettings) -> None:
    player = Player(run, settings)
    screen: Screen = Video(Path(settings.video)) if settings.video else Window(f"asyncrl: {player.task.name}")
    episodes = settings.episodes or (1 if settings.video else None)
    with contextlib.closing(screen), contextlib.suppress(Closed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*render_mode")  # _render has a clearer word on that
        # Doom draws several frames in a step, and showing them all is far smoother.
        with player.make_env("rgb_array_list" if player.task.source == "doom" else "rgb_array") as env:

            def show() -> None:
                for frame in _render(env, player.task):
                    screen.show(frame, env.metadata.get("render_fps") or _DEFAULT_FPS)

            for index in itertools.islice(itertools.count(), episodes):
                episode = player.play(env, index, show)
                note = ", cut off by --max_episode_steps" * episode.capped
                print(f"Episode {index + 1}: score {episode.score:g} in {episode.steps} steps{note}", flush=True)
    if isinstance(screen, Video):
        print(f"Wrote {screen.path}")


def _render(env: gymnasium.Env[Any, Any], task: Task) -> list[np.ndarray]:
    with task.blamed():
        try:
            rendered: Any = env.render()
        except NotImplementedError:
            rendered = None
    frames = rendered if isinstance(rendered, list) else [rendered]
    if not all(isinstance(f, np.ndarray) and f.ndim == 3 and f.shape[2] in (3, 4) for f in frames):
        raise SettingsError(
            f"{task.name} cannot render. Its factory must take render_mode, and with 'rgb_array' its render() must "
            "return a height x width x 3 array. To see scores without pictures, use evaluate."
        )
    return [frame[..., :3].astype(np.uint8, copy=False) for frame in frames]
