"""A trained policy, for one env or a batch of envs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import MASK, BadValue, Spaces
from asyncrl.core.trajectory import empty_timestep, input_fields
from asyncrl.evaluation.devices import find_device
from asyncrl.evaluation.masks import read_masks
from asyncrl.evaluation.policy_module import PolicyModule
from asyncrl.learners.base import make_algorithm
from asyncrl.models.encoders import actor_spaces
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.lookup import PathLike, open_checkpoint
from asyncrl.runs.record import recorded_settings
from asyncrl.system.torch_defaults import float32_default


@dataclass(frozen=True)
class PolicyState:
    """What a policy remembers between steps, with one row per env."""

    core: Tensor
    action: np.ndarray
    """The actions just taken, as [B, action_size]."""

    def select(self, rows: list[int]) -> "PolicyState":
        return self if rows == list(range(len(self.action))) else PolicyState(self.core[rows], self.action[rows])


class Policy:
    """A trained policy, made by `load_policy`. It runs in fp32, with its normalisers frozen."""

    def __init__(self, checkpoint: Checkpoint, seed: int | None = None, device: str = "cpu") -> None:
        self._device = device
        self._config = Config(**recorded_settings(checkpoint["config"]))
        self._spaces = Spaces.from_description(checkpoint["spaces"])
        self.observation_space, self.action_space = self._spaces.observation_space, self._spaces.action_space
        self._algorithm = make_algorithm(self._config, self._spaces)
        self._model = self._algorithm.empty_model().place(device, "fp32", trainable=False).eval()
        self._model.load_state_dict(checkpoint["model"])
        self._actor_spaces = actor_spaces(self._spaces, self._config)
        self.module = PolicyModule(self._algorithm, self._model).eval()
        """The network that acts, as a `torch.nn.Module`."""
        self._generator = torch.Generator(device)
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    def act(
        self, obs: Any, state: Any = None, deterministic: bool = False, reward: float = 0.0, action_mask: Any = None
    ) -> tuple[Any, Any]:
        """An action in the env's own space, and the state to pass with the next observation.

        `state=None` starts an episode. `reward` is the env's reward for the previous action.
        """
        observations, masks = self._batch_of_one(obs, action_mask)
        _, state = self.act_batch(observations, state, deterministic, rewards=[reward], action_masks=masks)
        return self._spaces.decode_actions(state.action)[0], state

    @torch.inference_mode()
    @float32_default()
    def act_batch(
        self,
        observations: Any,
        state: Any = None,
        deterministic: bool = False,
        *,
        episode_starts: Any = None,
        rewards: Any = None,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Actions for a batch whose first axis is the env, as a vector env takes them, and the state to pass next.

        `state=None` starts an episode in every env, and `episode_starts` in those where it is true.
        `rewards` are the envs' rewards for the previous actions.
        """
        timesteps, core = self._inputs(observations, state, episode_starts, rewards, action_masks)
        outputs, core = self._algorithm.act(self._model, timesteps, core, None if deterministic else self._generator)
        action = outputs["action"][0].cpu().numpy()
        return self._spaces.decode_batch(action), PolicyState(core, action)

    @torch.inference_mode()
    @float32_default()
    def value(self, obs: Any, state: Any = None, reward: float = 0.0, action_mask: Any = None) -> float:
        """The return expected from here, in the units of the trained reward. Pass what `act` would get."""
        for leaf in self._model.inputs.critic_only_leaves:
            if not leaf.is_in(obs):
                raise BadValue(f"{leaf.name} is missing from the observation. The critic needs it, unlike `act`.")
        observations, masks = self._batch_of_one(obs, action_mask)
        inputs = self._inputs(observations, state, None, [reward], masks, needs_mask=self._algorithm.value_needs_mask)
        return float(self._algorithm.value(self._model, *inputs))

    def action_probabilities(
        self, obs: Any, state: Any = None, reward: float = 0.0, action_mask: Any = None
    ) -> np.ndarray:
        """How likely `act` is to sample each choice of each discrete head, in order. Pass what `act` would get."""
        observations, masks = self._batch_of_one(obs, action_mask)
        return self.action_probabilities_batch(observations, state, rewards=[reward], action_masks=masks)[0]

    def action_probabilities_batch(
        self,
        observations: Any,
        state: Any = None,
        *,
        episode_starts: Any = None,
        rewards: Any = None,
        action_masks: Any = None,
    ) -> np.ndarray:
        """`action_probabilities` as [B, choices]. Pass what `act_batch` would get."""
        if not self._spaces.action_choices:
            raise SettingsError("Box actions have no probabilities. policy.module gives their mean and stddev.")
        return self._output("probabilities", observations, state, episode_starts, rewards, action_masks)

    def q_values(self, obs: Any, state: Any = None, reward: float = 0.0, action_mask: Any = None) -> np.ndarray:
        """A Q learner's value of each action in the units of `value`, or -inf if illegal. Pass what `act` would get.

        With several heads there is one for each combination, and the last head varies fastest.
        """
        observations, masks = self._batch_of_one(obs, action_mask)
        return self.q_values_batch(observations, state, rewards=[reward], action_masks=masks)[0]

    def q_values_batch(
        self,
        observations: Any,
        state: Any = None,
        *,
        episode_starts: Any = None,
        rewards: Any = None,
        action_masks: Any = None,
    ) -> np.ndarray:
        """`q_values` as [B, actions]. Pass what `act_batch` would get."""
        return self._output("q_values", observations, state, episode_starts, rewards, action_masks)

    @torch.inference_mode()
    @float32_default()
    def _output(self, name: str, *inputs: Any) -> np.ndarray:
        outputs, _ = self._algorithm.outputs(self._model, *self._inputs(*inputs))
        if name not in outputs:
            raise SettingsError(
                f"A policy of {self._config.algo} has no {name}. policy.module gives {', '.join(outputs)}."
            )
        return outputs[name][0].cpu().numpy()

    def _spaces_of(self, obs: Any) -> Spaces:
        """The critic's observations are used if they are there, so that its recurrent state stays right."""
        return self._spaces if all(x.is_in(obs) for x in self._model.inputs.critic_only_leaves) else self._actor_spaces

    def _batch_of_one(self, obs: Any, mask: Any) -> tuple[Any, list[Any] | None]:
        spaces, obs = self._spaces_of(obs), _on_host(obs)
        mask = spaces.find_mask(obs, {}) if mask is None else _on_host(mask)
        return spaces.nest([leaf.pick(obs)[None] for leaf in spaces.obs_leaves]), None if mask is None else [mask]

    def _inputs(
        self, obs: Any, state: PolicyState | None, starts: Any, rewards: Any, masks: Any, needs_mask: bool = True
    ) -> tuple[dict[str, Tensor], Tensor]:
        spaces, obs = self._spaces_of(obs), _on_host(obs)
        count = _batch_size(spaces, obs)
        timestep = empty_timestep(input_fields(spaces), count)
        spaces.write_batch(obs, timestep, slice(0, count))
        if (masks := spaces.find_mask(obs, {}) if masks is None else _on_host(masks)) is not None:
            timestep[MASK] = read_masks(spaces, masks, np.ones(count, bool))
        elif spaces.masked and needs_mask:
            raise BadValue(
                "This policy was trained with an action mask, and does not know which actions are legal without one. "
                'Pass action_mask=info["action_mask"], or action_mask=env.action_masks().'
            )
        elif spaces.masked:
            timestep[MASK][:] = True
        for problem in spaces.invalid_observations(timestep).values():
            raise BadValue(problem)
        starts, rewards = _per_env("episode_starts", starts, count) != 0, _per_env("rewards", rewards, count)
        if state is None:
            timestep["first"][:] = True
            core = torch.zeros(count, self._model.state_size, device=self._device)
        elif len(state.action) != count:
            raise BadValue(f"state is for {len(state.action)} envs, and there are observations for {count}")
        else:
            timestep["first"][:] = starts
            timestep["prev_action"][:] = np.where(starts[:, None], 0, state.action)
            timestep["prev_reward"][:] = np.where(starts, 0, rewards * self._config.reward_scale)
            core = state.core.to(self._device)
        return {name: self._to_device(x[None]) for name, x in timestep.items()}, core

    def _to_device(self, array: np.ndarray) -> Tensor:
        if self._device == "mps" and array.dtype == np.float64:  # MPS has no float64
            array = array.astype(np.float32)
        return torch.from_numpy(array).to(self._device)


def _on_host(value: Any) -> Any:
    """`value` with an array in place of each tensor."""
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_on_host(item) for item in value)
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _batch_size(spaces: Spaces, observations: Any) -> int:
    leaf = spaces.obs_leaves[0]
    if not leaf.is_in(observations):
        raise BadValue(f"{leaf.name} is missing from the observations")
    shape = np.shape(leaf.find(observations))
    if len(shape) != len(leaf.shape) + 1 or not shape[0]:
        raise BadValue(f"{leaf.name} has shape {shape}, and a batch needs a first axis of envs before {leaf.shape}")
    return shape[0]


def _per_env(name: str, values: Any, count: int) -> np.ndarray:
    array = np.zeros(count) if values is None else np.asarray(_on_host(values), np.float64)
    if array.size != count:
        raise BadValue(f"{name} has shape {array.shape}, and must have one entry for each of the {count} envs")
    return array.reshape(count)


def load_policy(
    run_dir: PathLike,
    checkpoint: PathLike = "latest",
    seed: int | None = None,
    policy: int | None = None,
    device: str | torch.device = "cpu",
) -> Policy:
    """Load a policy from a run's folder or a checkpoint file. No env is built, and none of its code runs.

    `checkpoint` is "latest", "best" or a file. `seed` fixes the actions that it samples.
    `policy` picks one of several. The default is the best of a population, or else 0.
    `device` is auto, cpu, cuda, cuda:N or mps.
    """
    device = find_device(device)
    return Policy(open_checkpoint(run_dir, checkpoint, policy)[1], seed, device)
