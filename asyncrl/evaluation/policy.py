"""A trained policy, for one env at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK, BadValue, Spaces
from asyncrl.core.trajectory import empty_timestep, input_fields
from asyncrl.learners.base import make_algorithm
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.lookup import PathLike, open_checkpoint
from asyncrl.runs.record import recorded_settings
from asyncrl.system.torch_defaults import float32_default


@dataclass(frozen=True)
class _State:
    core: Tensor
    prev_action: np.ndarray


class Policy:
    """A trained policy, made by `load_policy`. It runs on the CPU in fp32, with its normalisers frozen."""

    def __init__(self, checkpoint: Checkpoint, seed: int | None = None) -> None:
        self._config = Config(**recorded_settings(checkpoint["config"]))
        self._spaces = Spaces.from_description(checkpoint["spaces"])
        self.observation_space, self.action_space = self._spaces.observation_space, self._spaces.action_space
        self._algorithm = make_algorithm(self._config, self._spaces)
        self._model = self._algorithm.empty_model().place("cpu", "fp32", trainable=False).eval()
        self._model.load_state_dict(checkpoint["model"])
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    @torch.inference_mode()
    @float32_default()
    def act(
        self, obs: Any, state: Any = None, deterministic: bool = False, reward: float = 0.0, action_mask: Any = None
    ) -> tuple[Any, Any]:
        """An action in the env's own space, and the state to pass with the next observation.

        `state=None` starts an episode. `reward` is the env's reward for the previous action.
        """
        timesteps, core = self._inputs(obs, state, reward, action_mask)
        outputs, core = self._algorithm.act(self._model, timesteps, core, None if deterministic else self._generator)
        action = outputs["action"][0].numpy()
        return self._spaces.decode_actions(action)[0], _State(core, action)

    @torch.inference_mode()
    @float32_default()
    def value(self, obs: Any, state: Any = None, reward: float = 0.0, action_mask: Any = None) -> float:
        """The return expected from here, in the units of the trained reward. Pass what `act` would get."""
        inputs = self._inputs(obs, state, reward, action_mask, needs_mask=self._algorithm.value_needs_mask)
        return float(self._algorithm.value(self._model, *inputs))

    def _inputs(
        self, obs: Any, state: _State | None, reward: float, mask: Any, needs_mask: bool = True
    ) -> tuple[dict[str, Tensor], Tensor]:
        spaces = self._spaces
        timestep = empty_timestep(input_fields(spaces), 1)
        spaces.write_obs(obs, timestep, 0)
        if (mask := spaces.find_mask(obs, {}) if mask is None else mask) is not None:
            timestep[MASK] = spaces.read_mask(mask)[None]
        elif spaces.masked and needs_mask:
            raise BadValue(
                "This policy was trained with an action mask, and does not know which actions are legal without one. "
                'Pass action_mask=info["action_mask"], or action_mask=env.action_masks().'
            )
        elif spaces.masked:
            timestep[MASK][:] = True
        for problem in spaces.invalid_observations(timestep).values():
            raise BadValue(problem)
        if state is not None:
            timestep["prev_action"][:] = state.prev_action
            timestep["prev_reward"][:] = reward * self._config.reward_scale
        timestep["first"][:] = state is None
        core = torch.zeros(1, self._model.state_size) if state is None else state.core
        return {name: torch.from_numpy(x[None]) for name, x in timestep.items()}, core


def load_policy(
    run_dir: PathLike, checkpoint: PathLike = "latest", seed: int | None = None, policy: int | None = None
) -> Policy:
    """Load a policy from a run's folder or a checkpoint file. No env is built, and none of its code runs.

    `checkpoint` is "latest", "best" or a file. `seed` fixes the actions that it samples.
    `policy` picks one of several. The default is the best of a population, or else 0.
    """
    return Policy(open_checkpoint(run_dir, checkpoint, policy)[1], seed)
