"""Playing whole episodes of a checkpoint, one after another, so that short ones are not favoured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch

from asyncrl.config.playing import PlaySettings
from asyncrl.envs.vector import read_reward
from asyncrl.errors import SettingsError
from asyncrl.playing.policy import Policy
from asyncrl.playing.rebuild import task_of
from asyncrl.playing.source import PathLike, open_checkpoint
from asyncrl.seeds import derive_seed
from asyncrl.spaces import Spaces


@dataclass(frozen=True)
class Episode:
    score: float
    steps: int
    capped: bool


@contextmanager
def _one_thread() -> Iterator[None]:
    """One observation is too little to share out, and idle threads would spin on the core that the env needs."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Player:
    def __init__(self, run: PathLike, settings: PlaySettings) -> None:
        self._settings = settings
        self.checkpoint_path, checkpoint = open_checkpoint(run, settings.checkpoint)
        self.trained_steps: int = checkpoint["progress"]["steps"]
        self.task = task_of(checkpoint["config"], settings.env)
        self._spaces = self.task.probe()
        if mismatch := self._spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
            raise SettingsError(f"{self.task.name} does not fit this policy: {mismatch}. Check --env.")
        self._policy = Policy(checkpoint, derive_seed(settings.seed, "playing actions"))

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env[Any, Any]:
        with self.task.blamed():
            return self.task.make(seed=derive_seed(self._settings.seed, "playing env"), render_mode=render_mode)

    @_one_thread()
    def play(self, env: gymnasium.Env[Any, Any], index: int, after_step: Callable[[], None] = lambda: None) -> Episode:
        """Play the episode that `index` and the seed pick. `after_step` is called after the reset too."""
        s = self._settings
        with self.task.blamed():
            obs, info = env.reset(seed=derive_seed(s.seed, "playing episode", index))
        after_step()
        state, reward, total, steps, ended = None, 0.0, 0.0, 0, False
        while not ended and steps < s.max_episode_steps:
            with self.task.blamed():
                action, state = self._policy.act(obs, state, s.deterministic, reward, self._spaces.find_mask(obs, info))
                obs, paid, terminated, truncated, info = env.step(action)
                reward = read_reward(paid)
            total, steps, ended = total + reward, steps + 1, terminated or truncated
            after_step()
        return Episode(float(info[self.task.score_key]) if self.task.score_key else total, steps, not ended)
