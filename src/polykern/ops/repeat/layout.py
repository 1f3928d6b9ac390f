"""Any two arrays that differ along one axis, seen as (outer, position, column)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import unsigned
from polykern.core.integers import common_factor
from polykern.core.views import View

Axis = tuple[int, int, int]
"""A size, the stride that is read, and the stride that is written."""


class Layout(NamedTuple):
    """Both views have `depth` outer axes, then the repeated axis, then perhaps one of columns.

    `read` has several axes in place of the repeated one when a flattened array has gaps.
    """

    read: View
    written: View
    depth: int

    @property
    def outers(self) -> int:
        return math.prod(self.written.shape[: self.depth])

    @property
    def has_columns(self) -> bool:
        return self.written.ndim > self.depth + 1

    @property
    def columns(self) -> int:
        return self.written.shape[-1] if self.has_columns else 1


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for size, read, written in axes:
        if merged and merged[-1][1:] == (size * read, size * written):
            merged[-1] = merged[-1][0] * size, read, written
        elif size != 1:
            merged.append((size, read, written))
    return merged


def arrange(
    read: View, written: View, axis: int | None, *, as_words: bool = False, uniform: bool = False
) -> Layout:
    """`written` is dense. With `as_words`, elements become the widest integers that move them.

    With `uniform` counts, an outer axis that continues the repeated one becomes part of it.
    """
    if axis is None:
        written = written.restride([written.size], [1])
    flattened, order = read.ndim, [] if axis is None else list(written.order)
    others = [other for other in order if other != axis]
    if as_words:
        word = unsigned(math.gcd(read.dtype.itemsize, 8))
        read, written = read.reinterpret(word), written.reinterpret(word)
        others.append(-1)
    along = [(read.shape[a], read.strides[a], 0) for a in range(flattened) if axis in (None, a)]
    along = _merged(along) or [(1, 0, 0)]
    length, step = written.shape[axis or 0], written.strides[axis or 0]
    outer = _merged([(read.shape[a], read.strides[a], written.strides[a]) for a in others])
    inner = [outer.pop()] if outer and outer[-1][2] == 1 else []
    size, stride, _ = along[0]
    if uniform and outer and len(along) == 1 and outer[-1][1:] == (size * stride, length * step):
        joined = outer.pop()[0]
        along, length = [(size * joined, stride, 0)], length * joined

    sizes, strides, _ = zip(*outer, *along, *inner, strict=True)
    written_sizes, _, written_strides = zip(*outer, (length, 0, step), *inner, strict=True)
    layout = Layout(
        read.restride(sizes, strides), written.restride(written_sizes, written_strides), len(outer)
    )
    return _widened(layout) if as_words and inner and inner[0][1] == 1 else layout


def _widened(layout: Layout) -> Layout:
    read, written, depth = layout
    itemsize = read.dtype.itemsize
    parts = common_factor(8 // itemsize, layout.columns, read.alignment(), written.alignment())

    def widen(view: View) -> View:
        shape, strides = [*view.shape[:-1]], [stride // parts for stride in view.strides[:-1]]
        if layout.columns > parts:
            shape, strides = [*shape, layout.columns // parts], [*strides, 1]
        return replace(view.restride(shape, strides), dtype=unsigned(itemsize * parts))

    return Layout(widen(read), widen(written), depth)


def slab(array: kl.Array, outer: kl.Index, depth: int) -> kl.Array:
    """What lies at one flat index of the outer axes."""
    return array[tuple(kl.unravel(outer, *array.shape[:depth]))]


def load(array: kl.Array, position: kl.Index, column: Any = None, **how: Any) -> kl.Value:
    """Read a slab at a flat position, and at a column or Span of them if it has columns."""
    if column is None:
        return array.load(*kl.unravel(position, *array.shape), **how)
    return array.load(*kl.unravel(position, *array.shape[:-1]), column, **how)


class Share(NamedTuple):
    """How much of the outer axes, the positions and the columns one task takes, and of how many."""

    outers: Any
    span: Any
    width: Any
    all_outers: Any
    stretches: Any
    all_columns: Any

    @property
    def groups(self) -> tuple[Any, Any]:
        return (
            (self.all_outers + self.outers - 1) // self.outers,
            (self.all_columns + self.width - 1) // self.width,
        )

    @property
    def tasks(self) -> Any:
        return math.prod(self.groups) * self.stretches


class Task(NamedTuple):
    """A task's stretch of the positions, and its ranges of outer indices and of columns."""

    stretch: Any
    first_outer: Any
    outers: Any
    first_column: Any
    columns: Any

    def each_outer(self) -> Any:
        if isinstance(self.outers, int):
            return [0]
        return kl.loop(self.first_outer, self.first_outer + self.outers)


def this_task(share: Share, written: kl.Array, depth: int) -> Task:
    """Axes that the arrays lack have Python integers for their ranges, and so cost nothing."""
    rest = kl.task_id()
    first_outer: Any = 0
    first_column: Any = 0
    outers: Any = 1
    columns: Any = 1
    if written.ndim > depth + 1:
        groups = kl.divmod(share.all_columns + share.width - 1, share.width)[0]
        rest, group = kl.divmod(rest, groups)
        first_column = group * share.width
        columns = kl.minimum(share.width, share.all_columns - first_column)
    if depth:
        group, rest = kl.divmod(rest, share.stretches)
        first_outer = group * share.outers
        outers = kl.minimum(share.outers, share.all_outers - first_outer)
    return Task(rest, first_outer, outers, first_column, columns)
