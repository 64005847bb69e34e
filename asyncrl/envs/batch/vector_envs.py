"""A group of Gymnasium vector envs, in any autoreset mode.

With next-step autoreset, the fake step after an episode's end is the invalid row that holds its final observation.
In the other modes the env has no such step. There a time limit is followed by a row in which no env is stepped: those
that were cut off show their final observations, and the others wait, and show theirs again in the next row.
"""

import traceback
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.spaces import MASK, BadValue
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.step_writer import Row
from asyncrl.envs.outputs import LARGEST_REWARD, OWN_RETURN, autoreset_mode, final_info, read_score, unbatch
from asyncrl.system.heartbeat import beat


class VectorEnvBatch(SingleAgentBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mode = autoreset_mode(self._members[0])
        self._totals = {name: np.zeros(len(self._indices)) for name in ("score", "return", "length")}
        self._showing_final = np.zeros(len(self._indices), bool)
        self._observed = [leaf.name for leaf in self._spaces.obs_leaves] + ([MASK] if self._spaces.masked else [])
        self._finals: dict[int, Row] = {}
        """By env, the final observations of the step just taken."""
        self._after_finals: Row | None = None
        """What the envs show once those have had their row."""
        if self._mode != AutoresetMode.NEXT_STEP:
            self.waited = np.zeros(len(self._indices), bool)

    def step(self, row: Row, next_row: Row) -> None:
        if self.waited is None:
            super().step(row, next_row)
        elif self._after_finals:
            self._keeper.before_step(row, next_row)
            row["valid"][:], self.waited[:] = False, [env not in self._finals for env in range(len(self.waited))]
            for name, values in self._after_finals.items():
                next_row[name][:] = values
            self._finals, self._after_finals = {}, None
        else:
            self.waited[:] = False
            super().step(row, next_row)
            if self._finals:
                self._show_finals(row, next_row)

    def _show_finals(self, row: Row, next_row: Row) -> None:
        carried = {"first": np.zeros_like(row["first"]), "prev_action": row["action"], "prev_reward": row["reward"]}
        self._after_finals = {name: next_row[name].copy() for name in (*self._observed, *carried)}
        for env, final in self._finals.items():
            for name, values in final.items():
                next_row[name][env] = values[0]
            for name, values in carried.items():
                next_row[name][env] = values[env]

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return [self._spaces.decode_batch(actions[span]) for span in self._spans]

    def _start(self, i: int, row: Row, seed: int) -> None:
        span = self._spans[i]
        obs, info = self._members[i].reset(seed=seed)
        for values in (*self._totals.values(), self._showing_final):
            values[span] = 0
        self._finals = {env: x for env, x in self._finals.items() if not span.start <= env < span.stop}
        row["first"][span] = True
        self._observe(span, obs, info, row, np.ones(self._width, bool))

    def _step_members(self, actions: list[Any], row: Row, next_row: Row) -> dict[int, str]:
        faults = {}
        for i, action in enumerate(actions):
            beat()
            try:
                self._step_member(i, action, row, next_row)
            except Exception:
                faults[i] = traceback.format_exc()
        return faults

    def _step_member(self, i: int, action: Any, row: Row, next_row: Row) -> None:
        span = self._spans[i]
        obs, rewards, terminated, truncated, info = self._members[i].step(action)
        real = ~self._showing_final[span]
        terminated = np.logical_and(terminated, real)
        ended = terminated | np.logical_and(truncated, real)
        self._count(span, np.where(real, rewards, 0.0), real, ended, row)
        if OWN_RETURN in info or "final_info" in info:
            for env in np.flatnonzero(ended).tolist():
                scores = row["episode_score"][span]
                scores[env] = read_score(final_info(info, env), None, scores[env])
        if self._env_spec.info_keys:
            self._note_info(span, info, real)
        cut = info[self._env_spec.cut_key] & real & ~ended if self._env_spec.cut_key else False
        row["terminated"][span] = terminated | cut

        if self._mode == AutoresetMode.NEXT_STEP:
            row["valid"][span], next_row["first"][span] = real, ~real | cut
            self._showing_final[span] = ended
            self._observe(span, obs, info, next_row, ~ended)
            return
        next_row["first"][span] = ended | cut
        for env in np.flatnonzero(ended & ~terminated).tolist():
            self._finals[span.start + env] = self._final_observation(obs, info, env, row, span.start + env)
        if self._mode == AutoresetMode.DISABLED and ended.any():
            self._observe(span, obs, info, next_row, ~ended)
            obs, info = self._members[i].reset(options={"reset_mask": ended})
            for leaf in self._spaces.obs_leaves:
                next_row[leaf.name][span][ended] = leaf.pick(obs, (self._width,))[ended]
            self._write_masks(span, obs, info, next_row, ended)
        else:
            self._observe(span, obs, info, next_row, real)

    def _final_observation(self, obs: Any, info: dict[str, Any], env: int, row: Row, column: int) -> Row:
        """The inputs of a truncated episode's final row. Without `final_obs`, its last observation stands in."""
        own = final_info(info, env)
        seen = unbatch(obs, env) if self._mode == AutoresetMode.DISABLED else own.get("final_obs")
        final = {name: row[name][column : column + 1].copy() for name in self._observed}
        if seen is not None:
            self._spaces.write_obs(seen, final, 0)
            if self._spaces.masked:
                about = own if self._mode == AutoresetMode.DISABLED else own.get("final_info") or {}
                final[MASK][0] = self._spaces.read_final_mask(self._spaces.find_mask(seen, about))
            for problem in self._spaces.bad_rows(final).values():
                raise BadValue(f"in the final observation, {problem}")
        return final

    def _count(self, span: slice, rewards: np.ndarray, real: np.ndarray, ended: np.ndarray, row: Row) -> None:
        if not (worst := np.abs(rewards).max()) < LARGEST_REWARD:
            raise BadValue(f"a reward is {worst}")
        trained = rewards.clip(-1, 1) if self._env_spec.clip_rewards else rewards
        row["reward"][span] = trained
        any_ended = ended.any()
        for name, gain in (("score", rewards), ("return", trained * self._reward_scale), ("length", real)):
            total = self._totals[name][span]
            total += gain
            if any_ended:
                row[f"episode_{name}"][span] = total * ended
                total[ended] = 0

    def _note_info(self, span: slice, info: dict[str, Any], real: np.ndarray) -> None:
        for env in np.flatnonzero(real).tolist():
            self._keeper.note_info(span.start + env, final_info(info, env))

    def _observe(self, span: slice, obs: Any, info: dict[str, Any], row: Row, acting: np.ndarray) -> None:
        self._spaces.write_batch(obs, row, span)
        if self._spaces.masked:
            masks = self._spaces.find_mask(obs, info)
            for env in np.flatnonzero(~acting).tolist():
                row[MASK][span.start + env] = self._spaces.read_final_mask(unbatch(masks, env))
            self._write_masks(span, obs, info, row, acting)

    def _write_masks(self, span: slice, obs: Any, info: dict[str, Any], row: Row, which: np.ndarray) -> None:
        if self._spaces.masked:
            masks = self._spaces.find_mask(obs, info)
            for env in np.flatnonzero(which).tolist():
                row[MASK][span.start + env] = self._spaces.read_mask(unbatch(masks, env))
