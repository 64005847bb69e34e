"""A batch of turn-based games. An agent's trajectory has only its own turns, back to back.

Each step plays one turn in every game, so the agents' trajectories fill at different rates. An agent that lags gets
invalid timesteps between its episodes, where they cut no trace and change no recurrent state. One that falls
`_MAX_LAG` turns behind within an episode is truncated at its next turn, and plays on from the same observation.
"""

import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncrl.core.spaces import BadValue
from asyncrl.envs.batch.games import AgentState, GameBatch
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.batch.turn_buffer import TurnBuffer
from asyncrl.envs.parallel import AgentObservation, AgentStep
from asyncrl.envs.turns import TurnBasedGame
from asyncrl.system.heartbeat import beat

_SLACK = 4
"""How far an agent may lag between episodes. With none, every difference in a game's length would be padded."""
_MAX_LAG = 256
_MAX_WAIT = 4096
"""A game in which an agent waits for this many turns counts as broken, since no slot fills meanwhile."""


class TurnBasedBatch(GameBatch):
    """Timesteps hold only the agents whose turn it is, in their first rows, and also have the recurrent state.

    Call `allocate` first, and `write_inputs` before each forward pass.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._buffers: list[TurnBuffer] = []
        self._games: dict[int, TurnBasedGame] = {}
        self._in_episode: dict[tuple[int, int], int] = {}
        """By group and index, the agents whose latest timestep awaits its result, and the step at which it began."""
        self._versions = [0] * len(self._spaces)
        self._steps = self._lead = 0

    def allocate(self, trajectories: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Make buffers in the shapes of one slot of each policy group."""
        groups = zip(self._spaces, trajectories, self._shard.groups, strict=True)
        self._buffers = [TurnBuffer(spaces, trajectory, group.agents) for spaces, trajectory, group in groups]

    @property
    def full(self) -> bool:
        return all(buffer.full for buffer in self._buffers)

    def write_inputs(self, timesteps: Sequence[Timestep]) -> list[int]:
        """Write the acting agents' inputs, and return how many each policy group has."""
        for buffer, timestep in zip(self._buffers, timesteps, strict=True):
            buffer.write_inputs(timestep)
        return [len(buffer.acting) for buffer in self._buffers]

    def move_to(self, trajectories: Sequence[Mapping[str, np.ndarray]]) -> None:
        for buffer, trajectory in zip(self._buffers, trajectories, strict=True):
            buffer.move_to(trajectory)
        self._lead = max(int(buffer.counts.max()) for buffer in self._buffers)

    def reset_groups(self, timesteps: Sequence[Timestep]) -> None:
        for i in range(len(self._instances)):
            beat()
            self._start(i, self._instance_seed(i))
        for i, problem in self._invalid_envs().items():
            raise BadValue(f"env {self._indices[i]}: {problem}")

    def step_groups(self, timesteps: Sequence[Timestep], next_timesteps: Sequence[Timestep]) -> None:
        actions: dict[int, Any] = {}
        for group, (buffer, timestep) in enumerate(zip(self._buffers, timesteps, strict=True)):
            if buffer.acting:
                decoded = self._spaces[group].decode_actions(buffer.read_outputs(timestep))
                actions |= {self._env_of[group][agent]: x for agent, x in zip(buffer.acting, decoded, strict=True)}
                self._versions[group], buffer.acting = int(timestep["policy_version"][0]), []
        self._steps += 1
        for i in range(len(self._instances)):
            beat()
            try:
                self._play_turn(i, actions[i])
            except Exception:
                self._rebuild(i, traceback.format_exc())
        self._catch_up()
        while problems := self._invalid_envs():
            for i, problem in problems.items():
                self._rebuild(i, problem)

    def _play_turn(self, i: int, action: Any) -> None:
        game, states = self._games[i], self._agent_states[i]
        for agent, step in game.step(dict.fromkeys(game.playing, action)).items():
            self._finish_step(states[agent], step)
        if game.playing:
            self._begin_turn(i)
        else:
            self._record_results(i, game.scores, lambda state: self._versions[state.group])
            self._start(i)

    def _start(self, i: int, seed: int | None = None) -> None:
        if seed is not None:  # a newly built env
            self._apply_shaping(i)
        self._games[i] = TurnBasedGame(self._instances[i], seed)
        for state in self._agent_states[i].values():
            state.length, state.reward_sum = 0, 0.0
        self._begin_turn(i)

    def _begin_turn(self, i: int) -> None:
        [(agent, observed)] = self._games[i].playing.items()
        state = self._agent_states[i][agent]
        buffer, first = self._buffers[state.group], not state.length
        if first:
            state.reward_sum = self._games[i].turn_reward
            buffer.pad(state.index, self._lead - _SLACK)  # the first to move is never between episodes in `_catch_up`
        if not first and self._lead - buffer.counts[state.index] > _MAX_LAG:
            self._append_final(state, observed)
            buffer.pad(state.index, self._lead - _SLACK)
            first = True
        self._in_episode[state.group, state.index] = self._steps
        buffer.acting.append(state.index)
        self._write_observation(state, observed, buffer.append(state.index, first))

    def _finish_step(self, state: AgentState, step: AgentStep) -> None:
        buffer, index = self._buffers[state.group], state.index
        timestep = buffer.latest(index)
        self._record_step(state, step, timestep)
        timestep["reward"][index] *= self._reward_scale
        if step.terminated or step.truncated:
            self._writers[state.group].write_episode_infos(timestep, index)
        if step.truncated:
            self._append_final(state, step.observed)
        del self._in_episode[state.group, index]

    def _append_final(self, state: AgentState, observed: AgentObservation) -> None:
        """Add the invalid timestep that a truncated episode bootstraps from."""
        buffer = self._buffers[state.group]
        try:
            self._write_observation(state, observed, buffer.append(state.index, first=False), final=True)
            for problem in buffer.invalid_observations([state.index]).values():
                raise BadValue(problem)
        except Exception:
            buffer.take_back(state.index)
            raise

    def _catch_up(self) -> None:
        """Pad the lagging agents that are between episodes, and rebuild any game in which one has waited too long."""
        self._lead = max(int(buffer.counts.max()) for buffer in self._buffers)
        for group, buffer in enumerate(self._buffers):
            for index in np.flatnonzero(buffer.counts < self._lead - _SLACK).tolist():
                if (since := self._in_episode.get((group, index))) is None:
                    buffer.pad(index, self._lead - _SLACK)
                elif self._steps - since > _MAX_WAIT:
                    cause = f"an agent has had no turn for {_MAX_WAIT:,} turns. End its episode, or limit the game."
                    self._rebuild(self._env_of[group][index], cause)

    def _invalid_envs(self) -> dict[int, str]:
        return {
            envs[index]: problem
            for buffer, envs in zip(self._buffers, self._env_of, strict=True)
            for index, problem in buffer.invalid_observations(buffer.acting).items()
        }

    def _rebuild(self, i: int, cause: str) -> None:
        self._replace(i, cause, partial(self._restart, i))

    def _restart(self, i: int, seed: int) -> None:
        """Start a new game. An unfinished episode's last usable timestep becomes its invalid final one."""
        for state in self._agent_states[i].values():
            buffer = self._buffers[state.group]
            unfinished = self._in_episode.pop((state.group, state.index), None) is not None
            if state.index in buffer.acting:
                buffer.acting.remove(state.index)
                buffer.take_back(state.index)
                unfinished = False
            if unfinished or state.length:
                self._writers[state.group].drop(buffer.latest(state.index), state.index)
            state.length = 0
        self._start(i, seed)
