"""Reward shaping: numbers that the env gives in `info` are added to the reward in training."""

import torch
from torch import Tensor

from asyncrl.core.errors import SettingsError
from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch


class RewardInfo(Extension):
    """An entry rewards the step that returned it. A step that terminates gets none, as its `info` is not recorded."""

    capturable = True
    reward_reads_network = False

    def setup(self) -> None:
        for key in self.config.reward_info:
            if shape := self._algorithm.spaces.info_shapes[key]:
                raise SettingsError(
                    f"--reward_info takes one number for each step, and info[{key!r}] has the shape {shape}. "
                    "Name another entry, or have the env return a number."
                )

    def reward(self, batch: ExtensionBatch) -> Tensor:
        weight = self.config.reward_scale * self.config.reward_info_coeff
        bonus = torch.stack([batch[f"info/{key}"][1:] for key in self.config.reward_info]).sum(0)
        return weight * bonus * ~batch["first"][1:]
