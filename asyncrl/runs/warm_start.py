"""`--init_from`: starting from another run's weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from asyncrl.algorithms.common.q_learning import QNetworkSettings
from asyncrl.algorithms.registry import algorithm_spec
from asyncrl.algorithms.sac import NETWORK_SETTINGS
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import ModelSettings
from asyncrl.core.errors import SettingsError
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.record import recorded_settings


def network_settings(source: Checkpoint, spec: AlgorithmSpec) -> dict[str, Any]:
    """The source's settings that a new run of `spec` inherits, unless the user overrides them."""
    saved = recorded_settings(source["config"])
    names = list(settings_of(ModelSettings))
    if spec.learns_action_values and spec.name == saved["algo"]:
        names += [*settings_of(QNetworkSettings), *NETWORK_SETTINGS]
    settings = {name: saved[name] for name in names}
    saw_rewards = algorithm_spec(saved["algo"]).learns_action_values or saved["use_prev_action_reward"]
    if not saw_rewards:
        del settings["normalize_rewards"]
    if spec.name != saved["algo"] and not saved["encoder_mlp_layers"]:  # its hidden layers are in its heads
        del settings["encoder_mlp_layers"]
    if spec.objective != "actor_critic":
        del settings["critic_obs_keys"]
    return settings


def fitting_weights(model: nn.Module, source: Checkpoint) -> dict[str, Tensor]:
    """The source's weights for each layer of `model` whose tensors it all has, with the same shapes."""
    saved: Mapping[str, Tensor] = source["model"]
    current = model.state_dict()
    mismatched = {_layer(name) for name, x in current.items() if name not in saved or saved[name].shape != x.shape}
    return {name: saved[name] for name in current if _layer(name) not in mismatched}


def describe_fit(model: nn.Module, source: Checkpoint, path: str) -> str:
    fitting = fitting_weights(model, source)
    if not any(name in fitting for name, _ in model.named_parameters()):
        raise SettingsError(
            f"--init_from: no layer of {path} fits this network. Check the env and the network's settings, "
            "or imitate it with --teacher."
        )
    fresh = dict.fromkeys(_layer(name) for name in model.state_dict() if name not in fitting)
    text = f"Starting from the weights in {path}."
    return f"{text} These do not fit, and start afresh: {', '.join(fresh)}." if fresh else text


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name
