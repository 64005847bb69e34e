"""The extensions that a run's settings name."""

import copy
from typing import Any

from asyncrl.config.extension_settings import INFO_SETTINGS
from asyncrl.config.settings import Config
from asyncrl.core import plugins
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.core.seeds import derive_seed, seeded_globals
from asyncrl.extensions.base import Extension
from asyncrl.extensions.kickstart import Kickstart
from asyncrl.extensions.predict_info import PredictInfo
from asyncrl.extensions.random_shift import RandomShift
from asyncrl.extensions.reward_info import RewardInfo
from asyncrl.extensions.rnd import Rnd
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.models.custom_encoder import user_code_errors
from asyncrl.models.model import Model

BUILT_IN: dict[str, type[Extension]] = {
    "rnd": Rnd,
    "random_shift": RandomShift,
    "teacher": Kickstart,
    "predict_info": PredictInfo,
    "reward_info": RewardInfo,
}


def extension_classes(config: Config) -> dict[str, Any]:
    c = config
    for name in c.extension_kwargs.keys() - set(c.extensions):
        raise SettingsError(
            f"--extension_kwargs has {name!r}, which is not in --extensions.{nearest(name, c.extensions)} "
            'Give each extension its own keywords, as in \'{"NAME": {"weight": 0.5}}\'.'
        )
    switches = c.intrinsic_reward, c.augment, *(name for name in ("teacher", *INFO_SETTINGS) if getattr(c, name))
    built_in = {name: BUILT_IN[name] for name in switches if name}
    return built_in | {name: plugins.find("extensions", name, c.plugin) for name in c.extensions}


def build_extensions(algorithm: AlgorithmImplementation[Any], model: Model) -> dict[str, Extension]:
    config, built = algorithm.config, {}
    for name, cls in extension_classes(config).items():
        with user_code_errors(f"The extension {name!r}"), seeded_globals(derive_seed(config.seed, f"extension {name}")):
            extension = cls()
            extension.attach(algorithm, model)
            extension.setup(**copy.deepcopy(config.extension_kwargs.get(name, {})))
        built[name] = extension.to(model.device)
    return built
