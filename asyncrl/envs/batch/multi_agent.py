"""A batch of multi-agent envs. Every possible agent has a fixed index, and invalid timesteps while it is absent."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from asyncrl.core.spaces import MASK, BadValue, Spaces
from asyncrl.envs.batch.base import EnvBatch, Results
from asyncrl.envs.batch.step_writer import StepWriter, Timestep
from asyncrl.envs.outputs import SHAPING, set_attributes, unwrapped
from asyncrl.envs.parallel import Agent, AgentObservation, AgentStep, Game, outcome
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec
from asyncrl.system.heartbeat import beat


@dataclass
class _AgentState:
    """An agent's policy group, its index in that group, and its current episode's totals."""

    group: int
    index: int
    length: int = 0
    reward_sum: float = 0.0


class MultiAgentBatch(EnvBatch):
    def __init__(
        self,
        env_spec: EnvSpec,
        spaces: Sequence[Spaces],
        shard: EnvShard,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float,
    ) -> None:
        """`spaces` has one entry per policy group."""
        self._spaces, self._shard, self._reward_scale = spaces, shard, reward_scale
        self._writers = [StepWriter(group.agents, env_spec.info_keys, reward_scale) for group in shard.groups]
        self._env_of: list[list[int]] = [[] for _ in shard.groups]
        self._agent_states: list[dict[Agent, _AgentState]] = [{} for _ in shard.envs]
        group_of = {group.policy: i for i, group in enumerate(shard.groups)}
        for i, policies in enumerate(shard.agent_policies):
            for agent, policy in zip(env_spec.agents, policies, strict=True):
                self._agent_states[i][agent] = _AgentState(group_of[policy], len(self._env_of[group_of[policy]]))
                self._env_of[group_of[policy]].append(i)
        self._games: dict[int, Game] = {}
        self._shaping: dict[int, Mapping[str, float]] = {}
        self._results = Results()
        super().__init__(env_spec, shard.envs, 1, seed, on_fault)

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

    def set_shaping(self, group: int, shaping: Mapping[str, float]) -> None:
        self._shaping[group] = shaping
        for i in range(len(self._instances)):
            self._apply_shaping(i)

    def take_results(self) -> Results:
        results, self._results = self._results, Results()
        return results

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
            self._record_results(game, states, timesteps)
            if not any(step.truncated for step in steps.values()):
                self._start(i, next_timesteps)
                return
        for agent, state in states.items():
            if agent in steps and steps[agent].truncated:
                self._observe(state, steps[agent].observed, next_timesteps, final=True)
            else:
                self._observe(state, game.playing.get(agent), next_timesteps, first=not state.length)

    def _record_step(self, state: _AgentState, step: AgentStep, timestep: Timestep) -> None:
        index, key = state.index, self._env_spec.score_key
        state.length, state.reward_sum = state.length + 1, state.reward_sum + step.reward
        timestep["valid"][index] = True
        timestep["reward"][index] = step.reward
        timestep["terminated"][index] = step.terminated
        self._writers[state.group].record_info(index, step.observed.info)
        if step.terminated or step.truncated:
            timestep["episode_length"][index] = state.length
            timestep["episode_return"][index] = state.reward_sum * self._reward_scale
            timestep["episode_score"][index] = step.observed.info[key] if key else state.reward_sum
            state.length, state.reward_sum = 0, 0.0

    def _start(self, i: int, timesteps: Sequence[Timestep], seed: int | None = None) -> None:
        if seed is not None:  # a newly built env
            self._apply_shaping(i)
        game = self._games[i] = Game(self._instances[i], seed, self._env_spec.score_key)
        for agent, state in self._agent_states[i].items():
            state.length, state.reward_sum = 0, 0.0
            self._observe(state, game.playing.get(agent), timesteps, first=True)

    def _observe(
        self,
        state: _AgentState,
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
        else:
            spaces.write_obs(observed.obs, timestep, index)
            spaces.write_info(observed.info, timestep, index)
        if spaces.masked:
            read = spaces.read_final_mask if final else spaces.read_mask
            timestep[MASK][index] = True if observed is None else read(spaces.find_mask(*observed))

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

    def _apply_shaping(self, i: int) -> None:
        env, states = self._instances[i], self._agent_states[i]
        if shaping := {a: dict(self._shaping[s.group]) for a, s in states.items() if s.group in self._shaping}:
            set_attributes(env, {SHAPING: {**getattr(unwrapped(env), SHAPING), **shaping}})

    def _record_results(self, game: Game, states: Mapping[Agent, _AgentState], timesteps: Sequence[Timestep]) -> None:
        """Count a finished game. A pool opponent is named by its step count, which is its `policy_version`."""
        scores: dict[str, list[float]] = defaultdict(list)
        for agent, score in game.scores.items():
            state = states[agent]
            policy = self._shard.groups[state.group].policy
            version = timesteps[state.group]["policy_version"][state.index]
            scores[f"step {version}" if policy == self._shard.pool else f"policy {policy}"].append(score)
        for a, b in itertools.combinations(sorted(scores), 2):
            self._results[a, b, outcome(fmean(scores[a]), fmean(scores[b]))] += 1
