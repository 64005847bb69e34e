"""Values that the runner posts for every rollout worker, present and future."""

import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.weights import Weights

_MOST_BYTES = 1 << 20


class Broadcast:
    def __init__(self) -> None:
        self._shared = Weights({"pickle": FieldSpec((_MOST_BYTES,), "uint8")})
        self._posted: dict[str, Any] = {}
        self._last = b""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_posted": {}, "_last": b""}

    def post(self, values: Mapping[str, Any]) -> None:
        """They join those posted before."""
        data = cloudpickle.dumps(self._posted | dict(values))
        if len(data) > _MOST_BYTES:
            raise pickle.PicklingError("the values for the envs take over 1 MiB. Send the path of a file")
        if data != self._last:
            self._posted, self._last = self._posted | dict(values), data
            with self._shared.writing(self._shared.version + 1):
                self._shared["pickle"].data[: len(data)] = data

    def poll(self, seen: int) -> tuple[int, dict[str, Any]]:
        """The version, and all the values if that is not the one `seen`."""
        if self._shared.version == seen:
            return seen, {}
        with self._shared.reading(wait=True):
            version, data = self._shared.version, bytes(self._shared["pickle"])
        return version, pickle.loads(data)
