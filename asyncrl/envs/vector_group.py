"""A group of Gymnasium vector envs, in any autoreset mode.

With next-step autoreset, the fake step after an episode's end is the invalid row that holds its final observation.
In the other modes no row is free for that, so the step that a time limit cut off becomes the invalid one.
"""

import traceback
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.envs.group import EnvGroup
from asyncrl.envs.rows import Row
from asyncrl.envs.values import LARGEST_REWARD, autoreset_mode, unbatch
from asyncrl.pulse import beat
from asyncrl.spaces import MASK, BadValue


class VectorGroup(EnvGroup):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mode = autoreset_mode(self._members[0])
        self._totals = {name: np.zeros(len(self._indices)) for name in ("score", "return", "length")}
        self._showing_final = np.zeros(len(self._indices), bool)

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return [self._spaces.decode_batch(actions[span]) for span in self._spans]

    def _start(self, i: int, row: Row, seed: int) -> None:
        span = self._spans[i]
        obs, info = self._members[i].reset(seed=seed)
        for values in (*self._totals.values(), self._showing_final):
            values[span] = 0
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
        if self._task.info_keys:
            self._note_info(span, info, real)
        cut = info[self._task.cut_key] & real & ~ended if self._task.cut_key else False
        row["terminated"][span] = terminated | cut

        if self._mode == AutoresetMode.NEXT_STEP:
            row["valid"][span], next_row["first"][span] = real, ~real | cut
            self._showing_final[span] = ended
            self._observe(span, obs, info, next_row, ~ended)
            return
        row["valid"][span], next_row["first"][span] = terminated | ~ended, ended | cut
        if self._mode == AutoresetMode.DISABLED and ended.any():
            self._observe(span, obs, info, next_row, ~ended)
            obs, info = self._members[i].reset(options={"reset_mask": ended})
            for leaf in self._spaces.obs_leaves:
                next_row[leaf.name][span][ended] = leaf.pick(obs, (self._width,))[ended]
            self._write_masks(span, obs, info, next_row, ended)
        else:
            self._observe(span, obs, info, next_row, real)

    def _count(self, span: slice, rewards: np.ndarray, real: np.ndarray, ended: np.ndarray, row: Row) -> None:
        if not (worst := np.abs(rewards).max()) < LARGEST_REWARD:
            raise BadValue(f"a reward is {worst}")
        trained = rewards.clip(-1, 1) if self._task.clip_rewards else rewards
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
            own = unbatch(info, env)
            self._keeper.note_info(span.start + env, own.get("final_info", own))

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
