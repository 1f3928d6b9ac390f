"""The planners of the GPU kernels for sequences under long filters."""

from __future__ import annotations

from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import MAX_BLOCKS, WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.large.lines import PIECE, Grid, line_correlation, line_filter
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.runtime.plans import Decline, Launch, Plan

_FEWEST_TAPS = 65
# Odd multiples of four, so that the threads' loads of 16 bytes fall in different banks.
_STRIPS = 4, 12
_WARPS_OF_A_PROCESSOR = 64
_MOST_PIECES_IN_A_SUM = 1024


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if refusal := beyond_tuning(conv, ranks=(1,)):
        return refusal
    if conv.taps < _FEWEST_TAPS or conv.multiplier > 1:
        return Decline(f"takes {_FEWEST_TAPS} taps or more, and no multiplier")
    if target.threads < WARP:
        return Decline(f"needs blocks of {WARP} threads")
    return None


def _cut(results: int, factors: int, a: int, b: int, before: int) -> tuple[Grid, int]:
    """The grid, and the strip. A segment costs about three results a thread beyond its own."""

    def segments(strip: int) -> int:
        return ceil_div(results, b * WARP * strip)

    strip = min(_STRIPS, key=lambda strip: segments(strip) * (strip + 3))
    return Grid(a, b, before, segments(strip), ceil_div(factors, a * PIECE)), strip


def _launch_filter(
    conv: Convolution, source: View, taps: View, dest: View, steps: tuple[int, int, int]
) -> Launch:
    """`steps` are the stride, the dilation and the padding."""
    grid, strip = _cut(dest.shape[2], taps.shape[1], *steps)
    bias = conv.bias and conv.bias.restride(conv.bias.shape[:1], conv.bias.strides[:1])
    arrays = source, taps, bias, conv.merged_upstream, dest
    kernel = line_filter(*arrays, grid, strip=strip, like=conv.rounding, activation=conv.activation)
    return Launch(kernel, conv.batch * conv.channels * grid.segments * grid.factor_step, WARP)


def _every(array: View, first: int, step: int) -> View:
    """array[..., first::step]."""
    count, stride = len(range(array.shape[-1])[first::step]), array.strides[-1]
    shape, strides = (*array.shape[:-1], count), (*array.strides[:-1], step * stride)
    return array.restride(shape, strides, first * stride)


def _filters(conv: Convolution) -> View:
    return conv.weight.restride(conv.weight.shape[::2], conv.weight.strides[::2])


def _within_grid(plan: Plan) -> Plan | Decline:
    if any(launch.tasks > MAX_BLOCKS for launch in plan.launches):
        return Decline(f"needs more than {MAX_BLOCKS} blocks")
    return plan


@forward.planner("simt")
def line_forward(conv: Convolution, target: Target) -> Plan | Decline:
    if refusal := _refusal(conv, target):
        return refusal
    (axis,), (x, y) = conv.axes, conv.source_and_dest(False)
    steps = axis.stride, axis.dilation, axis.before
    return _within_grid(Plan([_launch_filter(conv, x, _filters(conv), y, steps)]))


@grad_input.planner("simt")
def line_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    """Each phase of a stride has its own taps, and its own launch."""
    if refusal := _refusal(conv, target):
        return refusal
    (axis,), (dy, dx) = conv.axes, conv.source_and_dest(True)
    if axis.stride > 1 and axis.dilation > 1:
        return Decline("takes a stride or a dilation, but not both")
    launches = []
    for phase in range(min(axis.stride, axis.size)):
        last = axis.taps - 1 - (axis.taps - 1 - phase - axis.before) % axis.stride
        before = (last * axis.dilation - phase - axis.before) // axis.stride
        taps, dest = _every(_filters(conv), last, -axis.stride), _every(dx, phase, axis.stride)
        launches.append(_launch_filter(conv, dy, taps, dest, (1, axis.dilation, before)))
    return _within_grid(Plan(launches))


@grad_weight.planner("simt")
def line_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    if refusal := _refusal(conv, target):
        return refusal
    (axis,), (x, dy) = conv.axes, conv.source_and_dest(False)
    grid, strip = _cut(axis.taps, axis.out, axis.dilation, axis.stride, axis.before)
    pieces = conv.batch * grid.pieces * grid.result_step
    warps = conv.channels * grid.segments * grid.factor_step
    wanted = ceil_div(_WARPS_OF_A_PROCESSOR * target.processors, warps)
    turns = clamp(pieces // wanted, 1, _MOST_PIECES_IN_A_SUM)
    partials = partial_sums(conv, min(ceil_div(pieces, turns), most_chunks(conv)))
    kernel = line_correlation(x, dy, partials, grid, strip=strip)
    launch = Launch(kernel, partials.shape[0] * warps, WARP)
    return _within_grid(plan_with_total(conv, target, partials, launch))
