"""Resizes that need no weights: the same size, and on a CPU nearest and OpenCV's halving."""

from __future__ import annotations

from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import unsigned
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.copying import copy_run
from polykern.ops.elementwise import simt
from polykern.ops.elementwise.plans import copy_of
from polykern.ops.images import placements as column
from polykern.ops.images.placements import Shared
from polykern.ops.images.resampling import Resampling
from polykern.ops.images.runs import is_interleaved, widened
from polykern.ops.images.tables import forward_tables
from polykern.runtime.plans import Decline, Launch, Plan

_BYTES_PER_TASK = 1 << 17
_WIDEST_PIXEL = 32
_PIXELS_A_STEP = 8


def _rows_of_task(y: kl.Out, band: kl.Value) -> tuple[kl.Value, kl.Value, kl.Value, kl.Value]:
    """The image, the plane, and the first row and the one after the last."""
    images, planes, height, _ = y.shape
    image, plane, turn = kl.unravel(kl.task_id(), images, planes, (height + band - 1) // band)
    return image, plane, turn * band, kl.minimum(turn * band + band, height)


@kl.kernel
def copy_rows(x: kl.In, y: kl.Out, band: kl.Value) -> None:
    """x and y are (N, planes, H, bytes of a row), as they are below."""
    image, plane, top, bottom = _rows_of_task(y, band)
    length = y.shape[3]
    together = kl.where((x.strides[2] == length) & (y.strides[2] == length), bottom - top, 1)
    for row in kl.loop(top, bottom, together):
        copy_run(x[image, plane, row], y[image, plane, row], together * length)


@kl.kernel
def pick_pixels(
    x: kl.In, y: kl.Out, band: kl.Value, windows: kl.In, pixel: kl.Value, *, size: int | None
) -> None:
    """A pixel has `pixel` bytes, which `size` repeats if they are few."""
    image, plane, top, bottom = _rows_of_task(y, band)
    columns, step = windows.at(y.shape[2]), size or pixel
    width = y.shape[3] // step

    def pick(source: kl.Array, into: kl.Array) -> None:
        def place(output: kl.Index) -> kl.Value:
            return columns.load(output, 0).to(kl.i64) * step

        if size is None:
            for output in kl.loop(width):
                copy_run(source.at(place(output)), into.at(output * step), pixel)
            return
        # An odd size is moved as the next power of two, whose excess the next pixel overwrites.
        lanes, end = 1 << (size - 1).bit_length(), kl.var(width)
        for _ in kl.loop_while(
            lambda: (end.get() > 0) & (place(kl.maximum(end.get() - 1, 0)) + lanes > x.shape[3])
        ):
            end.add(-1)
        whole = kl.maximum(end.get() - (lanes > size), 0) & -_PIXELS_A_STEP
        for first in kl.loop(0, whole, _PIXELS_A_STEP):
            pixels = [source.load(place(first + n), lanes=lanes) for n in range(_PIXELS_A_STEP)]
            for n, value in enumerate(pixels):
                into.at(first * size).store(n * size, value)
        for output in kl.loop(whole, width):
            into.store(output * size, source.load(place(output), lanes=size))

    for row in kl.loop(top, bottom):
        origin, into = windows.load(row, 0), y[image, plane, row]
        with kl.when((row > top) & (origin == windows.load(kl.maximum(row - 1, 0), 0))):
            copy_run(y[image, plane, row - 1], into, y.shape[3])
        with kl.otherwise():
            pick(x[image, plane, origin], into)


@kl.kernel
def halve_rows(x: kl.In, y: kl.Out, band: kl.Value, *, channels: int) -> None:
    """Each output is the rounded mean of four 8-bit pixels."""
    image, plane, top, bottom = _rows_of_task(y, band)
    lanes = 16 * channels if channels > 1 else kl.target().lanes(kl.u8)
    lefts = [2 * at - at % channels for at in range(lanes)]

    def across(row: kl.Array, span: kl.Span) -> kl.Value:
        levels = row.load(widened(span, 2))
        if channels == 1:
            pairs = levels.bitcast(kl.u16)
            return (pairs & 0xFF) + (pairs >> 8)
        left, right = (levels.pick([at + side for at in lefts]) for side in (0, channels))
        return left.to(kl.u16) + right.to(kl.u16)

    for row in kl.loop(top, bottom):
        for span in kl.spans(y.shape[3], lanes):
            upper, lower = (across(x[image, plane, 2 * row + side], span) for side in (0, 1))
            y.store(image, plane, row, span, (upper + lower + 2 >> 2).to(kl.u8))


def _rows_of_bytes(images: View, interleaved: bool) -> View:
    count, height, width, channels = images.shape
    strides, size = images.reinterpret(kl.u8).strides, images.dtype.itemsize
    planes, length = (1, width * channels * size) if interleaved else (channels, width * size)
    shape = count, planes, height, length
    return images.reinterpret(kl.u8).restride(shape, (strides[0], strides[3], strides[1], 1))


def _whole_images(call: Resampling) -> tuple[View, Shared] | Decline:
    source, placed = call.source, call.placements
    if call.statistics or call.survey.pads or call.request.crop or not isinstance(placed, Shared):
        return Decline("it is for whole images, with no parameters or statistics")
    if call.backward or not isinstance(source, View):
        return Decline("a gradient adds pixels up")
    return source, placed


def as_a_copy(call: Resampling, target: Target) -> Plan | Decline:
    if isinstance(whole := _whole_images(call), Decline):
        return whole
    (source, placed), result = whole, call.result
    sizes = placed.row[column.BOX_SIZE : column.RESIZED]
    if not sizes == source.shape[1:3] == result.shape[1:3]:
        return Decline("it is for the same size")
    if source.dtype is not result.dtype or source.dtype.itemsize not in (1, 2, 4, 8):
        return Decline("it is for elements of one word")
    bits = unsigned(source.dtype.itemsize)
    return Plan([simt.launch(copy_of(source.part(bits, 0), result.part(bits, 0)), target)])


def without_weights(call: Resampling, target: Target) -> Plan | Decline:
    if isinstance(whole := _whole_images(call), Decline):
        return whole
    (source, placed), result, request = whole, call.result, call.request
    interleaved = is_interleaved(source) and is_interleaved(result)
    if not (interleaved or (source.is_dense(2) and result.is_dense(2))):
        return Decline("the rows are not runs of memory")
    x, y = _rows_of_bytes(source, interleaved), _rows_of_bytes(result, interleaved)
    (count, planes, height, length), channels = y.shape, result.shape[3] if interleaved else 1
    sizes = placed.row[column.BOX_SIZE : column.RESIZED]
    if sizes[0] == height and sizes[1] == result.shape[2]:
        kernel: Any = copy_rows
    elif call.copies:
        kernel = pick_pixels
    elif (
        source.dtype is kl.u8
        and channels <= 4
        and (request.convention, request.method) in (("opencv", "bilinear"), ("opencv", "area"))
        and sizes == (2 * height, 2 * result.shape[2])
    ):
        kernel = halve_rows
    else:
        return Decline("it is for nearest, the same size, and OpenCV's halving")
    band = clamp(_BYTES_PER_TASK // length, 1, height)
    tasks = count * planes * ceil_div(height, band)
    if kernel is copy_rows:
        return Plan([Launch(kernel(x, y, band), tasks)])
    if kernel is halve_rows:
        return Plan([Launch(kernel(x, y, band, channels=int(channels)), tasks)])
    tables = forward_tables(request.filter, placed, call.survey, 1, kl.i32, target, call.passing)
    windows, pixel = tables.windows, channels * source.dtype.itemsize
    windows = windows.restride(windows.shape[1:], windows.strides[1:]).pin(strides=[0])
    bound = kernel(x, y, band, windows, pixel, size=int(pixel) if pixel <= _WIDEST_PIXEL else None)
    return Plan([*tables.launches, Launch(bound, tasks)], tables.scratch, tables.constants)
