"""A user's encoder in place of the built-in one."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.core import plugins
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces

_TRIAL_BATCH_SIZE = 3


@contextmanager
def user_code_errors(what: str) -> Iterator[None]:
    """Turn an exception in a user's module into a `SettingsError`. Modules are tested before any worker starts."""
    try:
        yield
    except SettingsError:
        raise
    except Exception as error:
        raise SettingsError(
            f"{what} failed in a trial run. Fix this error:\n{traceback.format_exc(-3).rstrip()}"
        ) from error


class CustomEncoder(nn.Module):
    def __init__(self, spaces: Spaces, settings: ModelSettings) -> None:
        super().__init__()
        assert settings.encoder
        self._spaces, self._mean, self._scale = spaces, settings.pixel_mean, settings.pixel_scale
        self._widths = [sum(leaf.choices) or leaf.size for leaf in spaces.obs_leaves if not leaf.is_image]
        image_leaves = (leaf for leaf in spaces.obs_leaves if leaf.is_image)
        images = [torch.zeros(_TRIAL_BATCH_SIZE, leaf.size).unflatten(1, (-1, *leaf.sides)) for leaf in image_leaves]
        with user_code_errors(name := f"The encoder {settings.encoder!r}"), torch.no_grad():
            kwargs = copy.deepcopy(settings.encoder_kwargs)
            self.own = plugins.find("encoder", settings.encoder)(spaces.observation_space, **kwargs)
            if not isinstance(self.own, nn.Module):
                raise SettingsError(f"{name} must be a torch.nn.Module, and is a {type(self.own).__name__}.")
            features = self.eval()(images, torch.zeros(_TRIAL_BATCH_SIZE, sum(self._widths)) if self._widths else None)
        if not (isinstance(features, Tensor) and features.dim() == 2 and len(features) == _TRIAL_BATCH_SIZE):
            got = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise SettingsError(f"{name} must return [N, features]. For N={_TRIAL_BATCH_SIZE} it returned {got}.")
        self.sizes: list[int] = [features.shape[1]]
        self.train()

    @property
    def user_modules(self) -> list[nn.Module]:
        return [self.own]

    def forward(self, images: list[Tensor], vector: Tensor | None) -> Tensor:
        image_inputs, vector_inputs = iter(images), iter(() if vector is None else vector.split(self._widths, 1))
        leaves = []
        for leaf in self._spaces.obs_leaves:
            x = next(image_inputs if leaf.is_image else vector_inputs).float()
            if leaf.is_image:
                leaves.append((x - self._mean) / self._scale if leaf.dtype == "uint8" else x)
            else:
                leaves.append(x if leaf.choices or not leaf.shape else x.unflatten(1, leaf.shape))
        return self.own(self._spaces.nest(leaves))
