"""Playing whole episodes side by side, with one forward pass per step.

Of N envs, env i % N plays episode i, and results are taken in the order of the episodes' numbers. So neither short
episodes nor envs that tend to have them are favoured.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.config.command_settings import PlaySettings
from asyncrl.core.spaces import Spaces
from asyncrl.envs.outputs import read_score
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.eval_envs import EvalEnvs, StepResult
from asyncrl.evaluation.policy import Policy, PolicyState
from asyncrl.evaluation.quota import Quota


@dataclass(frozen=True)
class Episode:
    score: float
    steps: int
    capped: bool
    fingerprint: bytes
    """A hash of the episode's observations and rewards."""
    outcome: float | None = None
    """Against other players: 1 for a win, 0.5 for a draw and 0 for a loss."""


class _RunningEpisode:
    def __init__(self, index: int) -> None:
        self.index = index
        self.fingerprint = hashlib.sha1(usedforsecurity=False)
        self.steps, self.reward, self.reward_sum = 0, 0.0, 0.0
        self.resets_state = True
        self.row = 0
        """The episode's position in the previous step's batch."""


class EpisodeRunner:
    """Plays the episodes that `quota` counts, from number `first` on. `after_step` is called after resets too."""

    def __init__(
        self,
        policy: Policy,
        spaces: Spaces,
        envs: EvalEnvs,
        env_spec: EnvSpec,
        settings: PlaySettings,
        quota: Quota,
        first: int,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._policy, self._spaces, self._envs, self._env_spec = policy, spaces, envs, env_spec
        self._settings, self._quota, self._after_step = settings, quota, after_step
        self._waiting = {i % envs.num_envs: i for i in range(first, min(first + envs.num_envs, quota.most))}
        """By env, the episode that it starts next."""
        self._running: dict[int, _RunningEpisode] = {}
        self._finished: dict[int, Episode] = {}
        self._state: PolicyState | None = None

    def finish(self, index: int) -> Episode:
        """Step all the envs until this episode has ended. Every earlier one must have been taken."""
        while index not in self._finished:
            with self._env_spec.wrap_errors():
                started = self._start_episodes()
            if started:
                self._after_step()
            with self._env_spec.wrap_errors():
                self._step()
            self._after_step()
        return self._finished.pop(index)

    def _start_episodes(self) -> bool:
        counts = self._quota.counts
        self._running = {env: episode for env, episode in self._running.items() if counts(episode.index)}
        self._waiting = {env: index for env, index in self._waiting.items() if counts(index)}
        started = self._envs.start(self._waiting, others_playing=bool(self._running))
        for env in started:
            self._running[env] = _RunningEpisode(self._waiting.pop(env))
        return bool(started)

    def _step(self) -> None:
        envs, episodes = list(self._running), list(self._running.values())
        leaves, masks = self._envs.observe(envs)
        _, self._state = self._policy.act_batch(
            self._spaces.nest(leaves),
            self._state and self._state.select([episode.row for episode in episodes]),
            self._settings.deterministic,
            episode_starts=[episode.resets_state for episode in episodes],
            rewards=[episode.reward for episode in episodes],
            action_masks=masks,
        )
        results = self._envs.step(envs, self._state.action)
        for row, (env, episode, result) in enumerate(zip(envs, episodes, results, strict=True)):
            for leaf in leaves:
                episode.fingerprint.update(leaf[row].tobytes())
            episode.fingerprint.update(result.reward.hex().encode())
            episode.row, episode.reward, episode.resets_state = row, result.reward, result.resets_state
            episode.reward_sum += result.reward
            episode.steps += 1
            self._quota.record(episode.index, 1)
            if result.terminated or result.truncated or episode.steps >= self._settings.max_episode_steps:
                self._end_episode(env, result)

    def _end_episode(self, env: int, last: StepResult) -> None:
        episode, env_spec = self._running.pop(env), self._env_spec
        score = read_score(self._envs.last_info(env), env_spec.score_key, episode.reward_sum)
        # An Atari game has no time limit of its own, so its truncation is a cap too.
        capped = not last.terminated and (not last.truncated or env_spec.protocol is not None)
        self._finished[episode.index] = Episode(score, episode.steps, capped, episode.fingerprint.digest())
        self._waiting[env] = episode.index + self._envs.num_envs
