"""A batch of Gymnasium vector envs, in any autoreset mode.

With next-step autoreset, the reset step after an episode's end is the invalid timestep with its final observation.
The other modes have no such step, so a truncation is followed by a timestep in which no env is stepped. It holds the
final observations of the truncated envs. The other envs wait, and their observations repeat in the next timestep.
"""

import traceback
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.spaces import MASK, BadValue
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.outputs import MAX_REWARD, RAW_RETURN, autoreset_mode, final_info, read_score, unbatch
from asyncrl.system.heartbeat import beat


class VectorEnvBatch(SingleAgentBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mode = autoreset_mode(self._instances[0])
        self._totals = {name: np.zeros(len(self._indices)) for name in ("score", "return", "length")}
        self._at_final_obs = np.zeros(len(self._indices), bool)
        self._obs_fields = [leaf.name for leaf in self._spaces.obs_leaves] + ([MASK] if self._spaces.masked else [])
        self._obs_fields += [f"info/{key}" for key in self._spaces.info_shapes]
        self._final_obs: dict[int, Timestep] = {}
        """By env, the final observations of the step just taken."""
        self._pending_inputs: Timestep | None = None
        """The policy inputs for the timestep after the one that holds those final observations."""
        if self._mode != AutoresetMode.NEXT_STEP:
            self.waited = np.zeros(len(self._indices), bool)

    def step(self, timestep: Timestep, next_timestep: Timestep) -> None:
        if self.waited is None:
            super().step(timestep, next_timestep)
        elif self._pending_inputs:
            self._writer.before_step(timestep, next_timestep)
            timestep["valid"][:] = False
            self.waited[:] = [env not in self._final_obs for env in range(len(self.waited))]
            for name, values in self._pending_inputs.items():
                next_timestep[name][:] = values
            self._final_obs, self._pending_inputs = {}, None
        else:
            self.waited[:] = False
            super().step(timestep, next_timestep)
            if self._final_obs:
                self._write_final_obs(timestep, next_timestep)

    def _write_final_obs(self, timestep: Timestep, next_timestep: Timestep) -> None:
        carried = {
            "first": np.zeros_like(timestep["first"]),
            "prev_action": timestep["action"],
            "prev_reward": timestep["reward"],
        }
        self._pending_inputs = {name: next_timestep[name].copy() for name in (*self._obs_fields, *carried)}
        for env, final in self._final_obs.items():
            for name, values in final.items():
                next_timestep[name][env] = values[0]
            for name, values in carried.items():
                next_timestep[name][env] = values[env]

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return [self._spaces.decode_batch(actions[span]) for span in self._spans]

    def _start(self, i: int, timestep: Timestep, seed: int) -> None:
        span = self._spans[i]
        obs, info = self._instances[i].reset(seed=seed)
        for values in (*self._totals.values(), self._at_final_obs):
            values[span] = 0
        self._final_obs = {env: x for env, x in self._final_obs.items() if not span.start <= env < span.stop}
        timestep["first"][span] = True
        self._observe(span, obs, info, timestep, np.ones(self._width, bool))

    def _step_instances(self, actions: list[Any], timestep: Timestep, next_timestep: Timestep) -> dict[int, str]:
        faults = {}
        for i, action in enumerate(actions):
            beat()
            try:
                self._step_instance(i, action, timestep, next_timestep)
            except Exception:
                faults[i] = traceback.format_exc()
        return faults

    def _step_instance(self, i: int, action: Any, timestep: Timestep, next_timestep: Timestep) -> None:
        span = self._spans[i]
        obs, rewards, terminated, truncated, info = self._instances[i].step(action)
        valid = ~self._at_final_obs[span]
        terminated = np.logical_and(terminated, valid)
        ended = terminated | np.logical_and(truncated, valid)
        self._record_rewards(span, np.where(valid, rewards, 0.0), valid, ended, timestep)
        if RAW_RETURN in info or "final_info" in info:
            for env in np.flatnonzero(ended).tolist():
                scores = timestep["episode_score"][span]
                scores[env] = read_score(final_info(info, env), None, scores[env])
        if self._env_spec.info_keys:
            self._record_info(span, info, valid)
        soft_end = info[self._env_spec.episode_end_key] & valid & ~ended if self._env_spec.episode_end_key else False
        timestep["terminated"][span] = terminated | soft_end

        if self._mode == AutoresetMode.NEXT_STEP:
            timestep["valid"][span], next_timestep["first"][span] = valid, ~valid | soft_end
            self._at_final_obs[span] = ended
            self._observe(span, obs, info, next_timestep, ~ended)
            return
        next_timestep["first"][span] = ended | soft_end
        for env in np.flatnonzero(ended & ~terminated).tolist():
            self._final_obs[span.start + env] = self._final_observation(obs, info, env, timestep, span.start + env)
        if self._mode == AutoresetMode.DISABLED and ended.any():
            self._observe(span, obs, info, next_timestep, ~ended)
            obs, info = self._instances[i].reset(options={"reset_mask": ended})
            for leaf in self._spaces.obs_leaves:
                next_timestep[leaf.name][span][ended] = leaf.pick(obs, (self._width,))[ended]
            self._write_masks_and_info(span, obs, info, next_timestep, ended)
        else:
            self._observe(span, obs, info, next_timestep, valid)

    def _final_observation(self, obs: Any, info: dict[str, Any], env: int, timestep: Timestep, agent: int) -> Timestep:
        """The inputs of a truncated episode's final timestep. Without `final_obs`, its last observation stands in."""
        env_info = final_info(info, env)
        final_obs = unbatch(obs, env) if self._mode == AutoresetMode.DISABLED else env_info.get("final_obs")
        final = {name: timestep[name][agent : agent + 1].copy() for name in self._obs_fields}
        if final_obs is not None:
            self._spaces.write_obs(final_obs, final, 0)
            if self._spaces.masked:
                mask_info = env_info if self._mode == AutoresetMode.DISABLED else env_info.get("final_info") or {}
                final[MASK][0] = self._spaces.read_final_mask(self._spaces.find_mask(final_obs, mask_info))
            for problem in self._spaces.invalid_observations(final).values():
                raise BadValue(f"in the final observation, {problem}")
        return final

    def _record_rewards(
        self, span: slice, rewards: np.ndarray, valid: np.ndarray, ended: np.ndarray, timestep: Timestep
    ) -> None:
        if not (largest := np.abs(rewards).max()) < MAX_REWARD:
            raise BadValue(f"a reward is {largest}")
        trained = rewards.clip(-1, 1) if self._env_spec.clip_rewards else rewards
        timestep["reward"][span] = trained
        any_ended = ended.any()
        for name, increment in (("score", rewards), ("return", trained * self._reward_scale), ("length", valid)):
            total = self._totals[name][span]
            total += increment
            if any_ended:
                timestep[f"episode_{name}"][span] = total * ended
                total[ended] = 0

    def _record_info(self, span: slice, info: dict[str, Any], valid: np.ndarray) -> None:
        for env in np.flatnonzero(valid).tolist():
            self._writer.record_info(span.start + env, final_info(info, env))

    def _observe(self, span: slice, obs: Any, info: dict[str, Any], timestep: Timestep, acting: np.ndarray) -> None:
        self._spaces.write_batch(obs, timestep, span)
        if self._spaces.masked:
            masks = self._spaces.find_mask(obs, info)
            for env in np.flatnonzero(~acting).tolist():
                timestep[MASK][span.start + env] = self._spaces.read_final_mask(unbatch(masks, env))
        self._write_masks_and_info(span, obs, info, timestep, acting)

    def _write_masks_and_info(
        self, span: slice, obs: Any, info: dict[str, Any], timestep: Timestep, selected: np.ndarray
    ) -> None:
        for env in np.flatnonzero(selected).tolist() if self._spaces.info_shapes else ():
            self._spaces.write_info(unbatch(info, env), timestep, span.start + env)
        if self._spaces.masked:
            masks = self._spaces.find_mask(obs, info)
            for env in np.flatnonzero(selected).tolist():
                timestep[MASK][span.start + env] = self._spaces.read_mask(unbatch(masks, env))
