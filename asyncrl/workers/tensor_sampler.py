"""Collects trajectories from a tensor env with the learner's own model, on their device."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.errors import RunError
from asyncrl.core.seeds import derive_seed, seed_globals
from asyncrl.core.spaces import MASK, BadValue
from asyncrl.core.trajectory import ENV, STATE, agents_of, input_fields, step_fields
from asyncrl.envs.outputs import set_attributes
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.tensor.codec import Codec, raise_if_any
from asyncrl.envs.tensor.env import Step
from asyncrl.graphs.step import Capture
from asyncrl.graphs.tape import Tensors
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.learner import Learner, may_capture
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.system.heartbeat import beat
from asyncrl.system.transfers import upload
from asyncrl.workers.component import StageTimer
from asyncrl.workers.forward import acting, static_act
from asyncrl.workers.receiver import Trajectories

_ON_HOST = ("valid", "reward", "policy_version", "episode_")
"""The fields that the counters read. They are copied to the host once for each rollout."""


@dataclass(frozen=True)
class TensorSampling:
    env_spec: EnvSpec
    seed: int
    broadcast: Broadcast


class TensorSampler:
    """Stands in for the rollout workers, inference and the `TrajectoryReceiver`.

    A truncated episode needs an extra timestep for its final observation, so each env has its own position in the
    trajectory. A rollout ends when the furthest env has filled it, and the others' remaining timesteps are invalid.
    """

    def __init__(
        self,
        sampling: TensorSampling,
        algorithm: AlgorithmImplementation[Any],
        learner: Learner,
        timer: StageTimer,
        on_env_error: Callable[[], None],
    ) -> None:
        assert sampling.env_spec.tensor_env
        self._sampling, self._env, self._learner, self._timer = sampling, sampling.env_spec.tensor_env, learner, timer
        self._on_env_error = on_env_error
        c, model, spaces, width = algorithm.config, learner.model, algorithm.spaces, self._env.width
        self._config, self._device, self._codec = c, model.device, Codec(self._env, spaces)
        self._buffers = {
            name: torch.zeros((c.rollout + 1, width, *x.shape), dtype=getattr(torch, x.dtype), device=model.device)
            for name, x in (step_fields(spaces, c.info_keys) | algorithm.fields(model)).items()
        }
        self._input_names, self._agents = list(input_fields(spaces)), torch.arange(width, device=model.device)
        self._act = acting(algorithm, model, torch.Generator(model.device).manual_seed(sampling.seed))
        capture = Capture("Inference", may_capture(model, c) and algorithm.acts_statically(model))
        self._static_act = static_act(self._act, model.device, capture, lambda: self._rollouts)
        self._rollouts, self._resets_seen, self._broadcast_seen = 0, -1, -1
        self._positions = np.zeros(width, np.int64)
        """Each env's next timestep."""
        self._finals: list[tuple[Tensor, Tensor]] = []
        """The rows of this rollout's final observations, and the recurrent state before each."""
        self._trajectory: Trajectories | None = None
        self._taken = 0

    @property
    def midway(self) -> bool:
        return self._taken > 0

    def holds_up_evaluation(self) -> bool:
        """An evaluation resets the env. Before every env has ended an episode, that would hide the long ones."""
        started = self._resets_seen == self._env.resets
        return not started or bool(
            self._in_first_episode.any() & (self._length.max() < self._config.eval_max_episode_steps)
        )

    def wait(self, timeout: float) -> bool:
        if self._trajectory is None:
            try:
                with torch.no_grad(), self._learner.model.acting(), self._sampling.env_spec.wrap_errors():
                    self._trajectory = self._collect()
            except RunError:
                self._on_env_error()
                raise
        return True

    def deliver(self, agents: int, take: Callable[[Trajectories], None]) -> None:
        assert self._trajectory
        span = slice(self._taken, min(self._taken + agents, self._env.width))
        take(agents_of(self._trajectory, span))
        self._taken = span.stop % self._env.width
        if not self._taken:
            self._trajectory = None

    def close(self) -> None:
        pass

    def _collect(self) -> Trajectories:
        self._rollouts += 1
        self._broadcast_seen, attributes = self._sampling.broadcast.poll(self._broadcast_seen)
        set_attributes(self._env.env, attributes or {})
        try:
            if self._resets_seen != self._env.resets:
                self._reset()
            first_state = self._state
            self._begin_trajectory()
            while self._positions.max() < self._config.rollout:
                self._advance()
        except BadValue as error:
            raise RunError(
                f"In {self._sampling.env_spec.name}, {error}. A tensor env cannot be rebuilt, so the run is saved and "
                "ends. Fix the env, and resume."
            ) from None
        self._end_trajectory()
        fields: dict[str, Any] = {
            name: x.cpu().numpy() if name.startswith(_ON_HOST) else x for name, x in self._buffers.items()
        }
        fields[STATE] = first_state
        return fields

    def _reset(self) -> None:
        seed_globals(seed := derive_seed(self._sampling.seed, "tensor env", self._env.resets))
        observed = self._codec.inputs(*self._env.reset(seed))
        raise_if_any(self._codec.problems(observed))
        self._resets_seen, self._positions[:] = self._env.resets, 0
        zeros = {name: torch.zeros_like(x[0]) for name, x in self._buffers.items()}
        self._inputs = {name: zeros[name] for name in self._input_names} | observed
        self._inputs |= {"first": ~zeros["first"], ENV: self._agents.int()}
        self._score, self._length = zeros["episode_score"], zeros["episode_length"]
        self._in_first_episode = self._inputs["first"]
        self._state = torch.zeros(self._env.width, self._learner.model.state_size, device=self._device)

    def _begin_trajectory(self) -> None:
        """A final observation in the last timestep is also this trajectory's first."""
        self._positions = (self._positions > self._config.rollout).astype(np.int64)
        for name, x in self._buffers.items():
            x[0] = x[-1]
            if name in ("valid", "terminated", "reward", "episode_length"):
                x.zero_()
        self._buffers["policy_version"].fill_(self._learner.updates)
        self._buffers[ENV][:] = self._agents
        self._rows = upload(torch.tensor(self._positions), self._device) * self._env.width + self._agents
        """Each env's next timestep, in the buffers with their first two axes flattened."""

    def _advance(self) -> None:
        beat()
        started = time.perf_counter()
        outputs = dict(self._static_act(None, self._inputs | {STATE: self._state}))
        self._state, action = outputs.pop(STATE).clone(), outputs["action"]
        self._write(self._rows, self._inputs | outputs)
        self._timer.add("inference", started)

        started = time.perf_counter()
        step = self._env.step(self._codec.actions(action))
        observed, ended = self._codec.inputs(step.obs, step.info), step.terminated | step.truncated
        raise_if_any(self._codec.problems(observed | {"the reward": step.reward, "the policy's action": action}))
        reward = step.reward.to(self._buffers["reward"].dtype) * self._config.reward_scale
        results = {"reward": reward, "terminated": step.terminated, "valid": torch.ones_like(ended)}
        self._write(self._rows, results | self._episode_totals(step, ended))
        self._rows, self._positions = self._rows + self._env.width, self._positions + 1
        previous = {"prev_action": action, "prev_reward": reward}
        if len(truncated := step.truncated.nonzero().squeeze(1)):
            self._add_final_observations(truncated, step, previous)
        previous = {"prev_action": action * ~ended.unsqueeze(1), "prev_reward": reward * ~ended}
        self._inputs = self._inputs | observed | previous | {"first": ended}
        self._timer.add("env", started)

    def _episode_totals(self, step: Step, ended: Tensor) -> Tensors:
        score, length = self._score + step.reward, self._length + 1
        self._score, self._length = score * ~ended, length * ~ended
        self._in_first_episode = self._in_first_episode & ~ended
        totals = {"score": score, "return": score * self._config.reward_scale, "length": length * ended}
        for key in self._config.info_keys:
            value = _read(step.info.get("final_info", {}), key)
            value = self._env.tensor(_read(step.info, key, np.nan) if value is None else value).double()
            totals[f"info/{key}"] = self._env.per_agent(value if value.dim() else value.expand(len(ended)), key)
        return {f"episode_{name}": x for name, x in totals.items()}

    def _add_final_observations(self, envs: Tensor, step: Step, previous: Tensors) -> None:
        """If the env gives none, its last observation stands in."""
        final = self._inputs | previous | {"first": torch.zeros_like(step.truncated)}
        if step.final_obs is not None:
            final |= self._codec.observations(step.final_obs)
            if MASK in final:
                final[MASK] = torch.ones_like(final[MASK])
        final = {name: x[envs] for name, x in final.items()}
        raise_if_any({f"in a final observation, {text}": x for text, x in self._codec.problems(final).items()})
        self._write(rows := self._rows[envs], final)
        self._finals.append((rows, self._state[envs]))
        self._rows[envs] += self._env.width
        self._positions[envs.cpu().numpy()] += 1

    def _end_trajectory(self) -> None:
        """Fill the remaining timesteps, and record the policy's outputs wherever a return bootstraps."""
        started = time.perf_counter()
        last = self._inputs | self._static_act(None, self._inputs | {STATE: self._state})
        del last[STATE]
        for t in range(self._positions.min(), self._config.rollout + 1):
            envs = upload(torch.from_numpy(np.flatnonzero(self._positions <= t)), self._device)
            self._write(t * self._env.width + envs, {name: x[envs] for name, x in last.items()})
        if self._finals:
            rows, state = map(torch.cat, zip(*self._finals, strict=True))
            inputs = {name: self._buffers[name].flatten(0, 1)[rows] for name in self._input_names}
            self._write(rows, {name: x for name, x in self._act(inputs | {STATE: state}).items() if name != STATE})
            self._finals = []
        self._timer.add("inference", started)

    def _write(self, rows: Tensor, fields: Tensors) -> None:
        for name, x in fields.items():
            self._buffers[name].flatten(0, 1).index_copy_(0, rows, x.to(self._buffers[name].dtype))


def _read(info: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """The entry `key`, which is a.b for a nested one."""
    if key in info:
        return info[key]
    outer, _, inner = key.partition(".")
    return _read(info[outer], inner, default) if inner and outer in info else default
