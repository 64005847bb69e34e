"""How torch's operations are made of the kernels' instructions. Any other operation stays a call to torch.

A rule gets a `Builder`, the result's view or a list of several, and the operation's arguments. It serves the in-place
form too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from asyncrl.graphs.cpu.builder import Builder, Value, like
from asyncrl.graphs.cpu.instructions import Instruction, Unsupported
from asyncrl.graphs.tape import Operation
from asyncrl.graphs.views import View

Rule = Callable[..., object]
R = TypeVar("R", bound=Rule)
_RULES: dict[str, Rule] = {}
_MAX_DOT_SIZE = 2**16
"""A longer product would not stay in cache between its two instructions."""


def lower(operation: Operation) -> list[Instruction] | None:
    """None if the kernels cannot do it."""
    rule = _RULES.get(operation.function.overloadpacket.__name__.removesuffix("_"))
    if not rule or operation.function.namespace != "aten":
        return None
    builder, out = Builder(), operation.results[0] if len(operation.results) == 1 else operation.results
    try:
        rule(builder, out, *(x for name, x in operation.arguments.items() if name != "out"))
    except Unsupported:
        return None
    return builder.instructions


def _rule(*names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _mapping(function: str) -> Rule:
    return lambda b, out, *inputs: b.map(function, out, *inputs)


def _comparing(function: str, swap: bool = False) -> Rule:
    return lambda b, out, x, y: b.compare(function, out, *((y, x) if swap else (x, y)))


def _on_booleans(function: str, b: Builder, out: View, x: View, y: Value = False) -> None:
    _require(out.dtype == torch.bool)
    b.map(function, out, x, y)


_RULES |= {name: _mapping(name) for name in ("mul", "abs", "sqrt", "exp", "expm1", "log", "lerp", "sign", "where")}
_RULES |= {name: _mapping(name) for name in ("tanh", "sigmoid", "relu", "tanh_backward", "sigmoid_backward")}
_RULES |= {"minimum": _mapping("min"), "maximum": _mapping("max"), "sgn": _mapping("sign")}
_RULES |= {name: _comparing(name) for name in ("eq", "ne", "lt", "le")}
_RULES |= {"gt": _comparing("lt", swap=True), "ge": _comparing("le", swap=True)}
_RULES |= {
    f"{kind}_{name}": functools.partial(_on_booleans, function)
    for kind in ("bitwise", "logical")
    for name, function in {"and": "min", "or": "max", "not": "eq"}.items()
}
_rule("empty", "empty_like", "new_empty", "empty_strided")(lambda *_: None)
_rule("zero", "zeros", "zeros_like", "new_zeros")(lambda b, out, *_: b.copy(out, 0))
_rule("ones", "ones_like", "new_ones")(lambda b, out, *_: b.copy(out, 1))
_rule("scalar_tensor", "clone", "_to_copy")(lambda b, out, x, *_: b.copy(out, x))
_rule("copy", "fill", "full", "full_like")(lambda b, out, first, x, *_: b.copy(out, x))
_rule("neg")(lambda b, out, x: b.map("mul", out, x, -1))
_rule("reciprocal")(lambda b, out, x: b.map("div", out, 1, x))
_rule("rsqrt")(lambda b, out, x: b.map("div", out, 1, b.map("sqrt", like(out), x)))
_rule("masked_fill")(lambda b, out, x, mask, value: b.map("where", out, mask, value, x))
_rule("amax")(lambda b, out, x, dims, keep: b.reduce("max", out, x, dims))
_rule("amin")(lambda b, out, x, dims, keep: b.reduce("min", out, x, dims))
_rule("mm")(lambda b, out, x, y: b.matmul(out, x, y))
_rule("mv")(lambda b, out, x, y: b.matmul(out.unsqueeze(1), x, y.unsqueeze(1)))


@_rule("add")
def _add(b: Builder, out: View, x: Value, y: Value, alpha: float) -> View:
    return b.map("add", out, x, y) if alpha == 1 else b.map("muladd", out, x, y, alpha)


@_rule("sub")
def _sub(b: Builder, out: View, x: Value, y: Value, alpha: float) -> View:
    return b.map("sub", out, x, y) if alpha == 1 else b.map("muladd", out, x, y, -alpha)


@_rule("rsub")
def _rsub(b: Builder, out: View, x: Value, y: Value, alpha: float) -> None:
    _sub(b, out, y, x, alpha)


@_rule("div")
def _div(b: Builder, out: View, x: View, y: Value, rounding: str | None = None) -> None:
    _require(rounding is None)
    b.map("div", out, x, y)


@_rule("addcmul")
def _addcmul(b: Builder, out: View, x: View, y: View, z: View, factor: float) -> None:
    b.map("muladd", out, x, y if factor == 1 else b.map("mul", like(y, out.dtype), y, factor), z)


@_rule("pow")
def _pow(b: Builder, out: View, x: Value, exponent: Value) -> None:
    _require(exponent in (1, 2))
    b.map("mul", out, x, x if exponent == 2 else 1)


@_rule("clamp")
def _clamp(b: Builder, out: View, x: View, low: Value | None, high: Value | None) -> None:
    if low is not None:
        x = b.map("max", out, x, low)
    if high is not None:
        b.map("min", out, x, high)


@_rule("nan_to_num")
def _nan_to_num(b: Builder, out: View, x: View, *replacements: float | None) -> None:
    _require(set(replacements) == {0})
    b.map("where", out, b.compare("lt", like(x, torch.bool), b.map("abs", like(x), x), math.inf), x, 0)


@_rule("elu")
def _elu(b: Builder, out: View, x: View, *scales: float) -> None:
    _require(set(scales) == {1})
    b.map("elu", out, x)


@_rule("elu_backward")
def _elu_backward(b: Builder, out: View, grad: View, *rest: Any) -> None:
    *scales, is_result, y = rest
    _require(set(scales) == {1} and is_result)
    b.map("elu_backward", out, grad, y)


@_rule("threshold_backward")
def _threshold_backward(b: Builder, out: View, grad: View, y: View, threshold: float) -> None:
    _require(threshold == 0)
    b.map("relu_backward", out, grad, y)


@_rule("cat")
def _cat(b: Builder, out: View, parts: Sequence[View], dim: int) -> None:
    start = 0
    for part in (part for part in parts if part.size):
        b.copy(out.slice(dim, start, start := start + part.shape[dim]), part)


@_rule("stack")
def _stack(b: Builder, out: View, parts: Sequence[View], dim: int) -> None:
    _cat(b, out, [part.unsqueeze(dim) for part in parts], dim)


@_rule("slice_backward")
def _slice_backward(b: Builder, out: View, grad: View, shape: Sequence[int], dim: int, *bounds: int) -> None:
    b.copy(b.copy(out, 0).slice(dim, *bounds), grad)


@_rule("constant_pad_nd")
def _pad(b: Builder, out: View, x: View, padding: Sequence[int], value: float) -> None:
    """Negative padding crops, as in the backward pass."""
    inner = b.copy(out, value) if max(padding) > 0 else out
    for i, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = -1 - i
        inner = inner.slice(dim, max(before, 0), inner.shape[dim] - max(after, 0))
        x = x.slice(dim, max(-before, 0), x.shape[dim] - max(-after, 0))
    b.copy(inner, x)


@_rule("sum")
def _sum(b: Builder, out: View, x: View, dims: Any, *_: object) -> View:
    return b.reduce("add", out, x, dims if isinstance(dims, list) else None)


@_rule("mean")
def _mean(b: Builder, out: View, x: View, dims: Any, *_: object) -> None:
    b.map("div", out, _sum(b, out, x, dims), x.size / out.size)


@_rule("all")
def _all(b: Builder, out: View, x: View, dim: int | list[int] | None = None, *_: object) -> None:
    _require(out.dtype == torch.bool and dim != [])
    b.reduce("min", out, x, [dim] if isinstance(dim, int) else dim)


@_rule("dot")
def _dot(b: Builder, out: View, x: View, y: View) -> None:
    _require(x.size <= _MAX_DOT_SIZE)
    b.reduce("add", out, b.map("mul", like(x), x, y), None)


@_rule("argmax")
def _argmax(b: Builder, out: View, x: View, dim: int | None, keep: bool) -> None:
    """The first position that is not below the maximum."""
    _require(dim is not None and x.shape)
    assert dim is not None
    below = b.compare("lt", like(x, torch.bool), x, b.reduced("max", x, [dim]))
    positions = _along(View.of(torch.arange(x.shape[dim])), dim, x)
    b.reduce("min", out, b.map("where", like(x, torch.int64), below, x.shape[dim], positions), [dim])


@_rule("_softmax")
def _softmax(b: Builder, out: View, x: View, dim: int, to_float: bool) -> None:
    b.map("exp", out, b.map("sub", out, x, b.reduced("max", x, [dim])))
    b.map("div", out, out, b.reduced("add", out, [dim]))


@_rule("_softmax_backward_data")
def _softmax_backward(b: Builder, out: View, grad: View, p: View, dim: int, dtype: torch.dtype) -> None:
    b.map("mul", out, b.map("sub", out, grad, b.reduced("add", b.map("mul", like(out), grad, p), [dim])), p)


@_rule("_log_softmax")
def _log_softmax(b: Builder, out: View, x: View, dim: int, to_float: bool) -> None:
    total = b.reduced("add", b.map("exp", like(out), b.map("sub", out, x, b.reduced("max", x, [dim]))), [dim])
    b.map("sub", out, out, b.map("log", total, total))


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, out: View, grad: View, log_p: View, dim: int, dtype: torch.dtype) -> None:
    b.map("sub", out, grad, b.map("mul", out, b.map("exp", out, log_p), b.reduced("add", grad, [dim])))


@_rule("native_layer_norm")
def _layer_norm(
    b: Builder, results: Sequence[View], x: View, shape: Sequence[int], weight: View, bias: View, eps: float
) -> None:
    _require(len(shape) == 1 and weight and bias)
    out, mean, inverse_std = results
    _mean(b, mean, x, [-1])
    variance = b.rowwise("variance", like(mean), x, mean)
    b.map("div", inverse_std, 1, b.map("sqrt", variance, b.map("add", variance, variance, eps)))
    b.map("muladd", out, bias, b.rowwise("standardize", out, x, mean, inverse_std), weight)


@_rule("native_layer_norm_backward")
def _layer_norm_backward(b: Builder, results: Sequence[View | None], grad: View, x: View, *rest: Any) -> None:
    shape, mean, inverse_std, weight, *_ = rest
    _require(len(shape) == 1 and weight and len(x.shape) > 1)
    (grad_x, grad_weight, grad_bias), rows = results, list(range(len(x.shape) - 1))
    y = b.rowwise("standardize", like(x), x, mean, inverse_std)
    if grad_x:
        b.rowwise("standardize_backward", grad_x, b.map("mul", grad_x, grad, weight), y, inverse_std)
    if grad_weight:
        b.reduce("add", grad_weight, b.map("mul", y, grad, y), rows)
    if grad_bias:
        b.reduce("add", grad_bias, grad, rows)


@_rule("gather")
def _gather(b: Builder, out: View, x: View, dim: int, index: View, sparse: bool) -> None:
    _require(x.shape and len(index.shape) == len(x.shape))
    b.gather(out, x, dim, index)


@_rule("index_select")
def _index_select(b: Builder, out: View, x: View, dim: int, index: View) -> None:
    _require(x.shape and index.shape)
    b.gather(out, x, dim, _along(index, dim, x))


@_rule("index")
def _index(b: Builder, out: View, x: View, indices: Sequence[View | None]) -> None:
    """x[index]."""
    _require(len(indices) == 1 and indices[0] and indices[0].shape)
    index: Any = indices[0]
    dim = len(index.shape) - 1
    for _ in x.shape[1:]:
        index = index.unsqueeze(-1)
    for _ in range(dim):
        x = x.unsqueeze(0)
    b.gather(out, x, dim, index)


def _scatter(kernel: str, b: Builder, out: View, x: View, dim: int, index: View, values: Value, *more: object) -> None:
    _require(x.shape and len(index.shape) == len(x.shape) and not more)
    b.scatter(kernel, out if out == x else b.copy(out, x), dim, index, values)


_RULES |= {name: functools.partial(_scatter, name) for name in ("scatter", "scatter_add")}


@_rule("index_add")
def _index_add(b: Builder, out: View, x: View, dim: int, index: View, values: View, alpha: float) -> None:
    _require(alpha == 1 and x.shape and index.shape)
    _scatter("scatter_add", b, out, x, dim, _along(index, dim, x).expand(values.shape), values)


@_rule("addmm")
def _addmm(b: Builder, out: View, addend: View, x: View, y: View, beta: float, alpha: float) -> None:
    _require(beta == 1)
    if alpha == 1:
        b.matmul(out, x, y, addend)
    else:
        b.map("muladd", out, addend, b.matmul(like(out), x, y), alpha)


def _along(vector: View, dim: int, x: View) -> View:
    """A vector that runs along one dimension of x."""
    for other in range(len(x.shape)):
        if other != dim % len(x.shape):
            vector = vector.unsqueeze(other)
    return vector
