"""Each lowering rule and kernel against torch, over shapes, strides, types and special values."""

import math

import pytest
import torch
from torch.nn import functional

from asyncrl.graphs.cpu.lowering import lower
from asyncrl.graphs.cpu.program import CpuBackend
from asyncrl.graphs.tape import record
from asyncrl.system.threads import torch_threads

aten = torch.ops.aten
SHAPES = [(1, 1, 1), (3, 2, 5), (2, 37, 19), (700, 1, 2), (2, 3, 1100)]
SPECIAL = [0.0, -0.0, 1e-40, 1e-7, -1e-7, 0.3, 1.0, -5.0, 19.0, 88.0, -85.0, 100.0, 3e38, math.inf, -math.inf, math.nan]

ARITHMETIC = {
    "add": lambda x, y: (x + y, x + 2, x.add(y, alpha=3), x.clone().add_(y[0]), 2 - x, x.sub(y, alpha=0.5), -x),
    "mul": lambda x, y: (x * y[:, :1], x / (y.abs() + 1), x.square(), (y.abs() + 1).rsqrt(), 1 / (y.abs() + 1)),
    "three": lambda x, y: (x.addcmul(y, y), x.addcmul(y, x, value=-2), x.lerp(y, y.abs()), x.lerp(y, 0.9)),
    "order": lambda x, y: (x.minimum(y), x.maximum(y), x.clamp(-0.5, 0.2), x.clamp(min=y), x.sign(), x.abs().sqrt()),
    "logic": lambda x, y: (x < y, x >= 0, (x > y) & (y <= 0), ~(x == y) | (x != 0), (x < 0) * (y < 0), (x < 9).all(1)),
    "select": lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y > 0, 7), x * (y > 0), x.nan_to_num(0, 0, 0)),
    "cast": lambda x, y: ((5 * x).long(), x.bool(), x.double(), x.float(), (5 * x).long() > 0.5, (x > 0).sum(1)),
    "join": lambda x, y: (
        x.mT.contiguous(),
        torch.cat((x, y[:, :0], y), 1),
        torch.stack((x, y), -1),
        torch.full_like(x, 3),
    ),
    "reduce": lambda x, y: (x.sum(), x.sum(0), x.sum((0, 2), True), x.mean(-1), x.amax(1), x.amin((0, 1)), x.mean()),
    "argmax": lambda x, y: (x.argmax(-1), x.round(decimals=0).argmax(0, True)),
}
FLOAT32 = {
    "softmax": lambda x, y: (x.softmax(1), x.log_softmax(-1), aten._log_softmax_backward_data(y, -x.abs(), 0, x.dtype)),
    "softmax backward": lambda x, y: (aten._softmax_backward_data(y, x.softmax(1), 1, x.dtype),),
    "pad": lambda x, y: (aten.constant_pad_nd(x, [1, 2, 0, 1], 3), aten.constant_pad_nd(x, [-1, 2])),
    "backward": lambda x, y: (
        *(aten.tanh_backward(x, y), aten.sigmoid_backward(x, y), aten.threshold_backward(x, y, 0)),
        aten.elu_backward(x, 1, 1, 1, True, y),
        aten.slice_backward(x, [*x.shape[:2], 2 * x.shape[2] + 1], 2, 1, 2**63 - 1, 2),
    ),
    "gather": lambda x, y: (
        x.gather(1, y.argmax(1, True)),
        x.index_select(2, y[0].argmax(1)),
        x[y.argmax(0)[:2, :2] - len(x)],
        (x > 0).index_select(2, y[0].argmax(1)),
    ),
    "scatter": lambda x, y: (
        x.scatter(2, y.argmax(2, True), 4.0),
        x.clone().scatter_add_(0, (y > 0) * (len(x) - 1), y),
        x.index_add(1, y[0].argmax(0)[:1], y[:, :1]),
    ),
}


def check(function, make_inputs, fallbacks=(), **tolerance):
    """Record on one set of values, and replay on another."""
    inputs = make_inputs()

    def step():
        return {str(i): x for i, x in enumerate(function(*inputs))}

    _, tape = record(step, {str(i): x for i, x in enumerate(inputs)})
    assert {str(x.function) for x in tape.entries if lower(x) is None} <= set(fallbacks)
    program = CpuBackend().build(step, tape, None)
    for x, new in zip(inputs, make_inputs(), strict=True):
        x.copy_(new)
    program.replay()
    torch.testing.assert_close(program.outputs, step(), equal_nan=True, **tolerance)


def laid_out(shape, layout, dtype=torch.float32):
    if layout == "transposed":
        return torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    if layout == "sliced":
        return torch.randn([2 * size + 1 for size in shape], dtype=dtype)[(slice(1, None, 2),) * len(shape)]
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in ARITHMETIC | FLOAT32), *((x, torch.float64) for x in ARITHMETIC)],
)
def test_rules(name, dtype, layout):
    for shape in SHAPES:
        check(
            (ARITHMETIC | FLOAT32)[name],
            lambda shape=shape: (laid_out(shape, layout, dtype), torch.randn(shape, dtype=dtype)),
            fallbacks=["aten.round.decimals"],
            rtol=1e-5,
            atol=1e-4 if name in ("reduce", "softmax", "scatter") else 1e-6,
        )


@pytest.mark.parametrize(
    "function", [torch.exp, torch.expm1, torch.log, torch.tanh, torch.sigmoid, torch.relu, functional.elu]
)
def test_functions_are_accurate_to_a_few_bits_and_keep_nan(function):
    def values():
        spread = torch.randn(4000) * 10 ** torch.linspace(-6, 1.2, 4000)
        return [torch.cat((torch.tensor(SPECIAL), spread, 1 + spread.abs() / 1e3))]

    check(lambda x: [function(x)], values, rtol=5e-7, atol=1e-37)


def test_nan_passes_through_comparisons_as_in_torch():
    def pairs():
        return list(torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL)).T.contiguous())

    for name in ("order", "select"):
        check(ARITHMETIC[name], pairs)
    check(lambda x, y: (torch.stack((x, y)).amax(0), torch.stack((x, y), 1).amin(1), x <= y, x != y), pairs)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layouts", [("contiguous",) * 2, ("transposed", "sliced"), ("sliced", "transposed")])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 3, 2), (13, 130, 16), (400, 5, 83), (390, 260, 200), (2, 700, 1), (20, 400, 300)]
)
def test_matmul(sizes, layouts, threads):
    rows, depth, columns = sizes

    def products(a, b, bias):
        layer, square = torch.addmm(bias, a, b), a @ b
        return layer.tanh(), torch.addmm(bias, a, b).relu_(), square.addmm_(a, b, alpha=0.5), a @ b[:, 0], layer.sum(0)

    with torch_threads(threads):
        check(
            products,
            lambda: (laid_out((rows, depth), layouts[0]), laid_out((depth, columns), layouts[1]), torch.randn(columns)),
            rtol=1e-4,
            atol=2e-3,
        )


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(1, 3), (3, 2, 5), (37, 19), (300, 1, 256), (2, 1100)])
def test_layer_norm_and_its_gradients(shape, threads):
    def both_passes(x, grad, weight, bias):
        y, *moments = aten.native_layer_norm(x, shape[-1:], weight, bias, 1e-2)
        every, frozen = (
            aten.native_layer_norm_backward(grad, x, shape[-1:], *moments, weight, bias, [True, trained, trained])
            for trained in (True, False)
        )
        return y, *moments, *every, frozen[0]

    with torch_threads(threads):
        check(
            both_passes,
            lambda: (3 + torch.randn(shape), torch.randn(shape), *torch.randn(2, shape[-1])),
            rtol=1e-4,
            atol=1e-4,
        )


def test_a_rows_maximum_and_sum_keep_nan_and_infinity():
    def rows():
        return [torch.cat((torch.tensor(SPECIAL)[:, None], torch.full((len(SPECIAL), 70), -1.0)), 1).roll(40, 1)]

    check(lambda x: (x.amax(1), x.sum(1)), rows, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_pixels_are_gathered_by_rows_and_one_by_one(shape):
    def gathered(x, y):
        windows = x.flatten().unfold(0, shape[-1], 1)
        return x[y - len(x)], x.mT[y], x[..., ::2][y], x.index_select(2, y.clamp(max=shape[2] - 1)), windows[y]

    check(gathered, lambda: (torch.randint(256, shape, dtype=torch.uint8), torch.randint(shape[0], (5,))))


@pytest.mark.parametrize("rows", [False, True])
def test_an_index_out_of_range_raises(rows):
    x, pixels, index = torch.zeros(3), torch.zeros(3, 20, dtype=torch.uint8), torch.tensor([2])
    _, tape = record(step := lambda: {"y": pixels[index] if rows else x.gather(0, index)}, {})
    program = CpuBackend().build(step, tape, None)
    index.fill_(3)
    with pytest.raises(IndexError):
        program.replay()
