"""An adapter for PettingZoo's parallel API, shared by training and evaluation. PettingZoo itself is never imported."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.spaces import BadValue
from asyncrl.envs.outputs import read_reward

Agent = Hashable


def outcome(score: float, opponent_score: float) -> float:
    """1 for a win, 0.5 for a draw and 0 for a loss."""
    return float(np.sign(score - opponent_score) + 1) / 2


class AgentObservation(NamedTuple):
    obs: Any
    info: Mapping[str, Any]


class AgentStep(NamedTuple):
    """The result of one agent's action. An agent that has terminated may have no `obs`."""

    observed: AgentObservation
    reward: float
    terminated: bool
    truncated: bool


class Game:
    """One game, from its reset until no agent is `playing`. An agent that finishes may rejoin, with a new episode."""

    def __init__(self, env: Any, seed: int | None, score_key: str | None) -> None:
        self._env, self._score_key = env, score_key
        reset_result = env.reset(seed=seed)
        if not (
            isinstance(reset_result, tuple)
            and len(reset_result) == 2
            and all(isinstance(x, Mapping) for x in reset_result)
        ):
            raise BadValue("reset() must return (observations, infos), each a dict by agent")
        self.playing: dict[Agent, AgentObservation] = {}
        self.scores: dict[Agent, float] = {}
        """The score of every agent that has played, over all its episodes in this game."""
        self._update_playing(*reset_result, finished=set())
        if not self.playing:
            raise BadValue("reset() left no agent in env.agents that has an observation")

    def step(self, actions: Mapping[Agent, Any]) -> dict[Agent, AgentStep]:
        """Apply one action for each agent that is `playing`, and return each agent's result."""
        obs, rewards, terminations, truncations, infos = self._env.step(actions)
        present, agent_steps, self.playing = set(self._env.agents), {}, {}
        for agent in actions:
            truncated = bool(truncations.get(agent)) and agent in obs
            terminated = bool(terminations.get(agent)) or not (truncated or agent in present)
            if not (terminated or agent in obs):
                raise BadValue(f"{agent} is still playing, and has no observation")
            observed, reward = (
                AgentObservation(obs.get(agent), infos.get(agent) or {}),
                read_reward(rewards.get(agent, 0.0)),
            )
            agent_steps[agent] = AgentStep(observed, reward, terminated, truncated and not terminated)
            self.scores[agent] = observed.info[self._score_key] if self._score_key else self.scores[agent] + reward
        self._update_playing(
            obs, infos, {agent for flags in (terminations, truncations) for agent in flags if flags[agent]}
        )
        return agent_steps

    def _update_playing(self, obs: Mapping[Agent, Any], infos: Mapping[Agent, Any], finished: set[Agent]) -> None:
        for agent in self._env.agents:
            if agent in obs and agent not in finished:
                if agent not in self.scores and agent not in self._env.possible_agents:
                    raise BadValue(f"{agent} has joined, and is not in possible_agents")
                self.playing[agent] = AgentObservation(obs[agent], infos.get(agent) or {})
                self.scores.setdefault(agent, 0.0)
