"""Values that are broadcast to every rollout worker, including workers that start later."""

import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.weights import Weights

_MAX_BYTES = 1 << 20


class Broadcast:
    def __init__(self) -> None:
        self._shared = Weights({"pickle": FieldSpec((_MAX_BYTES,), "uint8")})
        self._posted: dict[str, Any] = {}
        self._last = b""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_posted": {}, "_last": b""}

    def post(self, values: Mapping[str, Any]) -> None:
        """Merge `values` into those posted before, and publish the result."""
        data = cloudpickle.dumps(self._posted | dict(values))
        if len(data) > _MAX_BYTES:
            raise pickle.PicklingError("the values for the envs take over 1 MiB. Send the path of a file")
        if data != self._last:
            self._posted, self._last = self._posted | dict(values), data
            with self._shared.writing(self._shared.version + 1):
                self._shared["pickle"].data[: len(data)] = data

    def poll(self, last_version: int) -> tuple[int, dict[str, Any]]:
        """The current version, and all the values unless that version is `last_version`."""
        if self._shared.version == last_version:
            return last_version, {}
        with self._shared.reading(wait=True):
            version, data = self._shared.version, bytes(self._shared["pickle"])
        return version, pickle.loads(data)
