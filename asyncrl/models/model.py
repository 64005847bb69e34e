"""The base of every network: input preprocessing, then towers of encoder and core. Subclasses add the heads."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config, ModelSettings
from asyncrl.core.spaces import Spaces
from asyncrl.models.core_factory import make_core
from asyncrl.models.cores import Core
from asyncrl.models.custom_encoder import CustomEncoder
from asyncrl.models.dense import Mlp
from asyncrl.models.encoders import Encoder, ImageEncoder, Inputs, OneHot, Timesteps, actor_spaces, join
from asyncrl.models.grids import GridEncoder
from asyncrl.models.layers import mlp


@dataclass
class Features:
    """Each tower's inputs to its core, and outputs from it, as [T, B, N]."""

    encoded: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    """The actor's tower is 0, and the critic's is also -1."""

    def first(self, length: int) -> "Features":
        return Features(*({key: x[:length] for key, x in part.items()} for part in (self.encoded, self.outputs)))


def make_encoder(spaces: Spaces, settings: ModelSettings) -> CustomEncoder | Encoder:
    return (CustomEncoder if settings.encoder else Encoder)(spaces, settings)


class Tower(nn.Module):
    def __init__(self, spaces: Spaces, settings: ModelSettings, extra_inputs: int, heads_mix: bool) -> None:
        super().__init__()
        self.encoder = make_encoder(spaces, settings)
        size = sum(self.encoder.sizes) + extra_inputs
        # Unless a core or the heads do, a hidden layer must mix the image features with the other inputs.
        mixed_later = settings.use_rnn or settings.match_rnn_parameters or heads_mix
        unmixed = not mixed_later and len(self.encoder.sizes) + bool(extra_inputs) > 1
        mixed = (max(self.encoder.sizes),) if unmixed else ()
        self.mixer = mlp(size, mixed, settings)
        self.encoder_size = (size, *mixed)[-1]
        self.core = make_core(self.encoder_size, settings)

    def forward(
        self, images: list[Tensor], vector: Tensor | None, extras: list[Tensor], first: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = self.mixer(join([self.encoder(images, vector), *extras]))
        return self.core(features.unflatten(0, first.shape), first, state)


class Model(nn.Module):
    def __init__(self, spaces: Spaces, settings: Config, towers: int, heads_mix: bool = False) -> None:
        super().__init__()
        self._spaces = spaces
        self._bf16 = False
        self.inputs = Inputs(spaces, settings)
        self.prev_choices = OneHot(spaces.action_choices, [0]) if settings.use_prev_action_reward else None
        extra_inputs = sum(spaces.action_choices) + spaces.continuous_size + 1 if self.prev_choices else 0
        seen = (actor_spaces(spaces, settings), spaces)[:towers]
        built = [Tower(x, settings, extra_inputs, heads_mix) for x in seen]
        self.towers = nn.ModuleList(built)
        self.encoder_size, self.feature_size = built[0].encoder_size, built[0].core.size
        self.critic_feature_size = built[-1].core.size
        self.state_sizes = [tower.core.state_size for tower in built]
        self.state_size = sum(self.state_sizes)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def uncapturable_module(self) -> str | None:
        """The name of a user's module that has not set `capturable`. A graph would not rerun its Python."""
        modules = (module for part in self.modules() for module in getattr(part, "user_modules", ()))
        return next((type(module).__name__ for module in modules if not getattr(module, "capturable", False)), None)

    def place(self, device: str, precision: str, trainable: bool) -> Self:
        """Move to a device. With bf16, a model that only acts holds its towers in bf16 to save casting each time."""
        self._bf16 = precision == "bf16"
        for module in self.modules() if precision == "int16" else ():
            if isinstance(module, ImageEncoder | Mlp | Core):
                module.use_fixed_point(frozen=not trainable)
        if device == "mps":
            self.float()  # MPS has no float64
        if self._bf16 and not trainable:
            self.towers.to(torch.bfloat16)
        if not trainable:
            self.requires_grad_(False)
            self._train_towers(False)
        return self.to(device)

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """A context in which a trainable model acts as an actor's copy would."""
        self._train_towers(False)
        try:
            yield
        finally:
            self._train_towers(True)

    def features(self, timesteps: Timesteps, state: Tensor, actor_only: bool = False) -> tuple[list[Tensor], Tensor]:
        """Each tower's fp32 outputs [T, B, feature_size], and the final recurrent state [B, state_size]."""
        inputs = [self.inputs(timesteps)]
        if len(self.towers) > 1 and not actor_only:
            inputs.append(self.inputs(timesteps, True) if self.inputs.critic_only_leaves else inputs[0])
        states, features = list(state.split(self.state_sizes, -1)), []
        extras = self._previous_step(timesteps)
        with self.lower_precision(state.device):
            for i, (images, vector) in enumerate(inputs):
                outputs, states[i] = self.towers[i](images, vector, extras, timesteps["first"], states[i])
                features.append(outputs)
        return features, join(states)

    @contextlib.contextmanager
    def watching_features(self) -> Iterator[Features]:
        """Yields the features of the latest pass within the context."""

        def keep(key: int, _: nn.Module, inputs: Any, outputs: Any) -> None:
            seen.encoded[key], seen.outputs[key] = inputs[0], outputs[0]

        seen = Features()
        with contextlib.ExitStack() as stack:
            for key in (0, -1):
                core = self.towers[key].get_submodule("core")
                stack.enter_context(core.register_forward_hook(functools.partial(keep, key)))
            yield seen

    def reset_reward_statistics(self) -> None:
        """Call this when training continues on another task, whose rewards may have another scale."""
        self.inputs.rewards.reset()

    def lower_precision(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16) if self._bf16 else contextlib.nullcontext()

    def floats_per_timestep(self) -> int:
        """Roughly how many activations training keeps for one timestep."""
        dense = sum(m.in_features + m.out_features for m in self.modules() if isinstance(m, nn.Linear))
        grids = sum(m.floats_per_grid for m in self.modules() if isinstance(m, GridEncoder))
        return dense + grids + sum(m.floats_per_image for m in self.modules() if isinstance(m, ImageEncoder))

    def _train_towers(self, training: bool) -> None:
        for tower in self.towers.children():
            tower.train(training)  # a custom encoder or core may have dropout or batch norm

    def _previous_step(self, timesteps: Timesteps) -> list[Tensor]:
        if self.prev_choices is None:
            return []
        heads = len(self._spaces.action_choices)
        action, continuing = timesteps["prev_action"].flatten(0, 1), ~timesteps["first"].reshape(-1, 1)
        reward = self.inputs.rewards.ongoing(timesteps["prev_reward"]).reshape(-1, 1).clamp(-1, 1)
        return [
            torch.cat((self.prev_choices(action[:, :heads]), action[:, heads:].clamp(-1, 1), reward), -1) * continuing
        ]
