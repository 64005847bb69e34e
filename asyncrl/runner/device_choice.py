"""Whether `--device auto` should leave the GPU unused."""

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.system.torch_defaults import float32_default

_MAX_PRODUCTS_ON_CPU = 10**8
"""Parameters times batch size. Up to here a fused update takes a few milliseconds on one core. A GPU would save little
of that, and every env step would wait for a round trip to it."""


@float32_default()
def is_faster_on_cpu(config: Config, spaces: list[Spaces]) -> bool:
    if config.precision == "bf16" or config.encoder or any(each.has_images for each in spaces):
        return False
    model = make_algorithm(config, spaces[0]).empty_model()
    return sum(parameter.numel() for parameter in model.parameters()) * config.batch_size <= _MAX_PRODUCTS_ON_CPU
