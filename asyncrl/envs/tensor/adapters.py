"""rsl_rl's `VecEnv` and VMAS's `Environment` as tensor envs. Neither package is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from asyncrl.core.errors import SettingsError
from asyncrl.envs.tensor.env import Step, TensorEnv, map_leaves


class RslRlEnv(TensorEnv):
    """Its actions are unbounded, and its observations are named groups or one tensor."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = _space_of(self._observations())
        self.action_space = spaces.Box(-np.inf, np.inf, (int(env.num_actions),), np.float32)
        self._stepped = False

    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif self._stepped:  # the interface has no reset, so every episode is made to time out
            lengths = self.env.episode_length_buf
            self.env.episode_length_buf = torch.zeros_like(lengths) + self.env.max_episode_length
            self.env.step(torch.zeros(self.num_envs, self.env.num_actions, device=self.device))
        return self._observations(), {}

    def _step(self, actions: Any) -> Step:
        self._stepped = True
        obs, reward, done, extras = self.env.step(actions)
        timed_out = done.bool() & extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(done).bool()
        return Step(obs, reward, done.bool() & ~timed_out, timed_out, extras.get("final_obs"), extras)

    def _observations(self) -> Any:
        obs = self.env.get_observations()
        return obs[0] if isinstance(obs, tuple) else obs  # before version 3, it returned the extras too


class VmasEnv(TensorEnv):
    """All the agents share one policy. The first agent of every env comes first, then the second, and so on."""

    def __init__(self, env: Any, name: str) -> None:
        if not hasattr(env, "reset_at") or not hasattr(env, "scenario"):
            raise SettingsError(f"{name} returned a wrapped VMAS env. Leave `wrapper` out of vmas.make_env.")
        super().__init__(env)
        self.agents = env.n_agents
        observations = self._observations()
        seen = [_space_of(obs) for obs in observations]
        taken = [_action_space(env.get_agent_action_space(agent)) for agent in env.agents]
        self.observation_space, self.action_space = seen[0], taken[0]
        if any(space != each[0] for each in (seen, taken) for space in each):
            raise SettingsError(
                f"The agents of {name} have different spaces, so they cannot share a policy. "
                "Choose a scenario whose agents are alike, or pad their observations and actions."
            )

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self.env.reset(seed=seed, return_observations=False)
        return _joined(self._observations()), {}

    def _step(self, actions: Any) -> Step:
        env = self.env
        obs, rewards, *_, infos = env.step(list(actions.chunk(self.agents)))
        terminated = env.scenario.done().clone()
        truncated = env.steps >= env.max_steps if env.max_steps else torch.zeros_like(terminated)
        final_obs = obs = _joined(obs)
        ended = (terminated | truncated).nonzero().flatten().tolist()
        if len(ended) == self.num_envs:
            env.reset(return_observations=False)
        else:
            for index in ended:
                env.reset_at(index, return_observations=False)
        if ended:
            obs = _joined(self._observations())
        flags = terminated.repeat(self.agents), truncated.repeat(self.agents)
        return Step(obs, _joined(rewards), *flags, final_obs, _Infos(infos))

    def _observations(self) -> list[Any]:
        wanted = {"get_observations": True, "get_rewards": False, "get_infos": False, "get_dones": False}
        return self.env.get_from_scenario(**wanted, dict_agent_names=False)[0]


class _Infos(Mapping[str, Any]):
    """The entries that every agent's info has. Each is joined only if it is asked for."""

    def __init__(self, infos: Any) -> None:
        self._infos = _by_agent(infos)

    def __getitem__(self, key: str) -> Any:
        return _joined([info[key] for info in self._infos])

    def __iter__(self) -> Any:
        return (key for key in self._infos[0] if all(key in info for info in self._infos))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _by_agent(values: Any) -> list[Any]:
    return list(values.values() if isinstance(values, dict) else values)


def _joined(values: Any) -> Any:
    return map_leaves(lambda *parts: torch.cat(parts), *_by_agent(values))


def _space_of(obs: Any) -> Space[Any]:
    if not isinstance(obs, Tensor):
        return spaces.Dict({key: _space_of(obs[key]) for key in obs.keys()})  # noqa: SIM118
    if obs.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(obs.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]), np.float32)


def _action_space(space: Any) -> Space[Any]:
    """VMAS uses the old Gym's spaces."""
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, dtype=np.float32)
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(space.n)
