"""Random shifts of images, as an augmentation (Kostrikov et al. 2021)."""

import torch
from torch import Tensor

from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch


class RandomShift(Extension):
    """Moves each image by up to `augment_pixels` each way, and repeats its edge to fill the gap.

    A recurrent network gets one shift for a whole sequence, since a jitter would look like motion.
    """

    capturable = True

    def transform(self, batch: ExtensionBatch) -> dict[str, Tensor]:
        return {name: self.shifted(batch[name], axes, batch.generator) for name, axes in self.image_axes.items()}

    def shifted(self, images: Tensor, axes: tuple[int, int], generator: torch.Generator) -> Tensor:
        reach, (length, width) = self.config.augment_pixels, images.shape[:2]
        padded = _with_repeated_edges(images.flatten(0, 1), axes, reach)
        shape = 2, 1 if self.config.use_rnn else length, width
        shifts = torch.randint(2 * reach + 1, shape, generator=generator, device=images.device)
        down, right = shifts.expand(2, length, width).flatten(1)
        image_step, row_step, column_step = (padded.stride(axis) for axis in (0, *axes))
        corners = torch.arange(len(padded), device=images.device) * image_step + down * row_step + right * column_step
        # One view has a crop at every offset in memory, so one lookup copies them all.
        last_corner = (len(padded) - 1) * image_step + 2 * reach * (row_step + column_step)
        crops = padded.as_strided((last_corner + 1, *images.shape[2:]), (1, *padded.stride()[1:]))
        return crops[corners].unflatten(0, (length, width))


def _with_repeated_edges(images: Tensor, axes: tuple[int, int], reach: int) -> Tensor:
    """torch's own padding takes only the last axes, and the channels may come after these."""
    shape = list(images.shape)
    for axis in axes:
        shape[axis] += 2 * reach
    padded, (rows, columns) = images.new_empty(shape), axes
    padded.narrow(rows, reach, images.shape[rows]).narrow(columns, reach, images.shape[columns]).copy_(images)
    for axis in (columns, rows):
        end = reach + images.shape[axis]
        padded.narrow(axis, 0, reach).copy_(padded.narrow(axis, reach, 1))
        padded.narrow(axis, end, reach).copy_(padded.narrow(axis, end - 1, 1))
    return padded
