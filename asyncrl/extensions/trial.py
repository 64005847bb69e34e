"""Trying a run's extensions on a small batch, before any worker starts."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.config.extension_settings import INFO_SETTINGS
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import STATE, step_fields
from asyncrl.extensions.registry import build_extensions, extension_classes
from asyncrl.extensions.stages import ExtensionStages
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.recipe import Update
from asyncrl.models.custom_encoder import user_code_errors

logger = logging.getLogger(__name__)

_STEPS, _AGENTS = 2, 5


def wanted_info(config: Config, available: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The shape of each entry of `info` that an extension asks for."""
    wanted = {
        key: f"The extension {name!r}" for name, cls in extension_classes(config).items() for key in cls.info_keys
    }
    wanted |= {key: f"--{name}" for name in INFO_SETTINGS for key in getattr(config, name)}
    for key in wanted.keys() - available.keys():
        raise SettingsError(
            f"{wanted[key]} asks for info[{key!r}], and {config.env} gives no numbers of that name "
            f"after a reset.{nearest(key, available)} Return it from both reset and step."
        )
    return {key: available[key] for key in wanted}


def try_extensions(algorithm: AlgorithmImplementation[Any], saved: Mapping[str, Any] | None) -> None:
    """`saved` is the learner's state, if the run resumes."""
    c = algorithm.config
    if not extension_classes(c):
        return
    model = algorithm.empty_model()
    for name, extension in build_extensions(algorithm, model).items():
        if c.spec.hogwild and extension.state_dict():
            raise SettingsError(f"{c.algo}'s workers cannot share the weights of the extension {name!r}. Use impala.")
        if c.update_mode == "graph" and not extension.capturable:
            logger.info(f"Updates run eagerly, since {type(extension).__name__} does not set `capturable = True`.")
        stages = ExtensionStages({name: extension}, model, c, ranks=1)
        with user_code_errors(f"The extension {name!r}"):
            trajectory = _blank_trajectory(algorithm, model)
            stages.add_rewards(trajectory)
            state = trajectory.pop(STATE)
            batch = Batch.of_trajectories(
                {name: torch.cat([x[:1]] * c.burn_in * c.use_rnn + [x]) for name, x in trajectory.items()}, state
            )
            batch.steps = {name: x[:_STEPS] for name, x in trajectory.items()}
            batch.length = None
            update: Any = Update(model, c, Communicator(), batch, frozenset([f"run {name}"]), torch.tensor(0), 0)
            stages.transform(update)
            stages.loss(update)
        try:
            stages.load_state_dict(saved or {"updates": 0})
        except RuntimeError as error:
            raise SettingsError(
                f"The extension {name!r} does not fit the checkpoint: {' '.join(str(error).split())} "
                "Undo the change, or start another --experiment."
            ) from None


def _blank_trajectory(algorithm: AlgorithmImplementation[Any], model: Any) -> dict[str, torch.Tensor]:
    spaces = algorithm.spaces
    fields = {
        name: torch.zeros((_STEPS + 1, _AGENTS, *field.shape), dtype=getattr(torch, field.dtype))
        for name, field in (step_fields(spaces) | algorithm.fields(model)).items()
        if not name.startswith("episode_")
    }
    for leaf in spaces.obs_leaves:
        fields[leaf.name] += torch.tensor(leaf.start).to(fields[leaf.name].dtype)
    for name in {"valid", MASK} & fields.keys():
        fields[name].fill_(True)
    return fields | {STATE: torch.zeros(_AGENTS, model.state_size)}
