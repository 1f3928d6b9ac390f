"""Completing placements on the device, from boxes, sources and flips that the host cannot read.

Nothing can be raised there. A box or source that the host would refuse gives a result of the fill.
"""

from __future__ import annotations

from typing import Any

from polykern import lang as kl
from polykern.core.integers import round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.images import placements as column
from polykern.ops.images.geometry import LONGEST_SIDE, Request
from polykern.ops.images.placements import TAP_GROUP, Survey, power_of_two
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan

_SIDES_A_BOX, _ALWAYS_ALLOWED = 4, 4096


def survey_unseen(request: Request, count: int, height: int, width: int) -> tuple[Survey, int]:
    """For so many boxes of images up to this size: the survey, and the longest side of a box."""
    longest = min(max(_SIDES_A_BOX * power_of_two(max(height, width)), _ALWAYS_ALLOWED), 1 << 30)
    weights = count * sum(_room(request, side, longest) for side in request.result)
    return Survey(request.result, weights, power_of_two(height * width // 2 + 1), True), longest


def _room(request: Request, outputs: int, longest: int) -> int:
    """The weights that one axis of any box may need."""
    kind = request.filter
    stretched = kind.stretched_taps * max(longest, outputs)
    return round_up(stretched + outputs * (kind.fixed_taps + TAP_GROUP), TAP_GROUP)


def _place_on_device(
    rows: View,
    images: View | None,
    boxes: View | None,
    sources: View | None,
    flip: View | None,
    *,
    request: Request,
    frames: int,
    longest: int,
) -> Call:
    """`rows` has what the host knows of each result, and `images` the FACTS of each source."""
    count = rows.shape[0] // frames
    return Call(
        View.dense("placements", kl.i32, (rows.shape[0], 2 * rows.shape[1])),
        arrays=(
            rows,
            images,
            boxes and boxes.broadcast_to((count, 4)),
            sources and sources.broadcast_to((count,)),
            flip and flip.broadcast_to((count,)),
        ),
        request=request,
        frames=frames,
        longest=longest,
    )


place_on_device = Operator(_place_on_device, name="place_on_device", listed=False)


@place_on_device.planner()
def row_by_row(call: Any, target: Target) -> Plan:
    request = call.request
    rooms: tuple[int, ...] = (0, 0)
    if call.arrays[2] is not None:
        rooms = tuple(_room(request, side, call.longest) for side in request.result)
    kernel = place_rows(
        *call.arrays,
        column.as_table(call.outputs),
        call.frames,
        call.longest,
        rooms,
        request=request,
    )
    return Plan([Launch.over(call.outputs.shape[0], kernel, target)])


@kl.kernel
def place_rows(
    rows: kl.In,
    images: kl.In | None,
    boxes: kl.In | None,
    sources: kl.In | None,
    flip: kl.In | None,
    out: kl.Out,
    frames: kl.Value,
    longest: kl.Value,
    rooms: tuple[kl.Value, kl.Value],
    *,
    request: Request,
) -> None:
    for row in kl.each(out.shape[0]):
        number, frame = kl.divmod(row, frames)
        placement = out[row]
        for at in kl.loop(out.shape[1]):
            placement.store(at, rows.load(row, at))
        exists: kl.Condition = True
        if sources is not None and images is not None:
            source = sources.load(number).to(kl.i64)
            exists = (source >= 0) & (source < (images.shape[0] // frames).to(kl.i64))
            image = kl.where(exists, source, 0).to(row.dtype) * frames + frame
            for fact in range(column.SOURCE):
                placement.store(fact, images.load(image, fact))
            placement.store(column.SOURCE, (image - row).to(kl.i64))
        if flip is not None:
            placement.store(column.FLIP, flip.load(number).to(kl.boolean).to(kl.i64))
        if boxes is not None:
            box = [boxes.load(number, part).to(kl.f64) for part in range(4)]
            _place_box(request, placement, box, exists, longest.to(kl.f64))
            first = row.to(kl.i64) * (rooms[0] + rooms[1]).to(kl.i64)
            placement.store(column.TABLE, first)
            placement.store(column.TABLE + 1, first + rooms[0].to(kl.i64))


def _place_box(
    request: Request, placement: kl.Out, box: list[kl.Value], good: Any, longest: kl.Value
) -> None:
    edges = [column.whole_box(kl, *box[axis::2]) for axis in (0, 1)]
    starts, sizes = [start for start, _ in edges], [size for _, size in edges]
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        side = placement.load(column.SHAPE + axis).to(kl.f64)
        good = (size > 0) & (size <= longest) & column.is_within_reach(kl, start, size, side) & good
    sizes = [kl.where(good, size, 1.0) for size in sizes]
    resized = list(request.resized(kl, *sizes))
    for side, wanted in zip(resized, request.result, strict=True):
        good = good & (side <= LONGEST_SIDE) & (request.pad or side >= wanted)
    # In place of a bad box goes a pixel that lies outside the image.
    starts = [kl.where(good, start, -1.0) for start in starts]
    sizes = [kl.where(good, size, 1.0) for size in sizes]
    resized = [kl.where(good, side, 1.0) for side in resized]
    for axis, wanted in enumerate(request.result):
        taps = column.longest_window(kl, request.filter, sizes[axis], resized[axis]).to(kl.i64)
        for at, value in (
            (column.BOX_START, starts[axis]),
            (column.BOX_SIZE, sizes[axis]),
            (column.RESIZED, resized[axis]),
            (column.CROP_START, request.crop_start(kl, resized[axis] - wanted)),
            (column.PITCH, taps + (TAP_GROUP - 1) & -TAP_GROUP),
        ):
            placement.store(at + axis, value.to(kl.i64))
    if request.convention == "pillow":
        lost = [size - side for size, side in zip(sizes, resized, strict=True)]
        placement.store(column.VERTICAL_FIRST, column.goes_vertically_first(kl, *lost).to(kl.i64))
