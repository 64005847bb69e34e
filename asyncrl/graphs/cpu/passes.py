"""Rewriting a program's list of instructions and calls, and placing its temporaries in memory."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import UntypedStorage

from asyncrl.graphs.cpu.instructions import Instruction
from asyncrl.graphs.tape import Call
from asyncrl.graphs.views import Buffer, View

Item = Instruction | Call
Pool = dict[int, list[UntypedStorage]]
"""Blocks of memory by size, which several programs may share."""
_ACTIVATIONS = ("tanh_f32", "relu_f32", "elu_f32")


def without_dead_code(items: Sequence[Item], outputs: Collection[Buffer]) -> list[Item]:
    live, kept = set(outputs), []
    for item in reversed(items):
        if not item.pure or any(buffer in live or buffer.storage is not None for buffer in _buffers(item.written)):
            live.update(_touched(item))
            kept.append(item)
    return kept[::-1]


def split_invariant(items: Sequence[Item], varying: set[Buffer]) -> tuple[list[Item], list[Item]]:
    """The items that can run ahead of the others, since they depend on no `varying` buffer, and then the others."""
    last_write = {buffer: i for i, item in enumerate(items) for buffer in _buffers(item.written)}
    varying = varying | {buffer for buffer in last_write if buffer.storage is not None}
    varies, count = [False] * len(items), -1
    while count < len(varying):
        count = len(varying)
        for i, item in enumerate(items):
            if not varies[i] and not (item.pure and varying.isdisjoint(_touched(item))):
                varies[i] = True
                varying.update(buffer for buffer in _touched(item) if last_write.get(buffer, -1) >= i)
    return [x for x, v in zip(items, varies, strict=True) if not v], [
        x for x, v in zip(items, varies, strict=True) if v
    ]


def place(items: Sequence[Item], outputs: Collection[Buffer], pool: Pool) -> dict[Buffer, UntypedStorage]:
    """Memory for each temporary. A block is reused as soon as it is free, while it is still in cache."""
    last_use = {buffer: i for i, item in enumerate(items) for buffer in _touched(item)}
    last_use |= dict.fromkeys(outputs, len(items))
    free = defaultdict(list, {size: blocks[::-1] for size, blocks in pool.items()})
    placed: dict[Buffer, UntypedStorage] = {}
    for i, item in enumerate(items):
        temporaries = [buffer for buffer in dict.fromkeys(_touched(item)) if buffer.storage is None]
        ending = [buffer for buffer in temporaries if last_use[buffer] == i]
        for buffer in (buffer for buffer in temporaries if buffer not in placed):
            if donor := next((x for x in ending if x in placed and _may_overwrite(item, buffer, x)), None):
                ending.remove(donor)
                placed[buffer] = placed[donor]
            elif free[buffer.nbytes]:
                placed[buffer] = free[buffer.nbytes].pop()
            else:
                placed[buffer] = allocate(buffer)
                pool.setdefault(buffer.nbytes, []).append(placed[buffer])
        for buffer in ending:
            free[buffer.nbytes].append(placed[buffer])
    return placed


def with_fused_activations(items: Sequence[Item], placed: dict[Buffer, UntypedStorage]) -> list[Item]:
    """Apply an in-place activation within the matmul before it, to each block of rows while that is in cache."""
    fused: list[Item] = []
    for item in items:
        previous = fused[-1] if fused else None
        if isinstance(item, Instruction) and isinstance(previous, Instruction) and _fits(previous, item, placed):
            previous.function = item.function
        else:
            fused.append(item)
    return fused


def allocate(buffer: Buffer) -> UntypedStorage:
    return torch.empty(buffer.nbytes, dtype=torch.uint8).untyped_storage()


def touched(items: Sequence[Item]) -> set[Buffer]:
    return {buffer for item in items for buffer in _touched(item)}


def _fits(matmul: Instruction, activation: Instruction, placed: dict[Buffer, UntypedStorage]) -> bool:
    if matmul.kernel != "matmul" or matmul.function or activation.function not in _ACTIVATIONS:
        return False
    (_, rows, columns, _), product = matmul.shape, matmul.operands[0]
    flat = activation.shape == (1, 1, 1, rows * columns) and product.strides[1] == columns
    return flat and all(
        x.strides[-1] == 1
        and (x.view.dtype, x.view.offset) == (torch.float32, product.view.offset)
        and placed.get(x.view.buffer, x.view.buffer) is placed.get(product.view.buffer, product.view.buffer)
        for x in activation.operands
    )


def _may_overwrite(item: Item, new: Buffer, old: Buffer) -> bool:
    """Whether an elementwise function can write each result where it has just read an input."""
    if not (isinstance(item, Instruction) and item.kernel == "map" and new.nbytes == old.nbytes):
        return False
    out, *inputs = item.operands
    layout = out.strides, out.view.offset, out.view.dtype
    return out.view.buffer is new and all(
        (x.strides, x.view.offset, x.view.dtype) == layout for x in inputs if x.view.buffer is old
    )


def _buffers(views: Sequence[View | None]) -> Iterator[Buffer]:
    return (view.buffer for view in views if view)


def _touched(item: Item) -> Iterator[Buffer]:
    return _buffers([*item.written, *item.read])
