"""The learning rate over a run."""

import numpy as np

from asyncrl.config.settings import LearningSettings


def learning_rate(settings: LearningSettings, steps: int, fraction_done: float) -> float:
    schedule = settings.lr_schedule
    if isinstance(schedule, str):
        return settings.learning_rate * (1 - fraction_done if schedule == "linear_decay" else 1)
    at_steps, rates = zip(*schedule, strict=True)
    return float(np.interp(steps, at_steps, rates))
