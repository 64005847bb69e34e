"""Products in 16-bit fixed point: `--precision int16`. fixed_point.c has the method.

Weights, activations and gradients stay fp32. Only the operands of a product are rounded.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asyncrl.models.kernels.compiler import library

T = TypeVar("T")

PANEL = 16
"""Widths are multiples of this."""
ACTIVATIONS: tuple[type[nn.Module], ...] = (nn.Identity, nn.ReLU, nn.ELU, nn.Tanh)
MOST_SUMMED, MOST_VALUES = 2**14, 2**20
"""Terms of one sum, and values of one image. The proof that nothing overflows needs these bounds."""


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("items", "size", "channels", "positions", "taps", "outputs")),
        *((name, ctypes.c_int64) for name in ("pixels", "activation", "threads")),
        *((name, ctypes.c_void_p) for name in ("rows", "columns")),
    )


@dataclass(frozen=True)
class Patches:
    """Of `size` values, those at `rows[position] + columns[tap]` are multiplied by the matrix. Both are int32."""

    size: int
    channels: int
    rows: Tensor
    columns: Tensor


@functools.cache
def _whole_rows(size: int) -> Patches:
    return Patches(size, size, torch.zeros(1, dtype=torch.int32), torch.arange(size, dtype=torch.int32))


class Int16Matmul:
    """`activation(x @ matrix + bias)`, with the matrix [taps, outputs] rounded once however often it is used."""

    def __init__(
        self, matrix: Tensor, bias: Tensor, activation: type[nn.Module] = nn.Identity, patches: Patches | None = None
    ) -> None:
        self._matrix, self._bias = matrix, bias.contiguous()
        self._activation, self._patches = ACTIVATIONS.index(activation), patches or _whole_rows(len(matrix))
        p = self._patches
        self._shape = p.size, p.channels, len(p.rows), *matrix.shape
        self._tables, self._width = (p.rows.data_ptr(), p.columns.data_ptr()), len(p.rows) * len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        """[N, size], as floats or uint8, to [N, positions * outputs]."""
        if torch.is_grad_enabled() and (self._matrix.requires_grad or x.requires_grad):
            return _Differentiable.apply(x.contiguous(), self._matrix, self._bias, self)
        return self.forward(x.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        y = torch.empty((x.shape[0], self._width))
        _call("forward", self._layer(x), x, *self._packed, self._bias, y)
        return y

    def backward(self, x: Tensor, y: Tensor | None, of_y: Tensor, to_x: bool) -> tuple[Tensor | None, Tensor, Tensor]:
        """The gradients of x if it is wanted, of the matrix and of the bias. Only an activation needs y."""
        layer = self._layer(x)
        of_x, shares = torch.empty_like(x) if to_x else None, torch.zeros(layer.threads, layer.taps + 1, layer.outputs)
        _call("backward", layer, x, y, of_y.contiguous(), *(self._transposed if to_x else (None, None)), shares, of_x)
        total = shares.sum(0) if len(shares) > 1 else shares[0]
        return of_x, total[:-1], total[-1]

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor]:
        return _pack(self._matrix)

    @functools.cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        return _pack(self._matrix.t())

    def _layer(self, x: Tensor) -> _Layer:
        (items, size), pixels = x.shape, x.dtype is torch.uint8
        assert x.is_cpu and x.is_contiguous() and size == self._shape[0] and (pixels or x.dtype is torch.float32)
        threads = max(min(torch.get_num_threads(), items // 2), 1)
        return _Layer(items, *self._shape, pixels, self._activation, threads, *self._tables)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor, product: Int16Matmul) -> Tensor:
        y, ctx.product = product.forward(x), product
        ctx.save_for_backward(x, y if product._activation else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        return *ctx.product.backward(x, y, of_y, ctx.needs_input_grad[0]), None


class QuantizedWeights(Generic[T]):
    """What a layer makes of its weights. That of a `frozen` layer, which only acts, is kept until they change.

    An optimiser writes to trained weights in ways that torch's version counters do not see.
    """

    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
        self._kept: tuple[list[int], T] | None = None

    def of(self, weights: list[Tensor], make: Callable[[], T]) -> T:
        if not self.frozen:
            return make()
        versions = [weight._version for weight in weights]
        if not self._kept or self._kept[0] != versions:
            self._kept = versions, make()
        return self._kept[1]


def _pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    height, width = matrix.shape
    assert matrix.dtype == torch.float32 and height % 2 == 0 and width % PANEL == 0
    packed, scales = torch.empty(height // 2 * width, dtype=torch.int32), torch.empty(width)
    source = matrix.detach().contiguous()
    library().pack(_pointer(source), ctypes.c_int64(height), ctypes.c_int64(width), _pointer(packed), _pointer(scales))
    return packed, scales


def _call(name: str, layer: _Layer, *tensors: Tensor | None) -> None:
    if getattr(library(), name)(ctypes.byref(layer), *map(_pointer, tensors)):
        raise MemoryError


def _pointer(x: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if x is None else x.data_ptr())
