"""A checkpoint with the envs that it plays on."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

from asyncrl.config.command_settings import MAX_EVAL_ENVS, PlaySettings
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.seeds import PrivateGlobals, derive_seed, seeded_globals
from asyncrl.core.spaces import Spaces
from asyncrl.core.user_threads import in_background
from asyncrl.envs.single_env_view import SingleEnvView
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.episodes import Episode, EpisodeRunner
from asyncrl.evaluation.eval_envs import EnvList, EvalEnvs, SubEnvs
from asyncrl.evaluation.policy import Policy
from asyncrl.evaluation.quota import Quota
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.system.heartbeat import beat
from asyncrl.system.threads import torch_threads

logger = logging.getLogger(__name__)


def default_num_envs(training_envs: int, policies: int) -> int:
    """How many envs evaluate one policy. Training has shown that this many can exist at once."""
    return min(max(training_envs // policies, 1), MAX_EVAL_ENVS)


def plays_sub_envs(env_spec: EnvSpec) -> bool:
    """Whether the factory's vector env is built once.

    A built-in Atari env is built once for each game, since a wide one would keep emulating the games that have ended.
    """
    return env_spec.vector_width is not None and env_spec.source != "atari"


class Player:
    """`env_indices` has the `env_index` of each env that may be built."""

    def __init__(
        self, checkpoint: Checkpoint, env_spec: EnvSpec, settings: PlaySettings, env_indices: range, device: str
    ) -> None:
        self.env_spec, self._settings, self._env_indices = env_spec, settings, env_indices
        self.trained_steps: int = checkpoint["progress"]["steps"]
        self._spaces = Spaces.from_description(checkpoint["spaces"])
        self._policy = Policy(checkpoint, derive_seed(settings.seed, "playing actions"), device)
        self._globals = PrivateGlobals()

    def make_env(self, render_mode: str | None = None, position: int = 0) -> Any:
        beat()
        seed = derive_seed(self._settings.seed, "playing env", *([position] if position else []))
        with self.env_spec.wrap_errors(), seeded_globals(seed), in_background():
            return self.env_spec.make(self._env_indices[position], seed, render_mode)

    def play(self, env: Any, index: int, after_step: Callable[[], None] = lambda: None) -> Episode:
        """Play the one episode that `index` and the seed pick. `after_step` is called after the reset too."""
        if isinstance(env, SingleEnvView):  # the envs of a vector env may differ, so episodes rotate through them
            env.followed = index % env.envs.num_envs
        envs = EnvList([env], self._spaces, self.env_spec.episode_end_key, self._settings.seed)
        with self._playing():
            return self._runner(envs, Quota(index + 1), index, after_step).finish(index)

    def play_all(self, quota: Quota, first: int) -> Generator[Episode]:
        """Build envs, and yield in order the episodes that count, from number `first` on."""
        with contextlib.ExitStack() as stack:
            envs = self._build_envs(min(len(self._env_indices), quota.most - first), stack)
            runner, index = self._runner(envs, quota, first), first
            while quota.counts(index):
                with self._playing():
                    episode = runner.finish(index)
                yield episode
                index += 1

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        # The number of threads can change how sums are rounded, and idle ones would spin on the envs' core.
        with torch_threads(1), self._globals.in_use(), in_background():
            yield

    def _runner(
        self, envs: EvalEnvs, quota: Quota, first: int, after_step: Callable[[], None] = lambda: None
    ) -> EpisodeRunner:
        return EpisodeRunner(self._policy, self._spaces, envs, self.env_spec, self._settings, quota, first, after_step)

    def _build_envs(self, count: int, stack: contextlib.ExitStack) -> EvalEnvs:
        """Build `count` envs, or as many as can exist at once, or one vector env. `stack` closes them."""
        arguments = self._spaces, self.env_spec.episode_end_key, self._settings.seed
        envs = [self.make_env()]
        stack.callback(self._close, envs[0])
        if plays_sub_envs(self.env_spec):
            return SubEnvs(envs[0].envs, *arguments)
        while len(envs) < count:
            try:
                env = self.make_env(position=len(envs))
            except (RunError, SettingsError) as error:
                logger.warning(f"Evaluating on {len(envs)} of {count} envs, since another failed to build. {error}")
                break
            if any(env.unwrapped is other.unwrapped for other in envs):
                logger.warning(f"Evaluating on {len(envs)} of {count} envs, since the factory returned one twice.")
                break
            envs.append(env)
            stack.callback(self._close, env)
        return EnvList(envs, *arguments)

    def _close(self, env: Any) -> None:
        beat()
        with self.env_spec.wrap_errors():
            env.close()
