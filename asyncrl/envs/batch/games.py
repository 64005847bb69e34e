"""The base class for batches of multi-agent envs. Every possible agent has a fixed index in its policy's group."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from asyncrl.core.spaces import MASK, Spaces
from asyncrl.envs.batch.base import EnvBatch, Results
from asyncrl.envs.batch.step_writer import StepWriter, Timestep
from asyncrl.envs.outputs import SHAPING, set_attributes, unwrapped
from asyncrl.envs.parallel import Agent, AgentObservation, AgentStep, outcome
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec


@dataclass
class AgentState:
    """An agent's policy group, its index in that group, and its current episode's totals."""

    group: int
    index: int
    length: int = 0
    reward_sum: float = 0.0


class GameBatch(EnvBatch):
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
        self._agent_states: list[dict[Agent, AgentState]] = [{} for _ in shard.envs]
        group_of = {group.policy: i for i, group in enumerate(shard.groups)}
        for i, policies in enumerate(shard.agent_policies):
            for agent, policy in zip(env_spec.agents, policies, strict=True):
                self._agent_states[i][agent] = AgentState(group_of[policy], len(self._env_of[group_of[policy]]))
                self._env_of[group_of[policy]].append(i)
        self._shaping: dict[int, Mapping[str, float]] = {}
        self._results = Results()
        super().__init__(env_spec, shard.envs, 1, seed, on_fault)

    def set_shaping(self, group: int, shaping: Mapping[str, float]) -> None:
        self._shaping[group] = shaping
        for i in range(len(self._instances)):
            self._apply_shaping(i)

    def take_results(self) -> Results:
        results, self._results = self._results, Results()
        return results

    def _record_step(self, state: AgentState, step: AgentStep, timestep: Timestep) -> None:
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

    def _write_observation(
        self, state: AgentState, observed: AgentObservation, timestep: Timestep, final: bool = False
    ) -> None:
        spaces = self._spaces[state.group]
        spaces.write_obs(observed.obs, timestep, state.index)
        spaces.write_info(observed.info, timestep, state.index)
        if spaces.masked:
            read = spaces.read_final_mask if final else spaces.read_mask
            timestep[MASK][state.index] = read(spaces.find_mask(*observed))

    def _apply_shaping(self, i: int) -> None:
        env, states = self._instances[i], self._agent_states[i]
        if shaping := {a: dict(self._shaping[s.group]) for a, s in states.items() if s.group in self._shaping}:
            set_attributes(env, {SHAPING: {**getattr(unwrapped(env), SHAPING), **shaping}})

    def _record_results(self, i: int, scores: Mapping[Agent, float], version: Callable[[AgentState], int]) -> None:
        """Count a finished game. A pool opponent is named by its step count, which is its policy `version`."""
        by_player: dict[str, list[float]] = defaultdict(list)
        for agent, score in scores.items():
            state = self._agent_states[i][agent]
            policy = self._shard.groups[state.group].policy
            by_player[f"step {version(state)}" if policy == self._shard.pool else f"policy {policy}"].append(score)
        for a, b in itertools.combinations(sorted(by_player), 2):
            self._results[a, b, outcome(fmean(by_player[a]), fmean(by_player[b]))] += 1
