"""Finding the device that a policy runs on."""

from typing import Any

import torch

from asyncrl.config.command_settings import EvaluateSettings
from asyncrl.config.fields import AUTO, coerce
from asyncrl.core.errors import SettingsError


def find_device(name: Any) -> str:
    """The device that a value of `--device` names. One that this machine lacks is refused."""
    device = coerce(EvaluateSettings, {"device": name})["device"]
    if device == "cpu":
        return device
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is AUTO:
        return "cuda" if gpus else "cpu"
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= gpus:
        available = f"only {gpus} GPUs, counted from 0" if gpus else "no GPU"
        raise SettingsError(f"--device={device}: PyTorch {torch.__version__} finds {available}. Use --device=auto.")
    if device == "mps" and not torch.backends.mps.is_available():
        raise SettingsError("--device=mps: PyTorch finds no Apple GPU. Use --device=auto.")
    return device
