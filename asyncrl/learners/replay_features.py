"""Running a model's tower over a batch from the replay: the burn-in, the steps that train, and those after them."""

from typing import Any

import torch
from torch import Tensor

from asyncrl.learners.recipe import Update
from asyncrl.models.encoders import Timesteps


def trained_features(update: Update[Any, Any]) -> tuple[Tensor, Tensor]:
    """The features of the T steps that train, and the recurrent state after them."""
    model, batch, burn_in = update.model, update.batch, update.config.burn_in
    state = batch.state
    if burn_in:
        with torch.no_grad():
            _, state = model(between(batch.timesteps, 0, burn_in), state)
    return model(between(batch.timesteps, burn_in, burn_in + len(update.valid)), state)


def later_features(update: Update[Any, Any], state: Tensor) -> Tensor:
    """The features of the timesteps that are only bootstrapped from."""
    return update.model(between(update.batch.timesteps, update.config.burn_in + len(update.valid), None), state)[0]


def between(timesteps: Timesteps, start: int, stop: int | None) -> Timesteps:
    return {name: x[start:stop] for name, x in timesteps.items()}


def at_timesteps(x: Tensor, index: Tensor) -> Tensor:
    """x [T', B, N] at one timestep for each of [T, B] steps."""
    return x.gather(0, index.unsqueeze(-1).expand(-1, -1, x.shape[-1]))
