"""Reads the metrics of many updates at a time, since each read waits for the device."""

import torch
from torch import Tensor

from asyncrl.core.errors import RunError

_MAX_SKIPS_IN_A_ROW = 10
_AVERAGED = {"mean_value": "value_mean", "mean_loss": "loss"}


class UpdateLog:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._pending: list[Tensor] = []
        self._skips_in_a_row = 0
        self._sums, self._count = dict.fromkeys(_AVERAGED, 0.0), 0

    def add(self, metrics: dict[str, Tensor]) -> None:
        if self._pending and len(metrics) != len(self._names):  # an extension has finished
            kept = [self._names.index(name) for name in metrics]
            self._pending = [row[kept] for row in self._pending]
        self._names = list(metrics)
        self._pending.append(torch.stack([value.float() for value in metrics.values()]))

    def read(self) -> tuple[dict[str, float], int, int]:
        """Since the last read: the mean metrics, the steps trained on, and the updates skipped."""
        if not self._pending:
            return {}, 0, 0
        table = dict(zip(self._names, torch.stack(self._pending).cpu().double().numpy().T, strict=True))
        self._pending.clear()
        skipped = table.pop("skipped") > 0
        for skip in skipped:
            self._skips_in_a_row = self._skips_in_a_row + 1 if skip else 0
            if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
                raise RunError(
                    f"The gradient was NaN or infinite in {_MAX_SKIPS_IN_A_ROW} updates in a row. None was applied. "
                    "Lower --learning_rate, or scale down very large rewards with --reward_scale."
                )
        trained = int(table.pop("trained_steps")[~skipped].sum())
        means = {} if skipped.all() else {name: float(values[~skipped].mean()) for name, values in table.items()}
        applied = int((~skipped).sum())
        self._sums = {name: x + applied * means.get(_AVERAGED[name], 0.0) for name, x in self._sums.items()}
        self._count += applied
        return means, trained, int(skipped.sum())

    def take_means(self) -> dict[str, float | None]:
        """The mean value and loss of the updates that were read since the last call."""
        means = {name: total / self._count if self._count else None for name, total in self._sums.items()}
        self._sums, self._count = dict.fromkeys(_AVERAGED, 0.0), 0
        return means
