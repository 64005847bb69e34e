"""Descriptions of tensors, which say where their values lie without holding any memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. It has a `storage` if it outlives the step, as weights and inputs do."""

    nbytes: int
    storage: torch.UntypedStorage | None = None


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def temporary(cls, shape: Sequence[int], dtype: torch.dtype) -> "View":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), strides)

    @classmethod
    def of(cls, x: Tensor, buffer: Buffer | None = None) -> "View":
        buffer = buffer or Buffer(x.untyped_storage().nbytes(), x.untyped_storage())
        return cls(buffer, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tensor(self, storage: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def expand(self, shape: Sequence[int]) -> "View":
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._with(tuple(shape), (*[0] * (len(shape) - len(self.shape)), *strides))

    def unsqueeze(self, dim: int) -> "View":
        dim %= len(self.shape) + 1
        return self._with((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def permute(self, dims: Sequence[int]) -> "View":
        return self._with(tuple(self.shape[dim] for dim in dims), tuple(self.strides[dim] for dim in dims))

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> "View":
        shape, strides, kept = list(self.shape), list(self.strides), range(self.shape[dim])[start:stop:step]
        shape[dim], strides[dim] = len(kept), strides[dim] * step
        return self._with(tuple(shape), tuple(strides), kept.start * self.strides[dim])

    def _with(self, shape: tuple[int, ...], strides: tuple[int, ...], shift: int = 0) -> "View":
        return View(self.buffer, self.dtype, shape, strides, self.offset + shift)


def leaves(value: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in a value, or in the lists and tuples that it holds."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    return [replaced(item, kind, replace) for item in value] if isinstance(value, list | tuple) else value
