"""The planners of the GPU kernels for sequences under long filters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import MAX_BLOCKS, WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.long_filters.kernels import (
    PIECE,
    LineGrid,
    long_filters_convolve,
    long_filters_grad_weight,
)
from polykern.ops.depthwise.limits import MOST_SLIDING_TAPS, beyond_tuning
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.runtime.plans import Decline, Launch, Plan

_FEWEST_TAPS = 65
# Odd multiples of four, so that the threads' loads of 16 bytes fall in different banks.
_STRIPS = 4, 12
# The instructions to copy a piece, and to load a factor. tools/fit_depthwise_costs.py fits them.
COSTS = {"piece": 300.0, "factor": 1.0}
# Where other kernels draw level on an H200: in instructions for a product, in bytes of a filter in
# registers, and in results.
_SLIDING_COST, _GENERAL_COST = 7, 60
_SLIDING_BYTES = 96 * 4
_ENOUGH_TO_SLIDE = 1 << 21
_WARPS_OF_A_PROCESSOR = 64
_MOST_PIECES_IN_A_SUM = 1024


class _Line(NamedTuple):
    """The sum that one sequence needs, in the terms of the kernels."""

    results: int
    factors: int
    result_step: int
    factor_step: int
    before: int

    def grid(self, strip: int) -> LineGrid[int]:
        segments = ceil_div(self.results, self.factor_step * WARP * strip)
        pieces = self.result_step * ceil_div(self.factors, self.result_step * PIECE)
        return LineGrid(self.result_step, self.factor_step, self.before, segments, pieces)

    def cost(self, strip: int) -> float:
        """The instructions for each product, those of idle threads included."""
        grid = self.grid(strip)
        each = grid.pieces * COSTS["piece"] + self.factors * (strip + COSTS["factor"])
        return grid.segments * self.factor_step * WARP * each / self.results / self.factors


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if refusal := beyond_tuning(conv, ranks=(1,)):
        return refusal
    if conv.taps < _FEWEST_TAPS:
        return Decline(f"takes {_FEWEST_TAPS} taps or more")
    if target.threads < WARP:
        return Decline(f"needs blocks of {WARP} threads")
    if conv.taps <= MOST_SLIDING_TAPS and _slides_well(conv):
        return Decline("sliding strips are faster while they fit the registers")
    return None


def _slides_well(conv: Convolution) -> bool:
    """Across adjacent channels, or with eight pixels to a load."""
    (axis,), most = conv.axes, _SLIDING_BYTES // (conv.real.itemsize * conv.multiplier)
    if has_adjacent_channels(conv.image):
        return axis.taps // axis.stride <= most and conv.features.size >= _ENOUGH_TO_SLIDE
    return axis.span <= most and all(a.alignment() >= 8 for a in conv.source_and_dest(False))


def _choose(conv: Convolution, line: _Line, plan: Callable[[int], Plan]) -> Plan | Decline:
    """`plan` takes the strip."""
    strip, other = sorted(_STRIPS, key=line.cost)
    if line.cost(strip) > (_SLIDING_COST if conv.taps <= MOST_SLIDING_TAPS else _GENERAL_COST):
        return Decline("the sequences are too short to keep a warp busy")
    sequences = conv.batch * conv.channels * conv.multiplier
    if sequences * line.factor_step * line.grid(_STRIPS[0]).segments > MAX_BLOCKS:
        return Decline(f"needs more than {MAX_BLOCKS} blocks")
    return replace(plan(strip), alternatives=lambda: [plan(other)])


def _launch_filter(conv: Convolution, arrays: list[Any], line: _Line, strip: int) -> Launch:
    (source, taps, operand, dest), grid = arrays, line.grid(strip)
    options = {"strip": strip, "rounding": conv.rounding}
    kernel = long_filters_convolve(
        source, taps, conv.bias, operand, dest, grid, conv.after, **options
    )
    return Launch(kernel, conv.batch * dest.shape[1] * grid.segments * grid.factor_step, WARP)


def _every(array: View, first: int, step: int) -> View:
    """array[..., first::step]."""
    left, stride = array.shape[-1] - first if step > 0 else first + 1, array.strides[-1]
    count = ceil_div(left, abs(step))
    shape, strides = (*array.shape[:-1], count), (*array.strides[:-1], step * stride)
    return array.restride(shape, strides, first * stride)


def _filters(conv: Convolution) -> View:
    return conv.weight.split(1, *(1, conv.multiplier)[:: 1 if conv.transposed else -1])


def _plan_forward(conv: Convolution, target: Target) -> Plan | Decline:
    (axis,), (x, y) = conv.axes, conv.source_and_dest(False)
    line = _Line(axis.out, axis.taps, axis.stride, axis.dilation, axis.before)
    arrays = [x, _filters(conv), conv.operand, y]
    return _choose(conv, line, lambda strip: Plan([_launch_filter(conv, arrays, line, strip)]))


def _plan_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    """Each phase of a stride has its own taps, and its own launch."""
    (axis,), (dy, dx) = conv.axes, conv.source_and_dest(True)
    if axis.stride > 1 and axis.dilation > 1:
        return Decline("takes a stride or a dilation, but not both")
    phases = []
    for phase in range(min(axis.stride, axis.size)):
        last = axis.taps - 1 - (axis.taps - 1 - phase - axis.before) % axis.stride
        before = (last * axis.dilation - phase - axis.before) // axis.stride
        taps, dest = _every(_filters(conv), last, -axis.stride), _every(dx, phase, axis.stride)
        line = _Line(dest.shape[-1], taps.shape[-1], 1, axis.dilation, before)
        operand = conv.operand and _every(conv.operand, phase, axis.stride)
        phases.append(([dy, taps, operand, dest], line))

    def plan(strip: int) -> Plan:
        return Plan([_launch_filter(conv, arrays, line, strip) for arrays, line in phases])

    return _choose(conv, phases[0][1], plan)


def _plan_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    (axis,), (x, dy) = conv.axes, conv.source_and_dest(False)
    line = _Line(axis.taps, axis.out, axis.dilation, axis.stride, axis.before)

    def plan(strip: int) -> Plan:
        grid = line.grid(strip)
        pieces, warps = conv.batch * grid.pieces, dy.shape[1] * grid.segments * grid.factor_step
        wanted = ceil_div(_WARPS_OF_A_PROCESSOR * target.processors, warps)
        turns = clamp(pieces // wanted, 1, _MOST_PIECES_IN_A_SUM)
        partials = partial_sums(conv, min(ceil_div(pieces, turns), most_chunks(conv)))
        kernel = long_filters_grad_weight(x, dy, partials, grid, pieces, strip=strip)
        launch = Launch(kernel, partials.shape[0] * warps, WARP)
        return plan_with_total(conv, target, partials, launch)

    return _choose(conv, line, plan)


def long_filters(conv: Convolution, target: Target) -> Plan | Decline:
    plans = {
        "forward": _plan_forward,
        "grad_input": _plan_grad_input,
        "grad_weight": _plan_grad_weight,
    }
    return _refusal(conv, target) or plans[conv.role](conv, target)
