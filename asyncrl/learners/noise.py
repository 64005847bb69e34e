"""The random numbers of an update."""

from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.config.settings import Config
from asyncrl.core.seeds import derive_seed
from asyncrl.learners.recipe import Stateful


class Noise(Stateful):
    """Owns a generator, which starts another stream after a resume."""

    def __init__(self, config: Config, device: torch.device, stream: str = "learner's noise") -> None:
        self._seed, self._stream = config.seed, stream
        self.generator = torch.Generator("cpu" if device.type == "meta" else device)
        self.load_state_dict({"updates": 0})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.generator.manual_seed(derive_seed(self._seed, self._stream, state["updates"]))
