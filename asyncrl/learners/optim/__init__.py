"""The optimisers that `optimizer` names."""

from torch import nn

from asyncrl.config.settings import LearningSettings
from asyncrl.graphs.step import Capture
from asyncrl.learners.optim.base import Optimizer
from asyncrl.learners.optim.elementwise import Adam, CenteredRmsProp, RAdam, RmsProp
from asyncrl.learners.optim.soap import Soap

_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": Adam,
    "radam": RAdam,
    "rmsprop": RmsProp,
    "centered_rmsprop": CenteredRmsProp,
    "soap": Soap,
}


def make_optimizer(model: nn.Module, settings: LearningSettings, capture: Capture | None = None) -> Optimizer:
    return _OPTIMIZERS[settings.optimizer](model, settings, capture)
