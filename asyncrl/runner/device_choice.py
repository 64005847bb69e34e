"""Whether `--device auto` should leave the GPU unused."""

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.system.torch_defaults import float32_default

_MAX_PRODUCTS_ON_CPU = 10**8
"""Parameters times batch size. Up to here a fused update takes a few milliseconds on one core. A GPU would save little
of that, and every env step would wait for a round trip to it."""
_MAX_PRODUCTS_PER_STEP = 10**6
"""Parameters times the uses of a step. Beyond this, training on a step takes a core longer than that round trip."""


@float32_default()
def is_faster_on_cpu(config: Config, spaces: list[Spaces]) -> bool:
    if config.precision == "bf16" or config.encoder or any(each.has_images for each in spaces):
        return False
    model = make_algorithm(config, spaces[0]).empty_model()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    reuse = config.replay_ratio if config.spec.uses_replay else config.num_epochs
    return parameters * config.batch_size <= _MAX_PRODUCTS_ON_CPU and parameters * reuse <= _MAX_PRODUCTS_PER_STEP
