"""Array operations on views, each of which appends instructions."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from asyncrl.graphs.cpu import instructions
from asyncrl.graphs.cpu.instructions import Instruction, Unsupported, typed
from asyncrl.graphs.views import View

Value = View | float
_ON_BOOLEANS = {"mul": "min", "add": "max"}


class Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def copy(self, out: View, x: Value) -> View:
        if out.size:
            self.instructions.append(instructions.copy(out, _view(x, out.dtype)))
        return out

    def map(self, function: str, out: View, *inputs: Value) -> View:
        """An elementwise function, computed in the output's type. The condition of `where` stays boolean."""
        function = _ON_BOOLEANS.get(function, function) if out.dtype == torch.bool else function
        dtypes = [torch.bool if function == "where" else out.dtype, *[out.dtype] * (len(inputs) - 1)]
        return self._elementwise(typed(function, out.dtype), out, out.dtype, inputs, dtypes)

    def compare(self, function: str, out: View, a: Value, b: Value) -> View:
        stand_ins: Any = (torch.empty([0] * bool(x.shape), dtype=x.dtype) if isinstance(x, View) else x for x in (a, b))
        dtype = torch.result_type(*stand_ins)
        return self._elementwise(typed(function, dtype), out, torch.bool, (a, b), (dtype, dtype))

    def reduce(self, function: str, out: View, x: View, dims: Sequence[int] | None) -> View:
        """Reduce `dims`, or all dimensions. `out` may keep them or not."""
        if not x.size:
            raise Unsupported
        kept, reduced = out, _dims(x, dims)
        for dim in reduced if len(out.shape) < len(x.shape) else ():
            kept = kept.unsqueeze(dim)
        function = typed(function, out.dtype)
        try:
            self.instructions.append(instructions.reduction(function, kept, x))
        except Unsupported:  # the reduced dimensions may not be adjacent in memory
            order = [*(dim for dim in range(len(x.shape)) if dim not in reduced), *reduced]
            gathered = self.copy(like(x.permute(order)), x.permute(order))
            self.instructions.append(instructions.reduction(function, kept.permute(order), gathered))
        return out

    def reduced(self, function: str, x: View, dims: Sequence[int] | None) -> View:
        """As `reduce`, into a new view that keeps the dimensions."""
        shape = [1 if dim in _dims(x, dims) else size for dim, size in enumerate(x.shape)]
        return self.reduce(function, View.temporary(shape, x.dtype), x, dims)

    def rowwise(self, kernel: str, out: View, *inputs: View) -> View:
        self.instructions.append(instructions.rowwise(f"row_{kernel}", out, inputs))
        return out

    def gather(self, out: View, x: View, dim: int, index: View) -> None:
        if out.size:
            self.instructions.append(instructions.indexing("gather", out.shape, out, x.slice(dim, 0, 1), index, x, dim))

    def scatter(self, kernel: str, out: View, dim: int, index: View, values: Value) -> None:
        if index.size:
            row, x = out.slice(dim, 0, 1), _view(values, out.dtype)
            self.instructions.append(instructions.indexing(kernel, index.shape, row, x, index, out, dim))

    def matmul(self, out: View, a: View, b: View, addend: View | None = None) -> View:
        if out.size:
            self.instructions.append(instructions.matmul(out, a, b, addend))
        return out

    def _elementwise(
        self, function: str, out: View, result: torch.dtype, inputs: Sequence[Value], dtypes: Sequence[torch.dtype]
    ) -> View:
        if out.size:
            pairs = [(_view(x, dtype), dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
            self.instructions.append(instructions.elementwise(function, out, result, pairs))
        return out


def like(x: View, dtype: torch.dtype | None = None) -> View:
    return View.temporary(x.shape, dtype or x.dtype)


def _dims(x: View, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % len(x.shape) for dim in dims) if dims and x.shape else list(range(len(x.shape)))


def _view(x: Value, dtype: torch.dtype) -> View:
    return x if isinstance(x, View) else _constant(x, repr(x), dtype)


@functools.lru_cache(1024)
def _constant(x: float, spelling: str, dtype: torch.dtype) -> View:
    """The spelling tells -0.0 from 0.0."""
    return View.of(torch.tensor(x, dtype=dtype))
