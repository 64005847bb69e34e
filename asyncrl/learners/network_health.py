"""Two signs that a network is losing its ability to learn in a long run: dead units and growing weights."""

import math

import torch
from torch import Tensor

from asyncrl.learners.recipe import Trajectories
from asyncrl.models.encoders import Encoder
from asyncrl.models.model import Model
from asyncrl.system.transfers import upload

_OBSERVATIONS, _EVERY_UPDATES = 1024, 1000
_DEAD_RANGE = 0.01
"""Of the mean over the units. A saturated tanh never becomes exactly constant."""


class NetworkHealth:
    """Now and then, runs the actor's encoder on new observations and finds the outputs that do not respond to them."""

    def __init__(self, model: Model) -> None:
        encoder = model.towers[0].encoder
        # A user's encoder may have state that an extra pass would change.
        self._encoder = encoder if isinstance(encoder, Encoder) and list(encoder.parameters()) else None
        self._model, self._due_at = model, 1
        self._extremes: list[Tensor] = []
        """The lowest and highest outputs so far, as two rows."""
        self._seen = 0
        self._dead_units: float | None = None

    @torch.no_grad()
    def observe(self, trajectory: Trajectories, updates: int) -> None:
        if self._encoder is None or updates < self._due_at:
            return
        model, length = self._model, min(len(trajectory["valid"]) - 1, _OBSERVATIONS)
        agents = math.ceil(_OBSERVATIONS / length)
        fields = {
            name: upload(torch.as_tensor(trajectory[name][:length, :agents]), model.device)
            for name in ("valid", *(leaf.name for leaf in model.inputs.actor_leaves))
        }
        with model.lower_precision(model.device):
            outputs = self._encoder(*model.inputs(fields))[fields["valid"].flatten()].float()
        if not len(outputs):
            return
        low, high = torch.cat([*self._extremes, outputs]).aminmax(dim=0)
        self._extremes, self._seen = [torch.stack((low, high))], self._seen + len(outputs)
        if self._seen >= _OBSERVATIONS:
            ranges = self._encoder.largest_by_unit(high - low)
            self._dead_units = float((ranges <= _DEAD_RANGE * ranges.mean()).float().mean())
            self._extremes, self._seen, self._due_at = [], 0, updates + _EVERY_UPDATES

    @torch.no_grad()
    def metrics(self) -> dict[str, float | None]:
        norm = torch.nn.utils.get_total_norm(self._model.parameters())
        return {"weight_norm": float(norm), "dead_units": self._dead_units}
