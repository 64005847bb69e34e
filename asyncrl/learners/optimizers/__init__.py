"""The optimisers that `optimizer` names."""

from torch import nn

from asyncrl.config.settings import LearningSettings
from asyncrl.learners.optimizers.base import Optimizer
from asyncrl.learners.optimizers.elementwise import Adam, CenteredRmsProp, RAdam, RmsProp
from asyncrl.learners.optimizers.soap import Soap

_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": Adam,
    "radam": RAdam,
    "rmsprop": RmsProp,
    "centered_rmsprop": CenteredRmsProp,
    "soap": Soap,
}


def make_optimizer(model: nn.Module, settings: LearningSettings) -> Optimizer:
    return _OPTIMIZERS[settings.optimizer](model, settings)
