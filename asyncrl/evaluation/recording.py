"""`asyncrl.record_video`."""

import base64
import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncrl.config.command_settings import RecordSettings
from asyncrl.config.fields import build
from asyncrl.evaluation.players import open_player
from asyncrl.evaluation.video import Video
from asyncrl.evaluation.watching import show_episodes
from asyncrl.runs.lookup import PathLike


@dataclass(frozen=True)
class Recording:
    """A video of a policy. As the last value of a notebook's cell, it plays there."""

    scores: list[float]
    """The score of each episode."""
    path: Path | None
    """The file that was written, if one was asked for."""
    data: bytes = field(repr=False)
    """The encoded video."""

    def _repr_html_(self) -> str:
        encoded = base64.b64encode(self.data).decode()
        if self.path and self.path.suffix.lower() == ".gif":
            return f'<img alt="The policy playing" src="data:image/gif;base64,{encoded}">'
        source = f"data:video/mp4;base64,{encoded}"
        return f'<video controls autoplay muted loop style="max-width: 100%" src="{source}"></video>'


def record_video(run_dir: PathLike, path: PathLike | None = None, **settings: Any) -> Recording:
    """Record a policy as it plays, with no display. `path` is a .mp4 or .gif file to keep the video in.

    The keywords are `enjoy`'s flags: episodes (1 by default), env, env_wrappers, eval_env_kwargs, plugin,
    deterministic, checkpoint, policy, opponent, seed and max_episode_steps.
    """
    options = build(RecordSettings, settings)
    _, player = open_player(run_dir, options, render_mode="rgb_array")
    with contextlib.closing(player.env_spec), tempfile.TemporaryDirectory(prefix="asyncrl-video-") as folder:
        with contextlib.closing(Video(Path(path or Path(folder, "video.mp4")))) as video:
            scores = [episode.score for episode in show_episodes(player, video, options.episodes)]
        return Recording(scores, video.path if path else None, video.path.read_bytes())
