"""Copies of the inputs that a backward pass recomputes from, where PyTorch would save a result.

Autograd cannot see a change through `.data`, which is how buffers are often updated, and weights
clipped or swapped. With the copies, gradients are those of the forward pass that ran.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Node

from polykern.core.integers import typical
from polykern.torch.compiling import values
from polykern.torch.compiling.examples import example_of, is_state
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import ORIGIN, Origin, TorchCall, Value, Window

_MOST_ARGUMENT_BYTES = 1 << 22


class Snapshots:
    """`inputs` are the span's tensors, and `backward` is its pass with every seed."""

    def __init__(self, inputs: Mapping[Value, Node], backward: Sequence[Line]) -> None:
        read = dict.fromkeys(each for line in backward for each in _recomputed_from(line))
        ORIGIN.set(Origin(-1, "snapshots"))
        self._copies = {it: _copy(it) for it in read if it in inputs and _lasts(it, inputs[it])}
        ORIGIN.set(None)
        self.copies = list(self._copies.values())

    def read_by(self, lines: Sequence[Line]) -> list[Line]:
        """The same lines, reading the copies."""
        copy_of = self._copies.get
        return [
            line._replace(
                arguments=[it and (copy_of(it[0], it[0]), it[1]) for it in line.arguments]
            )
            for line in lines
        ]


def _recomputed_from(line: Line) -> Iterator[Value]:
    """A layer reads its x and its weight as they are now, as PyTorch's does unless it cast them."""
    if isinstance(line.callee, TorchCall):
        return
    dy, *others = line.arguments
    if "geometry" not in line.options:
        yield from line.reads
    elif "needed" not in line.options:  # a forward kernel gives dx, from dy, a weight and no bias
        yield from line.reads[2:]
    elif dy is not None:
        x, weight, *operands = (each[0] for each in filter(None, others))
        yield from [x] * ("before_x" in line.options)
        yield from [weight] * (weight.dtype is not dy[1].dtype)
        yield from operands


def _lasts(value: Value, node: Node) -> bool:
    """Whether it is the model's state, or small enough to be state that is passed in."""
    if node.op not in ("placeholder", "get_attr") or not example_of(node).is_leaf:
        return False
    return is_state(node) or typical(_memory_of(value).layout.nbytes) <= _MOST_ARGUMENT_BYTES


def _memory_of(value: Value) -> Value:
    """With any gaps, so that the same strides serve a copy."""
    layout = value.layout
    reach = sum((size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True))
    return Window(layout.restride([reach + 1], [1]), (value,))


def _copy(value: Value) -> Value:
    memory = _memory_of(value)
    return values.copied(memory, values.dense(value.dtype, memory.shape))
