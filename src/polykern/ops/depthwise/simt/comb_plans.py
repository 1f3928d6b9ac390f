"""The planners of the GPU kernels for dilated planes."""

from __future__ import annotations

from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simt.combs import Comb, Grid, comb_correlation, comb_filter
from polykern.ops.depthwise.simt.filters import Parameters, Sums
from polykern.ops.depthwise.simt.mirrors import Planes, is_dense
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 256
_MOST_TAPS = 49
# A 16-bit plane of 97x97 fits, and a processor holds five blocks.
_ROOM = 19 * 1024
_RESIDENT, _WAVES = 4, 3
_MOST_CHANNELS = 32
# Of one float32 sum.
_MOST_TERMS = 4096


def _refusal(conv: Convolution, target: Target) -> Decline | None:
    if refusal := beyond_tuning(conv, ranks=(2,)):
        return refusal
    if "copies" not in target.features:
        return Decline(f"{target.name} has no background copies")
    down, _ = conv.axes
    if down.dilation == 1 or down.taps == 1 or conv.taps > _MOST_TAPS:
        return Decline(f"takes up to {_MOST_TAPS} taps, in rows that a dilation parts")
    if conv.multiplier > 1 or conv.upstream or any(axis.stride > 1 for axis in conv.axes):
        return Decline("takes no stride, multiplier or gradient of an activation")
    if down.before % down.dilation or max(down.before, down.after) >= down.span:
        return Decline("takes padding of whole dilations, within the filter's span")
    if not all(map(is_dense, conv.source_and_dest(False))):
        return Decline("takes dense planes")
    return None


def _grid(conv: Convolution, transposed: bool, target: Target) -> Grid | Decline:
    """With a chunk for each image, and the channels to a block that should take least time."""
    arrays, down = conv.source_and_dest(transposed), conv.axes[0]
    rows = max(down.size, down.out)
    combs, length = min(down.dilation, rows) * arrays[1].shape[3], ceil_div(rows, down.dilation)

    def fits(channels: int) -> bool:
        return all(Planes.of(a, channels).slot * a.dtype.itemsize <= _ROOM for a in arrays)

    def cost(channels: int) -> int:
        """In steps down a comb. Starting a block, or a comb, costs a few of those."""
        blocks = conv.batch * ceil_div(conv.channels, channels)
        steps = ceil_div(combs, _THREADS // channels) * (length + 1) + 8
        return steps * max(blocks, 2 * target.processors)

    fitting = list(filter(fits, range(1, min(conv.channels, _MOST_CHANNELS) + 1)))
    if not fitting:
        return Decline("a plane does not fit in shared memory")
    channels = min(fitting, key=cost)
    top, left = (a.span - 1 - a.before if transposed else a.before for a in conv.axes)
    blocks = ceil_div(conv.channels, channels)
    return Grid(channels, _THREADS // channels, combs, top, left, conv.batch, blocks, conv.channels)


def _comb(conv: Convolution) -> Comb:
    down, across = conv.axes
    return Comb(conv.rounding, down.taps, across.taps, down.dilation, across.dilation, _ROOM)


def _plan_filter(conv: Convolution, transposed: bool, target: Target) -> Plan | Decline:
    grid = _refusal(conv, target) or _grid(conv, transposed, target)
    if isinstance(grid, Decline):
        return grid
    source, dest = (Planes.of(a, grid.channels) for a in conv.source_and_dest(transposed))
    options = {"comb": _comb(conv), "flipped": transposed, "activation": conv.activation}
    kernel = comb_filter(source, Parameters.of(conv), dest, grid, **options)
    return Plan([Launch(kernel, grid.chunks * grid.channel_blocks, _THREADS)])


@forward.planner("simt")
def comb_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, False, target)


@grad_input.planner("simt")
def comb_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, True, target)


@grad_weight.planner("simt")
def comb_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    grid = _refusal(conv, target) or _grid(conv, False, target)
    if isinstance(grid, Decline):
        return grid
    x, dy = (Planes.of(array, grid.channels) for array in conv.source_and_dest(False))
    most_turns = max(_MOST_TERMS * grid.members // (dy.height * dy.width), 1)
    wanted = ceil_div(_WAVES * _RESIDENT * target.processors, grid.channel_blocks)
    turns = clamp(conv.batch // wanted, 1, most_turns)
    grid = grid._replace(chunks=min(ceil_div(conv.batch, turns), most_chunks(conv)))
    partials = partial_sums(conv, grid.chunks)
    sums = Sums(partials, Parameters.of(conv))
    kernel = comb_correlation(x, dy, sums, grid, comb=_comb(conv), with_bias=conv.bias is not None)
    launch = Launch(kernel, grid.chunks * grid.channel_blocks, _THREADS)
    if grid.chunks == 1:
        return Plan([launch], [partials])
    return plan_with_total(conv, target, partials, launch)
