"""A group of multi-agent envs. Every possible agent has a column, whose rows are invalid while it is absent."""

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
from asyncrl.envs.batch.step_writer import Row, StepWriter
from asyncrl.envs.outputs import SHAPING, set_attributes, unwrapped
from asyncrl.envs.parallel import Agent, Game, Moved, Seen, outcome
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec
from asyncrl.system.heartbeat import beat


@dataclass
class _Seat:
    part: int
    column: int
    length: int = 0
    rewards: float = 0.0


class MultiAgentBatch(EnvBatch):
    def __init__(
        self,
        env_spec: EnvSpec,
        spaces: Sequence[Spaces],
        share: EnvShard,
        seed: int,
        on_fault: Callable[[str], None],
        reward_scale: float,
    ) -> None:
        """`spaces` are those of each part."""
        self._spaces, self._share, self._reward_scale = spaces, share, reward_scale
        self._keepers = [StepWriter(part.agents, env_spec.info_keys, reward_scale) for part in share.parts]
        self._env_of: list[list[int]] = [[] for _ in share.parts]
        self._agent_policies: list[dict[Agent, _Seat]] = [{} for _ in share.envs]
        parts = {part.policy: number for number, part in enumerate(share.parts)}
        for i, policies in enumerate(share.agent_policies):
            for agent, policy in zip(env_spec.agents, policies, strict=True):
                self._agent_policies[i][agent] = _Seat(parts[policy], len(self._env_of[parts[policy]]))
                self._env_of[parts[policy]].append(i)
        self._games: dict[int, Game] = {}
        self._shaping: dict[int, Mapping[str, float]] = {}
        self._results = Results()
        super().__init__(env_spec, share.envs, 1, seed, on_fault)

    def reset_parts(self, rows: Sequence[Row]) -> None:
        for keeper, row in zip(self._keepers, rows, strict=True):
            keeper.begin(row)
        for i in range(len(self._members)):
            beat()
            self._start(i, rows, self._member_seed(i))
        for i, problem in self._problems(rows).items():
            raise BadValue(f"env {self._indices[i]}: {problem}")

    def step_parts(self, rows: Sequence[Row], next_rows: Sequence[Row]) -> None:
        actions = [spaces.decode_actions(row["action"]) for spaces, row in zip(self._spaces, rows, strict=True)]
        for keeper, row, next_row in zip(self._keepers, rows, next_rows, strict=True):
            keeper.before_step(row, next_row)
            row["valid"][:] = False
        for i in range(len(self._members)):
            beat()
            try:
                self._step_game(i, actions, rows, next_rows)
            except Exception:
                self._rebuild(i, traceback.format_exc(), rows, next_rows)
        while problems := self._problems(next_rows):
            for i, problem in problems.items():
                self._rebuild(i, problem, rows, next_rows)
        for keeper, row, next_row in zip(self._keepers, rows, next_rows, strict=True):
            keeper.after_step(row, next_row)

    def set_shaping(self, part: int, shaping: Mapping[str, float]) -> None:
        self._shaping[part] = shaping
        for i in range(len(self._members)):
            self._shape(i)

    def take_results(self) -> Results:
        results, self._results = self._results, Results()
        return results

    def _step_game(self, i: int, actions: list[list[Any]], rows: Sequence[Row], next_rows: Sequence[Row]) -> None:
        game, agent_policies = self._games[i], self._agent_policies[i]
        if not game.playing:  # this row only held the final observations
            self._start(i, next_rows)
            return
        moves = game.step(
            {agent: actions[agent_policies[agent].part][agent_policies[agent].column] for agent in game.playing}
        )
        for agent, moved in moves.items():
            self._record(agent_policies[agent], moved, rows[agent_policies[agent].part])
        if not game.playing:
            self._note_results(game, agent_policies, rows)
            if not any(moved.truncated for moved in moves.values()):
                self._start(i, next_rows)
                return
        for agent, seat in agent_policies.items():
            if agent in moves and moves[agent].truncated:
                self._show(seat, moves[agent].seen, next_rows, final=True)
            else:
                self._show(seat, game.playing.get(agent), next_rows, first=not seat.length)

    def _record(self, seat: _Seat, moved: Moved, row: Row) -> None:
        column, key = seat.column, self._env_spec.score_key
        seat.length, seat.rewards = seat.length + 1, seat.rewards + moved.reward
        row["valid"][column], row["reward"][column], row["terminated"][column] = True, moved.reward, moved.terminated
        self._keepers[seat.part].note_info(column, moved.seen.info)
        if moved.terminated or moved.truncated:
            row["episode_length"][column] = seat.length
            row["episode_return"][column] = seat.rewards * self._reward_scale
            row["episode_score"][column] = moved.seen.info[key] if key else seat.rewards
            seat.length, seat.rewards = 0, 0.0

    def _start(self, i: int, rows: Sequence[Row], seed: int | None = None) -> None:
        if seed is not None:  # it is new
            self._shape(i)
        game = self._games[i] = Game(self._members[i], seed, self._env_spec.score_key)
        for agent, seat in self._agent_policies[i].items():
            seat.length, seat.rewards = 0, 0.0
            self._show(seat, game.playing.get(agent), rows, first=True)

    def _show(
        self, seat: _Seat, seen: Seen | None, rows: Sequence[Row], first: bool = False, final: bool = False
    ) -> None:
        spaces, row, column = self._spaces[seat.part], rows[seat.part], seat.column
        row["first"][column] = first
        if seen is None:  # the network still reads the row
            for leaf in spaces.obs_leaves:
                row[leaf.name][column] = leaf.start
        else:
            spaces.write_obs(seen.obs, row, column)
        if spaces.masked:
            read = spaces.read_final_mask if final else spaces.read_mask
            row[MASK][column] = True if seen is None else read(spaces.find_mask(*seen))

    def _problems(self, rows: Sequence[Row]) -> dict[int, str]:
        parts = zip(self._spaces, rows, self._env_of, strict=True)
        return {
            envs[column]: problem for spaces, row, envs in parts for column, problem in spaces.bad_rows(row).items()
        }

    def _rebuild(self, i: int, cause: str, rows: Sequence[Row], next_rows: Sequence[Row]) -> None:
        for seat in self._agent_policies[i].values():
            self._keepers[seat.part].drop(rows[seat.part], seat.column)
        self._replace(i, cause, partial(self._start, i, next_rows))

    def _shape(self, i: int) -> None:
        if own := {
            a: dict(self._shaping[s.part]) for a, s in self._agent_policies[i].items() if s.part in self._shaping
        }:
            set_attributes(self._members[i], {SHAPING: {**getattr(unwrapped(self._members[i]), SHAPING), **own}})

    def _note_results(self, game: Game, agent_policies: Mapping[Agent, _Seat], rows: Sequence[Row]) -> None:
        """A past version is named by its steps, which its weights have for a version."""
        scores: dict[str, list[float]] = defaultdict(list)
        for agent, score in game.scores.items():
            seat = agent_policies[agent]
            policy, version = self._share.parts[seat.part].policy, rows[seat.part]["policy_version"][seat.column]
            scores[f"step {version}" if policy == self._share.pool else f"policy {policy}"].append(score)
        for a, b in itertools.combinations(sorted(scores), 2):
            self._results[a, b, outcome(fmean(scores[a]), fmean(scores[b]))] += 1
