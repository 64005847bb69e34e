"""Random shifts of images, as an augmentation (Kostrikov et al. 2021)."""

import torch
from torch import Tensor

from asyncrl.core.errors import SettingsError
from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch


class RandomShift(Extension):
    """Moves each image by up to `augment_pixels` each way, and repeats its edge to fill the gap.

    A recurrent network gets one shift for a whole sequence, since a jitter would look like motion.
    """

    capturable = True

    def setup(self) -> None:
        if not self.image_axes:
            raise SettingsError(f"{self.config.env} observes no image to shift. Leave out --augment.")

    def transform(self, batch: ExtensionBatch) -> dict[str, Tensor]:
        return {name: self.shifted(batch[name], axes, batch.generator) for name, axes in self.image_axes.items()}

    def shifted(self, images: Tensor, axes: tuple[int, int], generator: torch.Generator) -> Tensor:
        reach, (length, width) = self.config.augment_pixels, images.shape[:2]
        padded, (rows, columns) = images.flatten(0, 1), (axis + images.dim() - 1 for axis in axes)
        for axis in (rows, columns):
            size = padded.shape[axis]
            edges = (padded.narrow(axis, i, 1).repeat_interleave(reach, axis) for i in (0, size - 1))
            padded = torch.cat((next(edges), padded, next(edges)), axis)
        # Every possible crop is a view, as [N, shift, shift, ...], so one lookup copies them all.
        crops = padded.unfold(rows, images.shape[axes[0]], 1).unfold(columns, images.shape[axes[1]], 1)
        crops = crops.movedim((rows, columns), (1, 2)).movedim((-2, -1), axes)
        shape = 2, 1 if self.config.use_rnn else length, width
        shifts = torch.randint(2 * reach + 1, shape, generator=generator, device=images.device)
        down, right = shifts.expand(2, length, width).flatten(1)
        return crops[torch.arange(len(crops), device=images.device), down, right].unflatten(0, (length, width))
