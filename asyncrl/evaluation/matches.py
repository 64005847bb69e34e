"""Playing whole games of several agents."""

import contextlib
import hashlib
from collections.abc import Callable, Generator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from asyncrl.config.command_settings import PlaySettings
from asyncrl.core.seeds import derive_seed, seed_globals
from asyncrl.core.spaces import Spaces
from asyncrl.envs.parallel import Agent, AgentObservation, outcome
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.turns import start_game
from asyncrl.evaluation.episodes import Episode
from asyncrl.evaluation.player import Player
from asyncrl.evaluation.policy import Policy
from asyncrl.evaluation.quota import Quota
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.system.heartbeat import beat


class MatchPlayer(Player):
    """`others` has the agents that this policy does not play, each with its checkpoint, or None for random play.

    If that is all of them, this policy replaces one agent in each game, in rotation.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        env_spec: EnvSpec,
        settings: PlaySettings,
        env_indices: range,
        device: str,
        spaces: Mapping[Agent, Spaces],
        others: Mapping[Agent, Checkpoint | None],
    ) -> None:
        super().__init__(checkpoint, env_spec, settings, env_indices, device)
        self._agent_spaces, seed = spaces, derive_seed(settings.seed, "other players")
        distinct = {id(saved): saved for saved in others.values() if saved}
        built = {
            key: Policy(saved, derive_seed(seed, "policy", i), device)
            for i, (key, saved) in enumerate(distinct.items())
        }
        self._others = {agent: built.get(id(saved)) for agent, saved in others.items()}
        self._random = np.random.default_rng(seed)

    def play(self, env: Any, index: int, after_step: Callable[[], None] = lambda: None) -> Episode:
        with self._playing():
            seed_globals(derive_seed(self._settings.seed, "playing globals", index))
            return self._play(env, index, after_step)

    def play_all(self, quota: Quota, first: int) -> Generator[Episode]:
        """Play one game at a time."""
        with contextlib.closing(self.make_env()) as env:
            index = first
            while quota.counts(index):
                episode = self.play(env, index)
                quota.record(index, episode.steps)
                yield episode
                index += 1

    def _play(self, env: Any, index: int, after_step: Callable[[], None]) -> Episode:
        s, env_spec, others = self._settings, self.env_spec, dict(self._others)
        beat()
        with env_spec.wrap_errors():
            game = start_game(env, derive_seed(s.seed, "playing episode", index), env_spec.score_key)
        if len(others) == len(env_spec.agents):
            seats = env_spec.agents if env_spec.turn_based else list(game.playing)
            del others[seats[index % len(seats)]]
        after_step()
        fingerprint, steps = hashlib.sha1(usedforsecurity=False), 0
        states: dict[Agent, Any] = {}
        rewards: dict[Agent, float] = {}
        while game.playing and steps < s.max_episode_steps:
            beat()
            with env_spec.wrap_errors():
                actions = {}
                for agent, seen in game.playing.items():
                    for leaf in self._agent_spaces[agent].obs_leaves:
                        fingerprint.update(leaf.pick(seen.obs).tobytes())
                    actions[agent], states[agent] = self._act(
                        others.get(agent, self._policy), agent, seen, states.get(agent), rewards.get(agent, 0.0)
                    )
                moves = game.step(actions)
            for agent, moved in moves.items():
                rewards[agent] = moved.reward
                if moved.terminated or moved.truncated or agent not in game.playing:
                    del states[agent], rewards[agent]
            fingerprint.update(repr([moved.reward for moved in moves.values()]).encode())
            steps += 1
            after_step()
        our_score = fmean([score for agent, score in game.scores.items() if agent not in others] or [0.0])
        their_scores = [score for agent, score in game.scores.items() if agent in others]
        return Episode(
            our_score,
            steps,
            bool(game.playing),
            fingerprint.digest(),
            outcome(our_score, fmean(their_scores)) if their_scores else None,
        )

    def _act(
        self, policy: Policy | None, agent: Agent, seen: AgentObservation, state: Any, reward: float
    ) -> tuple[Any, Any]:
        spaces = self._agent_spaces[agent]
        if policy is None:
            return spaces.random_action(self._random, *seen), None
        return policy.act(seen.obs, state, self._settings.deterministic, reward, spaces.find_mask(*seen))
