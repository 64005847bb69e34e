"""Matmuls in 16-bit fixed point: `--precision int16`. fixed_point.c describes the method.

Weights, activations and gradients stay fp32. Only the operands of a matmul are quantised.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asyncrl.graphs.foreign import call_kernel, is_recording
from asyncrl.models.kernels.compiler import library

T = TypeVar("T")

PANEL = 16
"""Widths are multiples of this."""
ACTIVATIONS: tuple[type[nn.Module], ...] = (nn.Identity, nn.ReLU, nn.ELU, nn.Tanh)
MAX_SUM_TERMS, MAX_IMAGE_VALUES = 2**14, 2**20
"""Limits on the terms of one sum and the values of one image. The proof that nothing overflows needs these bounds."""


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("items", "size", "channels", "positions", "taps", "outputs")),
        *((name, ctypes.c_int64) for name in ("pixels", "activation", "threads")),
        *((name, ctypes.c_void_p) for name in ("rows", "columns")),
    )


@dataclass(frozen=True)
class Patches:
    """int32 im2col offsets. Of an input's `size` values, the matmul reads those at `rows[position] + columns[tap]`."""

    size: int
    channels: int
    rows: Tensor
    columns: Tensor


@functools.cache
def _dense_patches(size: int) -> Patches:
    return Patches(size, size, torch.zeros(1, dtype=torch.int32), torch.arange(size, dtype=torch.int32))


class Int16Matmul:
    """`activation(x @ matrix + bias)`, with the matrix [taps, outputs] quantised once however often it is used."""

    def __init__(
        self, matrix: Tensor, bias: Tensor, activation: type[nn.Module] = nn.Identity, patches: Patches | None = None
    ) -> None:
        self._matrix, self._bias = matrix, bias.contiguous()
        self._activation, self._patches = ACTIVATIONS.index(activation), patches or _dense_patches(len(matrix))
        p = self._patches
        self._shape = p.size, p.channels, len(p.rows), *matrix.shape
        self._offsets, self._width = (p.rows.data_ptr(), p.columns.data_ptr()), len(p.rows) * len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        """Map [N, size], as floats or uint8, to [N, positions * outputs]."""
        if torch.is_grad_enabled() and (self._matrix.requires_grad or x.requires_grad):
            return _Int16MatmulFunction.apply(x.contiguous(), self._matrix, self._bias, self)
        return self.forward(x.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        y = torch.empty((x.shape[0], self._width))
        call_kernel(functools.partial(_bind_forward, self._layer(x)), [y], [x, *self._packed, self._bias])
        return y

    def backward(
        self, x: Tensor, y: Tensor | None, grad_y: Tensor, needs_grad_x: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The gradients of x (if `needs_grad_x`), the matrix and the bias. Only an activation needs y."""
        layer = self._layer(x)
        grad_x = torch.empty_like(x) if needs_grad_x else None
        per_thread = torch.zeros(layer.threads, layer.taps + 1, layer.outputs)
        transposed = self._transposed if needs_grad_x else (None, None)
        read = [x, y, grad_y.contiguous(), *transposed]
        call_kernel(functools.partial(_bind_backward, layer), [per_thread, grad_x], read)
        summed = per_thread.sum(0) if len(per_thread) > 1 else per_thread[0]
        return grad_x, summed[:-1], summed[-1]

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
        return _Layer(items, *self._shape, pixels, self._activation, threads, *self._offsets)


class _Int16MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor, matmul: Int16Matmul) -> Tensor:
        y, ctx.matmul = matmul.forward(x), matmul
        ctx.save_for_backward(x, y if matmul._activation else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        return *ctx.matmul.backward(x, y, grad_y, ctx.needs_input_grad[0]), None


class QuantizedWeights(Generic[T]):
    """A layer's quantised weights. For a `frozen` (inference-only) layer, they are cached until the weights change.

    A trained layer's are rebuilt on each call, because the optimiser's writes bypass torch's version counters.
    """

    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
        self._cache: tuple[list[int], T] | None = None

    def get(self, weights: list[Tensor], make: Callable[[], T]) -> T:
        if not self.frozen or is_recording():
            return make()
        versions = [weight._version for weight in weights]
        if not self._cache or self._cache[0] != versions:
            self._cache = versions, make()
        return self._cache[1]


def _pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    height, width = matrix.shape
    assert matrix.dtype == torch.float32 and height % 2 == 0 and width % PANEL == 0
    packed, scales = torch.empty(height // 2 * width, dtype=torch.int32), torch.empty(width)
    call_kernel(_bind_pack, [packed, scales], [matrix.detach().contiguous()])
    return packed, scales


def _bind_pack(packed: Tensor, scales: Tensor, matrix: Tensor) -> Callable[[], object]:
    sizes = map(ctypes.c_int64, matrix.shape)
    return functools.partial(library().pack, _pointer(matrix), *sizes, _pointer(packed), _pointer(scales))


def _bind_forward(layer: _Layer, y: Tensor, *read: Tensor) -> Callable[[], None]:
    return _bind("forward", layer, *read, y)


def _bind_backward(
    layer: _Layer, per_thread: Tensor, grad_x: Tensor | None, *read: Tensor | None
) -> Callable[[], None]:
    return _bind("backward", layer, *read, per_thread, grad_x)


def _bind(name: str, layer: _Layer, *tensors: Tensor | None) -> Callable[[], None]:
    kernel, pointers, max_threads = getattr(library(), name), [_pointer(x) for x in tensors], layer.threads

    def call() -> None:
        layer.threads = min(max_threads, torch.get_num_threads())
        if kernel(ctypes.byref(layer), *pointers):
            raise MemoryError

    return call


def _pointer(x: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if x is None else x.data_ptr())
