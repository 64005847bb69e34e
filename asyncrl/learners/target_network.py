"""The target network of APPO and of the replay algorithms."""

import copy
from collections.abc import Mapping
from typing import Any, Generic

from asyncrl.config.settings import Config
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.recipe import M, Stateful, Update

REFRESH = "refresh the target network"


class TargetNetwork(Stateful, Generic[M]):
    """A frozen copy of the model, which is refreshed every `target_update_every` updates."""

    def __init__(self, model: M) -> None:
        self.network = copy.deepcopy(model).requires_grad_(False)
        self.refreshes = 0

    def schedule(self, batch: Batch, updates: int, config: Config) -> list[str]:
        if updates % config.target_update_every and self.refreshes:
            return []
        self.refreshes += 1
        return [REFRESH]

    def refresh_if_due(self, update: Update[M, Any]) -> None:
        """A transform, which goes after those that update the normalisers, since the copy includes them."""
        if REFRESH in update.events:
            self.network.load_state_dict(update.model.state_dict())

    def counters(self, updates: int) -> dict[str, Any]:
        return {"target_updates": self.refreshes}

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.network.state_dict(), "target_updates": self.refreshes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("target"):  # a run may resume in a form that has a target network from one that had none
            self.network.load_state_dict(state["target"])
            self.refreshes = state["target_updates"]
