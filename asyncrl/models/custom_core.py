"""A user's recurrent core in place of a built-in one."""

import copy
import numbers

import torch
from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.core import plugins
from asyncrl.core.errors import SettingsError
from asyncrl.models.cores import Core
from asyncrl.models.custom_encoder import user_code_errors

_TRIAL_SHAPES = ((2, 3), (1, 5))
"""[T, B], as in training and in acting."""


class CustomCore(Core):
    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        with user_code_errors(name := f"The core {settings.rnn_type!r}"), torch.no_grad():
            build = plugins.find("rnn_type", settings.rnn_type)
            module = build(inputs, settings.rnn_size, **copy.deepcopy(settings.rnn_kwargs))
            if not isinstance(module, nn.Module):
                raise SettingsError(f"{name} must be a torch.nn.Module, and is a {type(module).__name__}.")
            state_size = getattr(module, "state_size", None)
            if not isinstance(state_size, numbers.Integral) or int(state_size) < 0:
                raise SettingsError(
                    f"{name} must set self.state_size to the number of floats that it keeps for one env."
                )
            sizes = [_output_size(name, module.eval(), inputs, int(state_size), shape) for shape in _TRIAL_SHAPES]
        if len(set(sizes)) > 1:
            raise SettingsError(f"{name} must return outputs of one size, whatever T and B are. It gave {sizes}.")
        super().__init__(sizes[0], int(state_size))
        self.own = module.train()

    @property
    def user_modules(self) -> list[nn.Module]:
        return [self.own]

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self.own(features.float(), first, state.contiguous())
        return outputs.float(), state.float()


def _output_size(name: str, module: nn.Module, inputs: int, state_size: int, shape: tuple[int, int]) -> int:
    length, width = shape
    result = module(torch.zeros(*shape, inputs), torch.ones(shape, dtype=torch.bool), torch.zeros(width, state_size))
    parts = result if isinstance(result, tuple | list) else [result]
    match got := [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]:
        case [[t, b, size], state] if (t, b) == shape and size and state == [width, state_size]:
            return int(size)
    raise SettingsError(
        f"{name} must return outputs [T, B, size] and the state [B, state_size]. For T={length}, B={width} and "
        f"state_size={state_size} it returned {' and '.join(map(str, got))}."
    )
