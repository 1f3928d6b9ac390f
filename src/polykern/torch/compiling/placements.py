"""Following a value's axes down to the arrays that it is computed from."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from polykern.core.views import View
from polykern.torch.compiling.values import Axes, Number, Socket, Value, Write, same_places

Placement = tuple[int | None, ...]
"""For each axis of a value, the axis of a stage's domain that it runs along. None for size 1."""
Placed = tuple[Value, Placement]


def own_placement(shape: tuple[int, ...]) -> Placement:
    return tuple(None if size == 1 else axis for axis, size in enumerate(shape))


def moving_axes(placement: Iterable[int | None]) -> set[int]:
    return {axis for axis in placement if axis is not None}


def placed_operands(value: Value, frame: Placement) -> list[Placed]:
    """What a value is computed from, and where each lies if the elements visited lie at `frame`."""
    if isinstance(value, Axes):
        along = dict(zip(value.sources, frame, strict=True))
        (operand,) = value.operands
        return [(operand, tuple(along.get(axis) for axis in range(len(operand.shape))))]
    return [
        (each, tuple(None if n == 1 else axis for axis, n in zip(frame, each.shape, strict=False)))
        for each in (value.operands[:1] if isinstance(value, Write) else value.operands)
    ]


def placed_leaves(value: Value, frame: Placement, lazy: Container[Value]) -> Iterator[Placed]:
    """The stored values that computing this one reads, the first operand's first."""
    seen, pending = set(), placed_operands(value, frame)[::-1]
    while pending:
        if (pair := pending.pop()) not in seen:
            seen.add(pair)
            if pair[0] in lazy or isinstance(pair[0], Axes):
                pending += placed_operands(*pair)[::-1]
            else:
                yield pair


def seen_at(layout: View, placement: Placement, rank: int) -> View:
    """An array along the axes of a domain."""
    shape, strides = [1] * rank, [0] * rank
    for axis, size, stride in zip(placement, layout.shape, layout.strides, strict=True):
        if axis is not None:
            shape[axis], strides[axis] = size, stride
    return layout.restride(shape, strides)


def plugged(socket: Socket, like: View, leaves: Iterable[Placed]) -> Placed | None:
    """The leaf that a convolution would take for an array `like` this, if the socket takes all."""
    arrays = []
    for leaf, placement in leaves:
        if isinstance(leaf, Number):
            continue
        seen = seen_at(leaf.layout, placement, like.ndim)
        if seen.shape == like.shape and same_places(seen, like):
            arrays.append((leaf, placement))
        elif not moving_axes(placement) <= ({0, 1} if socket.per_image else {1}):
            return None
    suitable = (pair for pair in arrays if pair[0].dtype is like.dtype)
    return next(suitable, None) if len(arrays) <= 1 + socket.most_arrays else None
