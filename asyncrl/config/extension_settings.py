"""The settings of the learner's extensions."""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import parse_names, setting

INFO_SETTINGS = ("predict_info", "reward_info")
"""Each names entries of the env's `info`, and turns on the extension of its own name."""


@dataclass(frozen=True, kw_only=True)
class ExtensionSettings:
    """Extensions of the learner"""

    extensions: tuple[str, ...] = setting(
        (), "Names of registered extensions to add to the learner.", parse=parse_names
    )
    extension_kwargs: dict[str, Any] = setting({}, "For each of those names, keyword arguments for its setup, as JSON.")
    intrinsic_reward: str | None = setting(
        None, "Add a reward for novel observations: rnd is random network distillation.", choices=("rnd",)
    )
    intrinsic_reward_coeff: float = setting(
        0.05, "The standard deviation of the intrinsic reward, in the units of the training reward.", low=0
    )
    augment: str | None = setting(None, "Augment the images of each batch.", choices=("random_shift",))
    augment_pixels: int = setting(4, "How far random_shift may move an image each way.", low=1, high=64)
    predict_info: tuple[str, ...] = setting(
        (),
        "Numeric entries of the env's info that the encoder also learns to predict. The policy does not see them.",
        parse=parse_names,
    )
    predict_info_coeff: float = setting(2.0, "Weight of the mean squared error of those predictions.", low=0)
    reward_info: tuple[str, ...] = setting(
        (),
        "Numbers in the env's info that are added to the reward in training. Scores do not include them.",
        parse=parse_names,
    )
    reward_info_coeff: float = setting(1.0, "Weight of those numbers.", low=0)
    teacher: str | None = setting(
        None, "A run folder or checkpoint file whose policy the learner also imitates at first (kickstarting)."
    )
    teacher_coeff: float = setting(1.0, "Initial weight of the loss that imitates the teacher.", low=0)
    teacher_steps: int = setting(
        1_000_000, "Steps over which that weight falls to 0. By default, at most half of the run.", low=1
    )
