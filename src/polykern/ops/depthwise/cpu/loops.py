"""What the CPU kernels of every memory order share: their limits and their inner loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from polykern import lang as kl
from polykern.core.integers import clamp, greater
from polykern.core.targets import CACHE_LINE
from polykern.core.views import View
from polykern.lang.scheduling import settle
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.stencils import Link, Stencil

MOST_TILES_IN_A_SUM = 2048
"""Longer runs of additions are cut into chunks, to keep rounding errors small."""
MOST_UNROLLED_TAPS = 64

_PRODUCTS_PER_TASK = 1 << 18
_MOST_TASKS = 64

Loader = Callable[[int], kl.Value]


def task_count(conv: Convolution) -> int:
    return clamp(conv.features.size * conv.taps // _PRODUCTS_PER_TASK, 1, _MOST_TASKS)


def simplified(conv: Convolution) -> Convolution:
    """The same call on as few axes as will do: 5x1x1 becomes 5x1, and 1x1 a long line."""
    arrays = [array for array in (conv.image, conv.features, conv.operand) if array]
    for position, axis in enumerate(conv.axes if len(conv.axes) > 1 else ()):
        at, later = position - len(conv.axes), conv.axes[position + 1 :]
        if _is_pointwise(axis) and axis.size == 1:
            return simplified(_without(conv, position, later))
        both = later and _is_pointwise(axis) and _is_pointwise(later[0])
        if both and all(a.strides[at] == a.shape[at + 1] * a.strides[at + 1] for a in arrays):
            joined = later[0]._replace(size=axis.size * later[0].size)
            return simplified(_without(conv, position, (joined, *later[1:])))
    return conv


def _is_pointwise(axis: Axis) -> bool:
    return (axis.taps, axis.stride, axis.before, axis.after) == (1, 1, 0, 0)


def _without(conv: Convolution, position: int, later: tuple[Axis, ...]) -> Convolution:
    """The next axis takes over this one's pixels."""

    def lowered(array: View) -> View:
        at = array.ndim - len(conv.axes) + position
        shape, strides = list(array.shape), list(array.strides)
        size, _ = shape.pop(at), strides.pop(at)
        if later:
            shape[at] *= size
        return array.restride(shape, strides)

    return conv.with_axes((*conv.axes[:position], *later), lowered)


class TapsInside:
    """The taps of an axis that is not unrolled which lie inside the source, for one destination."""

    def __init__(self, axis: Stencil, dest: kl.Index, padding: kl.Value, size: kl.Value) -> None:
        stride, dilation = axis.stride, axis.dilation
        if axis.transposed:
            self._source, self._tap = kl.divmod(dest + padding, stride)
            self._steps = stride, -dilation
            outside, inside = self._source - (size - 1), self._source + 1
            count: kl.Index = kl.divmod(axis.taps + stride - 1 - self._tap, stride)[0]
        else:
            self._source, self._tap = dest * stride - padding, kl.constant(0, size.dtype)
            self._steps = 1, dilation
            outside, inside, count = -self._source, size - self._source, axis.taps
        self._first, last = (
            kl.divmod(kl.maximum(reach, 0) + (dilation - 1), dilation)[0]
            for reach in (outside, inside)
        )
        self._last = kl.minimum(last, count)
        self.end = self._source + (1 if axis.transposed else axis.width)
        """One past the furthest source that a tap can reach, inside or not."""

    def __iter__(self) -> Iterator[tuple[kl.Value, kl.Value]]:
        """Each tap and its source. Sources come in address order, which some CPUs read faster."""
        for turn in kl.loop(self._first, self._last):
            index = turn if self._steps[1] > 0 else self._first + self._last - 1 - turn
            yield self._tap + index * self._steps[0], self._source + index * self._steps[1]


def has_uneven_taps(axis: Axis, transposed: bool) -> bool:
    """Whether `TapsInside` cannot step through an axis."""
    return transposed and axis.stride > 1 and axis.dilation > 1


def each_tap(sizes: Sequence[kl.Index]) -> Iterator[tuple[kl.Index, tuple[kl.Value, ...]]]:
    """A filter's taps: the number of each, and its place on every axis."""
    if not sizes:
        yield 0, ()
        return
    for outer, places in each_tap(sizes[:-1]):
        for place in kl.loop(sizes[-1]):
            yield outer * sizes[-1] + place, (*places, place)


def falling(*sizes: int) -> tuple[int, ...]:
    return tuple(sorted({max(size, 1) for size in sizes}, reverse=True))


def sweep(stop: kl.Value, sizes: Sequence[int], exact: bool) -> Iterator[tuple[kl.Value, int]]:
    """Cover [0, stop) with tiles of falling sizes. Unless `exact`, the last may overhang."""
    start: kl.Index = 0
    for size, spare in _with_spares(sizes, exact):
        tiles = kl.divmod(kl.maximum(stop - start + spare, 0), size)[0]
        end = start + tiles * size
        for at in kl.loop(start, end, size):
            yield at, size
        start = end


def swept(stop: int, sizes: Sequence[int], exact: bool) -> tuple[int, int]:
    """How many tiles `sweep` takes, and how many steps they cover."""
    count = covered = 0
    for size, spare in _with_spares(sizes, exact):
        tiles = greater(stop - covered + spare, 0) // size
        count, covered = count + tiles, covered + tiles * size
    return count, covered


def _with_spares(sizes: Sequence[int], exact: bool) -> Iterator[tuple[int, int]]:
    """Each size, and how far its last tile may overhang: only if no smaller one would do."""
    for size, smaller in zip(sizes, [*sizes[1:], 0], strict=True):
        yield size, 0 if exact else size - 1 - smaller


def has_adjacent_columns(array: kl.Array) -> bool:
    """Of (..., columns, channels). A buffered kernel's planner pins that step if it is 1."""
    return isinstance(array.strides[-2], int) and array.strides[-2] == 1


def prefetch_run(start: kl.Array, elements: int) -> None:
    """Elements that follow one another in memory."""
    for offset in range(0, elements, CACHE_LINE // start.dtype.itemsize):
        start.prefetch(*[0] * (start.ndim - 1), offset)


def vector_reader(vectors: kl.In, lanes: int) -> Loader:
    return lambda index: vectors.load(index, 0, lanes=lanes)


def clear(vectors: kl.Out, count: kl.Index) -> None:
    for index in kl.loop(count):
        vectors.store(index, 0, kl.zeros(vectors.dtype, vectors.shape[1]))


def add_to(sums: kl.Array, tap: kl.Index, value: kl.Value) -> None:
    sums.store(tap, 0, sums.load(tap, 0, lanes=value.lanes) + value)


def _in_register_order(links: Iterable[Link], spare: int) -> list[Link]:
    """Tap by tap, so that the sums take turns, unless pixel by pixel is needed to spill less."""
    by_source = sorted(links, key=lambda link: (link.source, link.dest))
    pixels_of: dict[int, list[int]] = {}
    for link in by_source:
        pixels_of.setdefault(link.tap, []).append(link.source)
    # Taps share pixels only if they are a whole number of strides apart.
    stride = max([pixels[1] - pixels[0] for pixels in pixels_of.values() if pixels[1:]] or [1])
    places = {tap: (pixels[0] % stride, pixels[0], pixels[-1]) for tap, pixels in pixels_of.items()}
    by_tap = sorted(by_source, key=lambda link: (places[link.tap], link.tap))
    return min(by_tap, by_source, key=lambda order: max(_most_held(order), spare))


def _most_held(links: Sequence[Link]) -> int:
    """How many pixels and taps wait in registers at once, if each is loaded only once."""
    last_uses = {}
    for turn, link in enumerate(links):
        last_uses["pixel", link.source] = last_uses["tap", link.tap] = turn
    held, most = set(), 0
    for turn, link in enumerate(links):
        used = {("pixel", link.source), ("tap", link.tap)}
        held |= used
        most = max(most, len(held))
        held -= {value for value in used if last_uses[value] == turn}
    return most


def multiply_into(
    sums: Sequence[kl.Variable], links: Iterable[Link], pixel_at: Loader, weight_at: Loader
) -> None:
    """sums[dest] += pixel_at(source) * weight_at(tap), for every link."""
    totals = [total.get() for total in sums]
    pixel, weight = functools.cache(pixel_at), functools.cache(weight_at)
    for dest, source, tap in _in_register_order(links, kl.target().registers - len(sums)):
        totals[dest] = settle(kl.fma(pixel(source), weight(tap), totals[dest]))
    for total, value in zip(sums, totals, strict=True):
        total.set(value)


def correlate(
    links: Iterable[Link], pixel_at: Loader, gradients: Sequence[kl.Value]
) -> Iterator[tuple[int, kl.Value]]:
    """Each tap, with the sum over its links of pixel_at(source) * gradients[dest]."""
    ordered = sorted(links, key=lambda link: link.source)
    last = {link.tap: link for link in ordered}
    pixel = functools.cache(pixel_at)
    totals: dict[int, kl.Value] = {}
    for link in ordered:
        factors, total = (pixel(link.source), gradients[link.dest]), totals.get(link.tap)
        total = factors[0] * factors[1] if total is None else kl.fma(*factors, total)
        totals[link.tap] = settle(total)
        if link is last[link.tap]:
            yield link.tap, total
