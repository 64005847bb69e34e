"""The evaluator: scores the checkpoints that the learner sends it, on envs of its own."""

import logging
from collections.abc import Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from asyncrl.config.command_settings import EvaluateSettings
from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.episodes import Episode
from asyncrl.evaluation.players import make_player
from asyncrl.evaluation.scoring import play_sample, summarize
from asyncrl.runs.checkpoints import read_checkpoint
from asyncrl.runs.folder import RunFolder
from asyncrl.shared_mem.queues import drain
from asyncrl.workers.component import Component, ComponentSpec, Emit, Healthy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluatorSpec(ComponentSpec[Connection]):
    """The evaluator's handle is its connection to the learner."""

    config: Config
    env_spec: EnvSpec
    run: RunFolder
    env_indices: range
    """The `env_index` of each env that it may build."""
    restarted: bool

    def build(self, handles: Connection, emit: Emit) -> Component:
        return Evaluator(self, handles, emit)


class Evaluator(Component):
    """Answers each checkpoint with a summary that has its `steps`, or None on failure.

    Each `step` plays all the envs until the next episode in order has ended.
    """

    def __init__(self, spec: EvaluatorSpec, learner: Connection, emit: Emit) -> None:
        self._config, self._env_spec, self._run = spec.config, spec.env_spec, spec.run
        self._env_indices = spec.env_indices
        self._learner, self._emit = learner, emit
        self._playing: Generator[Episode] | None = None
        self._episodes: list[Episode] = []
        self._steps = 0
        if spec.restarted:  # whatever the last evaluator was scoring is lost
            drain(learner)
            learner.send(None)

    def step(self, timeout: float) -> None:
        if not self._playing:
            if self._learner.poll(timeout):
                self._playing, self._episodes = self._play(self._learner.recv()), []
            return
        try:
            self._episodes.append(next(self._playing))
            return
        except StopIteration:
            c = self._config
            summary = summarize(self._episodes, self._env_spec, c.eval_deterministic, c.eval_opponent)
            del summary["scores"]  # they could fill the pipe, which would deadlock serial mode
            self._learner.send(summary | {"steps": self._steps})
            self._emit(Healthy())
        except (RunError, SettingsError, OSError) as error:
            logger.warning(f"An evaluation failed, and has no score. {error}")
            self._learner.send(None)
        self._playing = None

    def close(self) -> None:
        if self._playing:
            self._playing.close()

    def _play(self, path: Path) -> Generator[Episode]:
        c, checkpoint = self._config, read_checkpoint(path)
        steps = self._steps = checkpoint["progress"]["steps"]
        settings = EvaluateSettings(
            seed=derive_seed(c.seed, "evaluation", steps),
            deterministic=c.eval_deterministic,
            max_episode_steps=c.eval_max_episode_steps,
            episodes=c.eval_episodes,
            frames=c.eval_frames,
            opponent=c.eval_opponent,
        )
        player = make_player(self._run.path, checkpoint, self._env_spec, settings, self._env_indices)
        video = self._run.of_policy(checkpoint["policy"]).videos / f"step_{steps:012d}.mp4"
        episodes = play_sample(player, settings, video if c.eval_video else None)
        yield from list(episodes) if self._env_spec.tensor_env else episodes  # training shares that env
