"""A trained policy as a torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import MASK, BadValue, Leaf
from asyncrl.core.trajectory import ENV
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.models.model import Model


class PolicyModule(nn.Module):
    """One timestep of the network, with its normalisers. It is differentiable, and checks only shapes."""

    def __init__(self, algorithm: AlgorithmImplementation[Any], model: Model) -> None:
        super().__init__()
        self._algorithm, self.model = algorithm, model

    def forward(
        self,
        observations: Any,
        state: Tensor | None = None,
        *,
        episode_starts: Tensor | None = None,
        action_masks: Tensor | None = None,
        prev_actions: Tensor | None = None,
        rewards: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The outputs and the next `state` for observations [B, ...], nested as the space is.

        `state=None` starts an episode in every env. Only a policy with `use_prev_action_reward` reads the last two.
        """
        spaces, model, device = self._algorithm.spaces, self.model, self.model.device
        leaves = model.inputs.actor_leaves + [x for x in model.inputs.critic_only_leaves if x.is_in(observations)]
        fields = {leaf.name: _pick(leaf, observations, device) for leaf in leaves}
        zeros = torch.zeros(len(fields[leaves[0].name]), device=device)
        if action_masks is None:
            action_masks = spaces.find_mask(observations, {})
        if action_masks is not None:
            fields[MASK] = torch.as_tensor(action_masks, device=device).flatten(1).bool()
        fields |= {
            ENV: zeros.int(),
            "first": zeros == 0 if state is None else (zeros if episode_starts is None else episode_starts).bool(),
            "prev_action": zeros[:, None].expand(-1, spaces.action_size) if prev_actions is None else prev_actions,
            "prev_reward": zeros if rewards is None else rewards * self._algorithm.config.reward_scale,
        }
        if state is None:
            state = zeros.new_zeros(len(zeros), model.state_size)
        outputs, state = self._algorithm.outputs(model, {name: x.unsqueeze(0) for name, x in fields.items()}, state)
        return {name: x.squeeze(0) for name, x in outputs.items()} | {"state": state}


def _pick(leaf: Leaf, observations: Any, device: torch.device) -> Tensor:
    x = torch.as_tensor(leaf.find(observations), device=device)
    if not x.dim() or x.shape[1:] != leaf.shape:
        raise BadValue(f"{leaf.name} has shape {tuple(x.shape)}, and a batch needs a first axis before {leaf.shape}")
    return x if leaf.dtype == "float64" and x.is_floating_point() else x.to(getattr(torch, leaf.dtype))
