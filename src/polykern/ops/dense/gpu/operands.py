"""The arrays of a product as (images, pixels, channels), each with the stage that it goes through.

The images are one, unless something differs between them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.lang.kernels import CompileTime
from polykern.ops.elementwise.access import read
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.stages.passes import Pass, Shape, only_read

LANES = 8
MOST_TAPS = 31
"""Of a filter, added over its axes."""
Known = dict[int, kl.Value]


class Window(NamedTuple):
    """A filter, whose taps and channels together are the channels of a product."""

    shape: Shape
    """(channels, *taps)."""
    order: tuple[int, ...]
    """In which those axes are counted."""
    strides: Shape
    padding: Shape
    dilations: Shape

    def place(self, channel: kl.Index) -> list[kl.Value]:
        found = kl.unravel(channel, *(self.shape[axis] for axis in self.order))
        return [found[self.order.index(axis)] for axis in range(len(self.shape))]


@dataclass(frozen=True)
class Program(CompileTime):
    """A stage's formula in three parts, each of which reads the results of the one before."""

    setup: Formula
    """Of numbers, and of operands that hold one value for each channel."""
    prepare: Formula
    """Also of those that hold one for each image and channel."""
    body: Formula
    window: Window | None = None

    @property
    def streamed(self) -> list[int]:
        """The operands that change from pixel to pixel."""
        return [at for at in self.body.inputs if at >= 0]

    @property
    def is_plain(self) -> bool:
        return len(self.body.steps) == 1 and self.body.inputs == (0,)


class Staged(NamedTuple):
    program: Program
    operands: tuple[Any, ...]
    """With a window, the first has its own axes."""
    size: tuple[Any, ...] = ()
    """With a window, that of the result."""

    def constants(self, span: kl.Span, mask: kl.Condition) -> list[kl.Value]:
        setup = self.program.setup
        return setup.evaluate({at: self._read(at, 0, 0, span, mask) for at in setup.inputs})

    def tabulate(self, first: kl.Index, count: int, end: kl.Index) -> Callable[[Any], list[Any]]:
        """Keep the constants of some channels in shared memory. Read them after a barrier."""
        setup = self.program.setup
        tables = [kl.local(setup.steps[at].dtype, count, aligned=LANES) for at in setup.results]
        for at in kl.loop(kl.thread_id(), count, kl.thread_count()) if tables else ():
            values = self.constants(kl.Span(first + at, 1), first + at < end)
            for table, value in zip(tables, values, strict=True):
                table.store(at, value)
        wide = setup.along([at for at, x in enumerate(self.operands) if isinstance(x, kl.Array)])
        lanes = [LANES if at in wide else 1 for at in setup.results]
        return lambda at: [table.load(at, lanes=n) for table, n in zip(tables, lanes, strict=True)]

    def prepared(
        self, constants: Sequence[kl.Value], image: kl.Index, span: kl.Span, mask: kl.Condition
    ) -> Known:
        prepare = self.program.prepare
        loaded = {at: self._read(at, image, 0, span, mask) for at in prepare.inputs if at >= 0}
        return _numbered(prepare.evaluate(_numbered(constants) | loaded))

    @property
    def streams(self) -> dict[int, Any]:
        """The arrays that are read for each pixel."""
        found = ((at, self.operands[at]) for at in self.program.streamed)
        return {at: array for at, array in found if array is not None}

    def words(
        self, known: Known, loaded: Known, dtype: kl.DType, lanes: int, mask: Any
    ) -> kl.Value:
        """The stage's result in 16 bits, two to a word, and zero where `mask` is false."""
        if self.program.is_plain:
            return kl.splat(loaded[0], lanes).to(dtype).bitcast(kl.u32)
        (result,) = self.program.body.evaluate(known | loaded)
        return kl.where(mask, kl.splat(result, lanes).to(dtype).bitcast(kl.u32), 0)

    def _read(
        self, at: int, image: kl.Index, pixel: kl.Index, span: kl.Span, mask: kl.Condition
    ) -> kl.Value:
        operand = self.operands[at]
        return read(operand[image] if isinstance(operand, kl.Array) else operand, pixel, span, mask)

    def gather(
        self, window: Window, image: kl.Index, pixel: kl.Index, span: kl.Span, mask: kl.Condition
    ) -> kl.Value:
        x = self.operands[0]
        later, *place = kl.unravel(pixel, None, *self.size)
        pairs = zip(place, window.strides, window.padding, strict=True)
        corner = [at * stride - padding for at, stride, padding in pairs]
        # A bit for each tap along each axis says that it lies outside. The last is always set.
        firsts = [sum(window.shape[1 : axis + 1]) for axis in range(len(corner))]
        outside = kl.constant(1 << MOST_TAPS, kl.u32)
        for axis, (start, gap) in enumerate(zip(corner, window.dilations, strict=True)):
            for tap in range(window.shape[axis + 1]):
                is_inside = kl.within(start + tap * gap, x.shape[axis + 2])
                outside |= (~is_inside).to(kl.u32) << firsts[axis] + tap
        patch, found = x.at(image + later, 0, *corner).restride([1], [1]), []
        for lane in range(span.lanes):
            channel, *taps = window.place(span.start + lane)
            bits = (~kl.within(span.start + lane, math.prod(window.shape))).to(kl.u32) << MOST_TAPS
            offset = channel * x.strides[1]
            for axis, (own, gap) in enumerate(zip(taps, window.dilations, strict=True)):
                bits |= 1 << (own + firsts[axis]).to(kl.u32)
                offset += own * gap * x.strides[axis + 2]
            found.append(patch.load(offset, mask=(outside & bits == 0) & mask))
        return kl.vector(found)


def _numbered(values: Sequence[kl.Value]) -> Known:
    return {-1 - at: value for at, value in enumerate(values)}


def by_image(view: View, shape: Shape) -> View | None:
    """An array of (batch, channels, *size) as (images, pixels, channels), if its strides allow."""
    whole = view.broadcast_to(shape)
    (outer, pixels), ((_, step),) = _merged_pixels(whole)
    if outer != (1,) or whole.strides[1] not in (0, 1):
        return None
    return whole.restride((shape[0], pixels, shape[1]), (whole.strides[0], step, whole.strides[1]))


def _merged_pixels(view: View) -> tuple[tuple[Shape, int], list[Shape]]:
    sizes, strides = merged_axes([view], range(2, view.ndim))
    return (sizes[:-1], sizes[-1]), [own[-2:] for own in strides]


def arrays_of(work: Pass) -> list[View]:
    """What a pass reads for each element, and what it stores."""
    return [x for x in (*only_read(work.operands, work.body), *work.stored) if isinstance(x, View)]


def suits(work: Pass) -> bool:
    return all(by_image(view, work.shape) for view in arrays_of(work))


def needs_images(work: Pass) -> bool:
    """Whether an array's images do not follow each other as its pixels do."""
    views: list[Any] = [by_image(view, work.shape) for view in arrays_of(work)]
    return any(min(x.shape[:2]) > 1 and x.strides[0] != x.shape[1] * x.strides[1] for x in views)


def as_rows(view: View, shape: Shape, apart: bool) -> View:
    """For a kernel. The images are `apart`, or else all one."""
    rows = by_image(view, shape)
    assert rows is not None
    (images, pixels, channels), (outer, step, along) = rows.shape, rows.strides
    if not apart:
        rows = rows.restride(
            (1, images * pixels, channels), (0, step if pixels > 1 else outer, along)
        )
    # With a known step, a tile's rows are constant offsets from its first.
    return rows.aligned(LANES).pin(strides=[1]) if along else rows.pin(strides=[-1])


def staged(work: Pass, apart: bool, computed: bool = False) -> Staged:
    """If operand 0 is `computed`, it is None here, and the kernel supplies its values."""
    operands = [
        as_rows(x, work.shape, apart) if isinstance(x, View) else x
        for x in only_read(work.operands, work.body)
    ]
    views = {at: x for at, x in enumerate(operands) if isinstance(x, View)}
    by_pixel = tuple(sorted({0, *(at for at, x in views.items() if x.strides[1])}))
    moving = (*by_pixel, *(at for at, x in views.items() if x.strides[0] and at not in by_pixel))
    program = _program(work.body, moving, by_pixel, work.approximate)
    return Staged(program, (None if computed else operands[0], *operands[1:]))


@functools.lru_cache(maxsize=1024)
def _program(
    formula: Formula, moving: tuple[int, ...], by_pixel: tuple[int, ...], approximate: bool
) -> Program:
    setup, rest = formula.hoisted(moving)
    return Program(setup, *(rest.approximated if approximate else rest).hoisted(by_pixel))


def patches(x: View, window: Window, size: Shape) -> Staged:
    nothing = Formula((), ())
    return Staged(Program(nothing, nothing, Formula.identity(x.dtype), window), (x,), size)
