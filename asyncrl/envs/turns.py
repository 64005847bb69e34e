"""An adapter for PettingZoo's AEC API, in which agents take turns. PettingZoo itself is never imported."""

import copy
from collections.abc import Mapping
from typing import Any

from asyncrl.core.spaces import BadValue
from asyncrl.envs.outputs import read_reward
from asyncrl.envs.parallel import Agent, AgentObservation, AgentStep, Game


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def start_game(env: Any, seed: int | None, score_key: str | None) -> "Game | TurnBasedGame":
    """Reset a multi-agent env of either API."""
    return TurnBasedGame(env, seed) if is_turn_based(env) else Game(env, seed, score_key)


class TurnBasedGame:
    """One game, with `Game`'s interface. Only the agent whose turn it is counts as `playing`.

    An action's result is known at that agent's next turn, or when its episode ends. It has every reward since.
    A reward from before an agent's first action counts only in its score.
    """

    def __init__(self, env: Any, seed: int | None) -> None:
        self._env = env
        self._awaiting_result: dict[Agent, None] = {}
        self.playing: dict[Agent, AgentObservation] = {}
        self.scores: dict[Agent, float] = {}
        self.turn_reward = 0.0
        """The reward that came with the current turn. On an agent's first turn, it belongs to no action."""
        env.reset(seed=seed)
        self._next_turn()
        if not self.playing:
            raise BadValue("reset() left no agent in env.agents that can act")

    def step(self, actions: Mapping[Agent, Any]) -> dict[Agent, AgentStep]:
        """Apply the playing agent's action. Returns the results that are now known, which may be of earlier actions."""
        [(agent, action)] = actions.items()
        self._env.step(action)
        self._awaiting_result[agent] = None
        return self._next_turn()

    def _next_turn(self) -> dict[Agent, AgentStep]:
        """Retire the agents that have finished, until one can act or none is left."""
        env, results, retired = self._env, {}, set()
        self.playing = {}
        while env.agents and not self.playing:
            agent = env.agent_selection
            if agent not in self.scores and agent not in env.possible_agents:
                raise BadValue(f"{agent} has a turn, and is not in possible_agents")
            obs, reward, terminated, truncated, info = env.last()
            reward, truncated = read_reward(reward), bool(truncated and not terminated)
            self.scores[agent] = self.scores.get(agent, 0.0) + reward
            observed = AgentObservation(obs, info or {})
            if agent in self._awaiting_result:
                del self._awaiting_result[agent]
                kept = copy.deepcopy(observed) if truncated else observed  # the env may reuse its arrays
                results[agent] = AgentStep(kept, reward, bool(terminated), truncated)
            if not (terminated or truncated):
                self.playing[agent], self.turn_reward = observed, reward
            elif agent in retired:
                raise BadValue(f"{agent} has finished, and step(None) did not remove it from env.agents")
            else:
                retired.add(agent)
                env.step(None)
        present = env.agents
        for agent in [agent for agent in self._awaiting_result if agent not in present]:  # removed without a last turn
            del self._awaiting_result[agent]
            reward = read_reward(getattr(env, "_cumulative_rewards", {}).get(agent, 0.0))  # what `last` would return
            self.scores[agent] += reward
            results[agent] = AgentStep(AgentObservation(None, {}), reward, True, False)
        return results
