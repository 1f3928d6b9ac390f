"""Tables of windows and weights, which are all that the resampling kernels know of a filter.

An image has a window (start, stop, first weight / TAP_GROUP, 0) for each row of the result and then
for each column. Weights are followed by zeros up to a whole TAP_GROUP. When all the images share
their geometry, the host builds the tables once, when that geometry has recurred. Otherwise a kernel
builds them for each call.

Where a call pads, windows are cut off at the image's edges, and may be empty. A third table then
has the weight of the fill for each: the sum of what was cut off, or one beyond the resized box.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern import lang as kl
from polykern.core.dtypes import DType
from polykern.core.integers import greater
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.images import placements as column
from polykern.ops.images.filters import Filter, Stretch, Window
from polykern.ops.images.placements import TAP_GROUP, NDArray, Shared, Survey
from polykern.runtime.plans import Launch

FRACTION_BITS = 22
"""Pillow's weights for 8-bit pixels are integers with this many bits after the point."""

_MOST_HOST_WEIGHTS = 1 << 20
_THREADS = 64


class Tables(NamedTuple):
    """Views of the tables, and what a plan needs in order to have them."""

    placements: View
    windows: View
    weights: View
    outside: View | None
    launches: list[Launch]
    scratch: list[View]
    constants: dict[View, NDArray]


def forward_tables(
    kind: Filter,
    placed: View | Shared,
    survey: Survey,
    count: int,
    dtype: DType,
    target: Target,
    passing: bool,
) -> Tables:
    """`placed` is a table of placements on the device, or the one row that all images share."""
    launches, scratch, constants = [], [], {}
    if isinstance(placed, View):
        placements = column.as_table(placed)
    else:
        placements = View.dense("placement", kl.i64, (1, column.COLUMNS + len(placed.fills)))
        if passing:
            launches, scratch = [Launch(write_placement(placements, *placed), 1)], [placements]
        else:
            constants[placements] = placed.table
    distinct = placements.shape[0]
    windows = View.dense("windows", kl.i32, (distinct, sum(survey.result), 4))
    weights = View.dense("weights", dtype, (survey.weights,))
    outside = View.dense("outside", dtype, windows.shape[:2]) if survey.pads else None
    would_differ = kind.has_sines and dtype is kl.f64  # from the same call when it was passing
    if not (passing or would_differ or isinstance(placed, View)) and _is_small(placed.row, survey):
        built = _build_on_host(kind, placed.row, survey.result, dtype)
        weights = View.dense("weights", dtype, built[1].shape)
        constants |= {windows: built[0], weights: built[1]}
        constants |= {outside: built[2]} if outside else {}
    else:
        longest = greater(*survey.result)
        run, runs = (longest, 1) if target.model == "simd" else (1, longest)
        tables = windows.aligned(4), weights.aligned(4), outside
        kernel = build_tables(placements, tables, survey.result, run, runs, kind=kind)
        threads = _THREADS if target.model == "simt" else 1
        items_a_task = _THREADS if target.model == "simt" else 2
        launches += [Launch(kernel, -(-distinct * 2 * runs // items_a_task), threads)]
        scratch += [windows, weights, *filter(None, [outside])]
    return Tables(
        placements.broadcast_to((count, placements.shape[1])),
        windows.broadcast_to((count, *windows.shape[1:])).aligned(4),
        weights.aligned(4),
        outside and outside.broadcast_to((count, outside.shape[1])),
        launches,
        scratch,
        constants,
    )


@kl.kernel
def write_placement(table: kl.Out, row: tuple[kl.Value, ...], fills: tuple[kl.Value, ...]) -> None:
    for at, value in enumerate([*row, *(fill.bitcast(kl.i64) for fill in fills)]):
        table.store(0, at, value.to(kl.i64))


def _is_small(placement: Sequence[int], survey: Survey) -> bool:
    skipped = sum(max(start, 0) for start in placement[column.CROP_START : column.PITCH])
    return survey.weights + skipped <= _MOST_HOST_WEIGHTS


def _build_on_host(
    kind: Filter, placement: Sequence[int], result: tuple[int, int], dtype: DType
) -> tuple[NDArray, NDArray, NDArray]:
    """For a box that lies inside its image."""
    sizes, resized = (placement[at : at + 2] for at in (column.BOX_SIZE, column.RESIZED))
    grows = resized[0] > sizes[0] or resized[1] > sizes[1]
    windows, weights, outside = [], [], []
    for axis, wanted in enumerate(result):
        first, pitch = placement[column.CROP_START + axis], placement[column.PITCH + axis]
        before, first, outputs = max(-first, 0), max(first, 0), min(wanted, resized[axis])
        stretch = Stretch(float(sizes[axis]), float(resized[axis]), grows)
        places = np.arange(first, first + outputs, dtype=np.float64)
        if kind.accumulates:
            steps = np.full(first + outputs, stretch.size / stretch.resized)
            steps[0] *= 0.5
            places = steps.cumsum()[first:]
        window = kind.window(np, stretch, places)
        pixels = window.start + np.arange(pitch)[:, None]
        taps = np.where(pixels < window.stop, window.weight(pixels), 0.0)
        if kind.normalised:
            taps /= taps.cumsum(axis=0)[-1]
        if dtype is kl.i32:
            taps = taps * (1 << FRACTION_BITS) + np.copysign(0.5, taps)
        weights.append(taps.T.astype(dtype.numpy).ravel())
        entries = np.zeros((outputs, 4), np.int32)
        entries[:, 0], entries[:, 1] = window.start, window.stop
        entries[:, :2] += placement[column.BOX_START + axis]
        entries[:, 2] = (placement[column.TABLE + axis] + np.arange(outputs) * pitch) // TAP_GROUP
        padding = before, wanted - outputs - before
        entries = np.pad(entries, (padding, (0, 0)), "edge") if any(padding) else entries
        entries[:before, 1] = entries[:before, 0]
        entries[before + outputs :, 0] = entries[before + outputs :, 1]
        windows.append(entries)
        outside.append(np.repeat([_one(dtype), 0, _one(dtype)], [before, outputs, padding[1]]))
    return np.concatenate(windows), np.concatenate(weights), np.concatenate(outside)


def _one(dtype: DType) -> int:
    return 1 << FRACTION_BITS if dtype is kl.i32 else 1


@kl.kernel
def build_tables(
    placements: kl.In,
    tables: tuple[kl.Out, kl.Out, kl.Out | None],
    result: tuple[Any, Any],
    run: kl.Value,
    runs: kl.Value,
    *,
    kind: Filter,
) -> None:
    """An item is a run of outputs along one axis of one image."""
    if kl.target().model == "simd":
        for axis in kl.loop(2):
            _fill_axis(kind, placements, *tables, result, kl.task_id(), axis, 0, run)
        return
    item = kl.task_id() * kl.thread_count() + kl.thread_id()
    image, axis, turn = kl.unravel(item, placements.shape[0], 2, runs)
    with kl.when(image < placements.shape[0]):
        _fill_axis(kind, placements, *tables, result, image, axis, turn * run, run)


def _fill_axis(
    kind: Filter,
    placements: kl.In,
    windows: kl.Out,
    weights: kl.Out,
    outside: kl.Out | None,
    result: tuple[Any, Any],
    image: kl.Value,
    axis: kl.Value,
    begin: kl.Index,
    run: kl.Value,
) -> None:
    def field(at: kl.Index) -> kl.Value:
        return placements.load(image, at).to(axis.dtype)

    taller, wider = (field(column.RESIZED + a) > field(column.BOX_SIZE + a) for a in (0, 1))
    size, resized = (field(at + axis).to(kl.f64) for at in (column.BOX_SIZE, column.RESIZED))
    stretch = Stretch(size, resized, taller | wider)
    offset, first, pitch, table = (
        field(at + axis) for at in (column.BOX_START, column.CROP_START, column.PITCH, column.TABLE)
    )
    position = kl.var(size / resized * 0.5)
    if kind.accumulates:
        steps = kl.clamp((first + begin).to(kl.f64), 0.0, resized - 1)
        position.set(after_adding(position.get(), size / resized, steps))
    end = kl.minimum(begin + run, kl.where(axis == 0, *result))
    if outside is None and kl.target().model == "simd":
        lanes, entries = kl.target().lanes(kl.f64), windows[image].at(axis * result[0])
        for output in kl.loop(begin, end, lanes):
            places = kl.minimum((first + output).to(kl.f64) + kl.iota(kl.f64, lanes), resized - 1)
            if kind.accumulates:
                sums = list(itertools.accumulate([position.get(), *[size / resized] * lanes]))
                places = kl.vector(sums[:-1])
                position.set(sums[-1])
            window = kind.window(kl, stretch, _for_each_tap(places))
            at = table + output * pitch
            _fill_together(
                kind, window, offset, entries.at(output), weights, at, pitch, end - output
            )
        return
    for output in kl.loop(begin, end):
        index = (first + output).to(kl.f64)
        before, after = (index < 0, index >= resized) if outside else (False, False)
        place = position.get() if kind.accumulates else kl.clamp(index, 0.0, resized - 1)
        position.add(kl.where((index >= 0) & (index < resized - 1), size / resized, 0.0))
        window = kind.window(kl, stretch, place)
        start, stop = (offset + edge.to(axis.dtype, saturate=False) for edge in window[:2])
        stop, entry = kl.minimum(stop, start + pitch), axis * result[0] + output
        at = table + (output + kl.minimum(first, 0)) * pitch
        if outside is None:
            _fill_weights(window, stop - start, weights.at(at), kind.normalised)
        else:
            ends = kl.where(after, stop, start), kl.where(before, start, stop)
            low, high = (kl.clamp(edge, 0, field(column.SHAPE + axis)) for edge in ends)
            with kl.when(before | after):
                outside.store(image, entry, _one(weights.dtype))
            with kl.otherwise():
                kept = low - start, high - start
                rest = _fill_weights(window, stop - start, weights.at(at), kind.normalised, kept)
                outside.store(image, entry, rest)
            start, stop, at = low, high, kl.where(before | after, table, at)
        found = [n.to(kl.i32) for n in (start, stop, at // TAP_GROUP)]
        windows.store(image, entry, 0, kl.vector([*found, 0]))


def _for_each_tap(of_outputs: kl.Value) -> kl.Value:
    return of_outputs.pick([lane // TAP_GROUP for lane in range(of_outputs.lanes * TAP_GROUP)])


def _fill_together(
    kind: Filter,
    window: Window,
    offset: kl.Value,
    entries: kl.Out,
    weights: kl.Out,
    at: kl.Value,
    pitch: kl.Value,
    count: kl.Value,
) -> None:
    """Several outputs, of which the first `count` exist. Each has a group of the window's lanes."""
    start, stop = (edge[::TAP_GROUP].to(kl.i32, saturate=False) for edge in window[:2])
    taps, lanes = kl.minimum(stop - start, pitch.to(kl.i32)), range(start.lanes)
    longest = kl.reduce(taps, kl.maximum).to(at.dtype)
    for tap, values in _weight_groups(window, longest, weights.dtype, kind.normalised):
        for lane in lanes:
            group = values[lane * TAP_GROUP : (lane + 1) * TAP_GROUP]
            weights.store(at + lane * pitch + tap, group, mask=lane < count)
    start += offset.to(kl.i32)
    firsts = ((at + kl.iota(at.dtype, start.lanes) * pitch) // TAP_GROUP).to(kl.i32)
    found = kl.interleave([start, start + taps, firsts, start * 0])
    for lane in lanes:
        entries.store(lane, 0, found[4 * lane : 4 * lane + 4], mask=lane < count)


def after_adding(start: kl.Value, step: kl.Value, times: kl.Value) -> kl.Value:
    """What adding a positive float64 so many times leaves, with every rounding, in a few turns.

    Between two powers of two, every addition but the first is rounded alike.
    """
    total, left = kl.var(start), kl.var(times)
    for _ in kl.loop_while(lambda: left.get() > 0):
        limit = ((total.get().bitcast(kl.u64) >> 52) + 1 << 52).bitcast(kl.f64)
        once = total.get() + step
        gain = (once + step) - once
        more = kl.clamp(kl.floor((limit - once) / gain) - 1, 0.0, left.get() - 1)
        total.set(once + more * gain)
        left.set(left.get() - 1 - more)
    return total.get()


def _weight_groups(
    window: Window, taps: kl.Value, dtype: DType, normalised: bool, first: kl.Index = 0
) -> Iterator[tuple[kl.Value, kl.Value]]:
    """Each group's first tap, and its weights: of one output, or of several in turn."""
    outputs = max(window.start.lanes // TAP_GROUP, 1)

    def group(tap: kl.Value) -> kl.Value:
        pixels = window.start + tap.to(kl.f64) + kl.constant([*range(TAP_GROUP)] * outputs, kl.f64)
        return kl.where(pixels < window.stop, window.weight(pixels), 0.0)

    total = kl.var(kl.constant(float(not normalised), kl.f64, outputs))
    for tap in kl.loop(0, taps, TAP_GROUP) if normalised else ():
        values = group(tap)
        for lane in range(TAP_GROUP):
            total.add(values[lane::TAP_GROUP])
    for tap in kl.loop(first, taps, TAP_GROUP):
        values = group(tap) / _for_each_tap(total.get())
        if dtype is kl.i32:
            values = values * float(1 << FRACTION_BITS) + kl.copysign(0.5, values)
        yield tap, values.to(dtype, saturate=False)


def _fill_weights(
    window: Window,
    taps: kl.Value,
    weights: kl.Out,
    normalised: bool,
    kept: tuple[kl.Value, kl.Value] | None = None,
) -> kl.Value:
    """Store the weights of all the taps, or of those in a range. Gives the sum of the others."""
    rest = kl.var(kl.zeros(weights.dtype))
    # The groups are counted from the first tap that is kept.
    first = -(-kept[0] & TAP_GROUP - 1) if kept else 0
    for tap, values in _weight_groups(window, taps, weights.dtype, normalised, first):
        if kept is None:
            weights.store(tap, values)
            continue
        places = tap + kl.iota(tap.dtype, TAP_GROUP)
        is_kept = (places >= kept[0]) & (places < kept[1])
        rest.add(kl.sum(kl.where(is_kept | (places < 0), 0, values)))
        with kl.when((tap >= kept[0]) & (tap < kept[1])):
            weights.store(tap - kept[0], kl.where(is_kept, values, 0))
    return rest.get()


def transposed_tables(
    tables: Tables, rows: int, source: tuple[int, int], readers: int, target: Target
) -> Tables:
    """The gradient's tables: for each source pixel, the outputs that read it and their weights."""
    count = tables.windows.shape[0]
    distinct = count if tables.windows.strides[0] else 1
    windows = View.dense("gradient windows", kl.i32, (distinct, sum(source), 4))
    weights = View.dense("gradient weights", tables.weights.dtype, [windows.size // 4 * readers])
    kernel = transpose_tables(
        tables.windows, tables.weights, windows.aligned(4), weights, rows, source[0], readers
    )
    return tables._replace(
        windows=windows.broadcast_to((count, *windows.shape[1:])).aligned(4),
        weights=weights.aligned(4),
        outside=None,
        launches=[*tables.launches, Launch.over(windows.size // 4, kernel, target)],
        scratch=[*tables.scratch, windows, weights],
    )


@kl.kernel
def transpose_tables(
    windows: kl.In,
    weights: kl.In,
    new_windows: kl.Out,
    new_weights: kl.Out,
    rows: kl.Value,
    source_rows: kl.Value,
    pitch: kl.Value,
) -> None:
    images, entries, _ = new_windows.shape
    for item in kl.each(images * entries):
        image, entry = kl.divmod(item, entries)
        vertical = entry < source_rows
        pixel = kl.where(vertical, entry, entry - source_rows).to(kl.i32)
        axis = windows[image].at(kl.where(vertical, 0, rows))
        outputs = kl.where(vertical, rows, windows.shape[1] - rows)
        start, stop = (_first_beyond(axis, end, outputs, pixel) for end in (1, 0))
        stop = kl.minimum(stop, start + pitch)
        found = [n.to(kl.i32) for n in (start, stop, item * (pitch // TAP_GROUP))]
        new_windows.store(image, entry, 0, kl.vector([*found, 0]))
        for output in kl.loop(start, stop):
            tap = (pixel - axis.load(output, 0)).to(item.dtype)
            weight = weights.load(axis.load(output, 2).to(item.dtype) * TAP_GROUP + tap)
            new_weights.store(item * pitch + (output - start), weight)


def _first_beyond(windows: kl.Array, end: int, outputs: kl.Value, pixel: kl.Value) -> kl.Value:
    """The first output whose window's start (`end` 0) or stop (1) is past `pixel`."""
    low, high = kl.var(kl.zeros(outputs.dtype)), kl.var(outputs)
    for _ in kl.loop_while(lambda: low.get() < high.get()):
        middle = low.get() + (high.get() - low.get() >> 1)
        beyond = windows.load(middle, end) > pixel
        high.set(kl.where(beyond, middle, high.get()))
        low.set(kl.where(beyond, low.get(), middle + 1))
    return low.get()
