"""An auxiliary loss: the encoder also learns to predict labels that the env gives in `info`."""

import math

import torch
from torch import Tensor, nn

from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch
from asyncrl.models.normalizer import Normalizer


class PredictInfo(Extension):
    """Rewards teach an encoder slowly what to look for, and labels say it on every step.

    The labels are standardised, so the error is the share of their variance that the encoder misses, in any units.
    """

    capturable = True

    def setup(self) -> None:
        size = sum(math.prod(self._algorithm.spaces.info_shapes[key]) for key in self.config.predict_info)
        self.standardize = Normalizer((size,)).to(torch.float32 if self._device.type == "mps" else torch.float64)
        self.head = nn.Linear(self.encoder_size, size)
        for parameter in self.head.parameters():  # a random head would disturb an encoder that is already trained
            nn.init.zeros_(parameter)

    def loss(self, batch: ExtensionBatch) -> dict[str, Tensor]:
        valid = batch["valid"]
        labels = torch.cat([batch[f"info/{key}"].reshape(*valid.shape, -1) for key in self.config.predict_info], -1)
        self.standardize.update(labels, valid, batch.all_reduce)
        error = (self.head(batch.encoder_features) - self.standardize(labels)).square().mean(-1)
        return {"loss": self.config.predict_info_coeff * error, "error": error}
