"""A batch of parallel envs. An agent has invalid timesteps while it is absent."""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

from asyncrl.core.spaces import MASK, BadValue
from asyncrl.envs.batch.games import AgentState, GameBatch
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.parallel import AgentObservation, Game
from asyncrl.system.heartbeat import beat


class MultiAgentBatch(GameBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._games: dict[int, Game] = {}

    def reset_groups(self, timesteps: Sequence[Timestep]) -> None:
        for writer, timestep in zip(self._writers, timesteps, strict=True):
            writer.begin(timestep)
        for i in range(len(self._instances)):
            beat()
            self._start(i, timesteps, self._instance_seed(i))
        for i, problem in self._invalid_envs(timesteps).items():
            raise BadValue(f"env {self._indices[i]}: {problem}")

    def step_groups(self, timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]) -> None:
        actions = [
            spaces.decode_actions(timestep["action"]) for spaces, timestep in zip(self._spaces, timesteps, strict=True)
        ]
        for writer, timestep, next_timestep in zip(self._writers, timesteps, next_timesteps, strict=True):
            writer.before_step(timestep, next_timestep)
            timestep["valid"][:] = False
        for i in range(len(self._instances)):
            beat()
            try:
                self._step_game(i, actions, timesteps, next_timesteps)
            except Exception:
                self._rebuild(i, traceback.format_exc(), timesteps, next_timesteps)
        while problems := self._invalid_envs(next_timesteps):
            for i, problem in problems.items():
                self._rebuild(i, problem, timesteps, next_timesteps)
        for writer, timestep, next_timestep in zip(self._writers, timesteps, next_timesteps, strict=True):
            writer.after_step(timestep, next_timestep)

    def _step_game(
        self, i: int, actions: list[list[Any]], timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]
    ) -> None:
        game, states = self._games[i], self._agent_states[i]
        if not game.playing:  # this timestep only held the final observations
            self._start(i, next_timesteps)
            return
        steps = game.step({agent: actions[states[agent].group][states[agent].index] for agent in game.playing})
        for agent, step in steps.items():
            self._record_step(states[agent], step, timesteps[states[agent].group])
        if not game.playing:
            self._record_results(i, game.scores, lambda x: timesteps[x.group]["policy_version"][x.index])
            if not any(step.truncated for step in steps.values()):
                self._start(i, next_timesteps)
                return
        for agent, state in states.items():
            if agent in steps and steps[agent].truncated:
                self._observe(state, steps[agent].observed, next_timesteps, final=True)
            else:
                self._observe(state, game.playing.get(agent), next_timesteps, first=not state.length)

    def _start(self, i: int, timesteps: Sequence[Timestep], seed: int | None = None) -> None:
        if seed is not None:  # a newly built env
            self._apply_shaping(i)
        game = self._games[i] = Game(self._instances[i], seed, self._env_spec.score_key)
        for agent, state in self._agent_states[i].items():
            state.length, state.reward_sum = 0, 0.0
            self._observe(state, game.playing.get(agent), timesteps, first=True)

    def _observe(
        self,
        state: AgentState,
        observed: AgentObservation | None,
        timesteps: Sequence[Timestep],
        first: bool = False,
        final: bool = False,
    ) -> None:
        spaces, timestep, index = self._spaces[state.group], timesteps[state.group], state.index
        timestep["first"][index] = first
        if observed is None:  # the network still reads an absent agent's timestep
            for leaf in spaces.obs_leaves:
                timestep[leaf.name][index] = leaf.start
            if spaces.masked:
                timestep[MASK][index] = True
        else:
            self._write_observation(state, observed, timestep, final)

    def _invalid_envs(self, timesteps: Sequence[Timestep]) -> dict[int, str]:
        groups = zip(self._spaces, timesteps, self._env_of, strict=True)
        return {
            envs[index]: problem
            for spaces, timestep, envs in groups
            for index, problem in spaces.invalid_observations(timestep).items()
        }

    def _rebuild(self, i: int, cause: str, timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]) -> None:
        for state in self._agent_states[i].values():
            self._writers[state.group].drop(timesteps[state.group], state.index)
        self._replace(i, cause, partial(self._start, i, next_timesteps))
