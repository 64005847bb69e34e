"""The instructions of kernels.c: choosing their loops, and encoding them."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from asyncrl.graphs.views import Buffer, View
from asyncrl.system import machine
from asyncrl.system.c_compiler import load_library

_DIMS, _OPERANDS = 4, 4
_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "b8",
}
_EXTENSIONS = {"avx2": ["-mavx2"], "fma": ["-mfma"], "avx512vl": ["-march=skylake-avx512", "-mprefer-vector-width=512"]}
_SHORT_ROW = 16
"""A shorter innermost loop costs more in overhead than a longer one with a stride."""
_LONG_ROW = 1024
"""A longer row is summed in tiles, to limit the rounding error."""
_MIN_SHARED_VALUES, _MIN_SHARED_PRODUCTS = 2**16, 2**21
"""Less work than this is not worth waking other threads for."""


class Unsupported(Exception):
    """No kernel fits these types or strides."""


@functools.cache
def library() -> ctypes.CDLL | str:
    """The kernels, or else why there are none."""
    extensions = [flag for name, flags in _EXTENSIONS.items() if name in machine.cpu_flags() for flag in flags]
    flags = ["-O2", "-fno-trapping-math", "-fno-strict-aliasing", *extensions]
    return load_library(Path(__file__).with_name("kernels.c"), flags)


class Operand(NamedTuple):
    view: View
    strides: tuple[int, ...]
    """For each loop, in elements."""
    dtype: torch.dtype
    """As the function takes or gives it."""
    convert: int = 0


@dataclass(slots=True)
class Instruction:
    kernel: str
    function: str | None
    shape: tuple[int, ...]
    operands: list[Operand]
    split: int = -1
    indexed: tuple[int, int] = (0, 0)
    pure = True

    @property
    def written(self) -> list[View]:
        return [self.operands[0].view]

    @property
    def read(self) -> list[View]:
        return [operand.view for operand in self.operands[1:]]

    def encode(self, address_of: Callable[[Buffer], int]) -> list[int]:
        words = [_symbol(self.kernel), _symbol(self.function) if self.function else 0, self.split, len(self.operands)]
        words += [*self.indexed, *self.shape]
        for view, strides, dtype, convert in self.operands:
            size = view.dtype.itemsize
            direct = dtype == view.dtype and (strides[-1] == 1 or self.shape[-1] == 1)
            words += [address_of(view.buffer) + view.offset * size, convert, dtype.itemsize, direct]
            words += [stride * size for stride in strides]
        return words + [0] * ((4 + _DIMS) * (_OPERANDS - len(self.operands)))


def typed(name: str, dtype: torch.dtype) -> str:
    """The name of a function for this type."""
    _symbol(symbol := f"{name}_{_TYPES.get(dtype)}")
    return symbol


def copy(out: View, x: View) -> Instruction:
    shape, strides = _nest(out.shape, [out, x])
    operands = [Operand(out, strides[0], out.dtype), _input(x, strides[1], out.dtype)]
    transposes = out.dtype == x.dtype == torch.float32 and strides[0][-1] == strides[1][-2] == 1
    return Instruction("transpose" if transposes else "copy", None, shape, operands, _split(shape))


def elementwise(
    function: str, out: View, result: torch.dtype, inputs: Sequence[tuple[View, torch.dtype]]
) -> Instruction:
    shape, (out_strides, *strides) = _nest(out.shape, [out, *(x for x, _ in inputs)])
    operands = [_input(x, each, dtype) for (x, dtype), each in zip(inputs, strides, strict=True)]
    return Instruction("map", function, shape, [_output(out, out_strides, result), *operands], _split(shape))


def reduction(function: str, out: View, x: View) -> Instruction:
    """`out` has size 1 in the dimensions that are reduced."""
    loops = _loops(x.shape, [x, out])
    kept = sorted((loop for loop in loops if loop.strides[1]), key=lambda loop: loop.size)
    reduced, *others = [loop for loop in loops if not loop.strides[1]] or [_Loop(1, (0, 0))]
    if others:
        raise Unsupported
    row = next((loop for loop in kept if loop.strides[0] == 1 and loop.size >= _SHORT_ROW), None)
    if kept and reduced.size < 4 * _SHORT_ROW and kept[-1].size > reduced.size:
        row = row or kept[-1]
    order = [*(loop for loop in kept if loop is not row), reduced, *([row] if row else [])]
    shape, strides = _padded(order, 2)
    operands = [_output(out, strides[1], out.dtype), _input(x, strides[0], out.dtype)]
    split = _split(shape, [dim for dim in range(_DIMS) if strides[1][dim]])
    contiguous = not row and strides[0][-1] == 1 and shape[-1] <= _LONG_ROW and x.dtype == out.dtype
    if contiguous and function in ("add_f32", "max_f32"):
        return Instruction(f"row_{function.removesuffix('_f32')}", None, shape, operands, split)
    return Instruction("reduce_rows" if row else "reduce_each_row", function, shape, operands, split)


def rowwise(kernel: str, out: View, inputs: Sequence[View]) -> Instruction:
    """Each operand has the shape of the first input, or size 1 in the last dimension."""
    views, (*leading, width) = [out, *inputs], inputs[0].shape
    if any(x.dtype != torch.float32 or (x.shape[-1] > 1 and x.strides[-1] != 1) for x in views) or not out.size:
        raise Unsupported
    _symbol(kernel)
    loops = _loops((*leading, 1), [x.slice(-1, 0, 1) for x in views])
    shape, strides = _padded([*loops, _Loop(width, tuple(int(x.shape[-1] > 1) for x in views))], len(views))
    operands = [Operand(x, each, x.dtype) for x, each in zip(views, strides, strict=True)]
    return Instruction(kernel, None, shape, operands, _split(shape, range(_DIMS - 1)))


def indexing(
    kernel: str, shape: Sequence[int], out: View, x: View, index: View, indexed: View, dim: int
) -> Instruction:
    """`index` counts along dimension `dim` of `indexed`. The operand that is part of it has size 1 there."""
    if index.dtype != torch.int64 or out.dtype != x.dtype:
        raise Unsupported
    loops, strides = _nest(shape, views := [out, x, index])
    operands = [Operand(view, each, view.dtype) for view, each in zip(views, strides, strict=True)]
    extent = indexed.shape[dim], indexed.strides[dim] * indexed.dtype.itemsize
    return Instruction(typed(kernel, out.dtype), None, loops, operands, indexed=extent)


def matmul(out: View, a: View, b: View, addend: View | None) -> Instruction:
    addends = [addend.expand(out.shape)] if addend else []
    (rows, columns), depth = out.shape, a.shape[1]
    if any(x.dtype != torch.float32 for x in (out, a, b, *addends)) or not depth:
        raise Unsupported
    if (columns > 1 and any(x.strides[1] != 1 for x in (out, *addends))) or (depth > 1 and not a.strides[1]):
        raise Unsupported
    _symbol("matmul")
    operands = [Operand(x, (0, x.strides[0], 1, 0), x.dtype) for x in (out, *addends)]
    operands[1:1] = (
        Operand(a, (0, a.strides[0], 0, a.strides[1] or 1), a.dtype),
        Operand(b, (0, 0, *b.strides[::-1]), b.dtype),
    )
    split = -1 if rows * columns * depth < _MIN_SHARED_PRODUCTS else 2 if columns >= 4 * rows else 1
    return Instruction("matmul", None, (1, rows, columns, depth), operands, split)


@functools.cache
def _symbol(name: str) -> int:
    if isinstance(kernels := library(), str) or not hasattr(kernels, name):
        raise Unsupported
    return ctypes.cast(getattr(kernels, name), ctypes.c_void_p).value or 0


def _input(x: View, strides: tuple[int, ...], dtype: torch.dtype) -> Operand:
    return Operand(x, strides, dtype, _symbol(f"{_TYPES.get(dtype)}_from_{_TYPES.get(x.dtype)}"))


def _output(out: View, strides: tuple[int, ...], dtype: torch.dtype) -> Operand:
    return Operand(out, strides, dtype, _symbol(f"{_TYPES.get(out.dtype)}_from_{_TYPES.get(dtype)}"))


class _Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]


def _loops(shape: Sequence[int], views: Sequence[View]) -> list[_Loop]:
    """The fewest loops that cover `shape`, in the first view's memory order."""
    by_dim = zip(shape, zip(*(view.expand(shape).strides for view in views), strict=True), strict=True)
    loops: list[_Loop] = []
    for size, strides in sorted(by_dim, key=lambda dim: -dim[1][0]):
        if loops and loops[-1].strides == tuple(size * stride for stride in strides):
            loops[-1] = _Loop(loops[-1].size * size, strides)
        elif size != 1:
            loops.append(_Loop(size, strides))
    return loops


def _nest(shape: Sequence[int], views: Sequence[View]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    loops = _loops(shape, views)
    if loops and loops[-1].size < _SHORT_ROW:
        loops.append(loops.pop(max(range(len(loops)), key=lambda i: (loops[i].size, i))))
    return _padded(loops, len(views))


def _padded(loops: list[_Loop], operands: int) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The shape, and each operand's strides."""
    if len(loops) > _DIMS:
        raise Unsupported
    loops = [_Loop(1, (0,) * operands)] * (_DIMS - len(loops)) + loops
    return tuple(loop.size for loop in loops), list(zip(*(loop.strides for loop in loops), strict=True))


def _split(shape: tuple[int, ...], allowed: Sequence[int] = range(_DIMS)) -> int:
    return max(allowed, key=shape.__getitem__, default=-1) if math.prod(shape) >= _MIN_SHARED_VALUES else -1
