"""Choosing the main kernel, and putting the launches of a call in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

from polykern.core.dtypes import f64
from polykern.core.integers import (
    ceil_div,
    clamp,
    common_factor,
    floor_power_of_two,
    lesser,
    size_class,
)
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.partials import total_launch
from polykern.ops.depthwise.sequences import cpu, edges, general, gpu
from polykern.ops.depthwise.sequences.layer import Arrays, Layer
from polykern.ops.depthwise.sequences.packing import Pieces, Reach, measure
from polykern.ops.scratch import Scratch
from polykern.runtime.plans import Decline, Launch, Plan

MOST_TAPS = 32
SHORT_TAPS = 8
"""With more, a thread or a task takes fewer channels."""

_THREADS = 128
_WARPS_THAT_FILL_AN_SM = 32
_TOKENS_PER_SUM = 256
"""A group of pieces has about this many at least, so that its sums are small beside its inputs."""
_MOST_EDGE_GROUPS = 32
_MOST_TOKENS_FOR_EDGES_ALONE = 8


class ChannelTuning(NamedTuple):
    """For `causal_channel_threads`."""

    tile: int
    piece: int
    ahead: int


class TokenTuning(NamedTuple):
    """For `causal_token_threads`."""

    team: int
    piece: int
    runs: int
    ahead: int
    resident: int = 0


# The best of a sweep over the rows of `polykern bench sequences`, on an H200.
_VECTOR_BYTES = 8
_BY_CHANNELS = {"forward": ChannelTuning(4, 64, 4), "backward": ChannelTuning(4, 128, 3)}
_BY_TOKENS = {
    ("forward", "whole"): TokenTuning(32, 4096, 2, 1),
    ("forward", "packed"): TokenTuning(8, 1024, 2, 1),
    ("backward", "whole"): TokenTuning(32, 4096, 2, 2),
    ("backward", "packed"): TokenTuning(8, 1024, 2, 2),
}


class Main(NamedTuple):
    groups: int
    """Of partial sums."""
    launches: Callable[[Reach, View | None], list[Launch]]


def causal_tiles(layer: Layer, target: Target) -> Plan | Decline:
    if layer.multiplier > 1 or layer.taps > MOST_TAPS:
        return Decline(f"takes one filter a channel, of up to {MOST_TAPS} taps")
    if target.model == "simt" and target.threads < _THREADS:
        return Decline(f"needs {_THREADS} threads")
    stored = layer.dx or layer.y
    along_tokens = stored.is_dense(2) and not stored.is_dense(1)
    if target.model == "simd" and along_tokens and _has_plain_states(layer):
        # `edges` would miss the cache for each channel, while this kernel has it at hand.
        alone = replace(layer, state=None, final=None)
        return _plan(
            alone, target, _token_vectors(alone, target, layer.state, layer.final), Scratch()
        )
    if target.model == "simd":
        main = _token_vectors if along_tokens else _channel_vectors
    else:
        fits = layer.taps - 1 <= gpu.TOKENS_PER_THREAD
        main = _token_threads if along_tokens and fits else _channel_threads
    return _plan(layer, target, main(layer, target), Scratch())


def _has_plain_states(layer: Layer) -> bool:
    """Whether it is a forward call that passes on one short state for each row, not in place."""
    states = [each for each in (layer.state, layer.final) if each]
    is_plain = not (layer.dx or layer.is_packed or layer.slots or layer.positions)
    fits = all(each.shape[2] == layer.taps - 1 and each.dtype is not f64 for each in states)
    return is_plain and fits and layer.state is not layer.final and layer.x.size > 0


def causal_general(layer: Layer, target: Target) -> Plan:
    (rows, channels, tokens), arrays = layer.x.shape, general.channels_last(layer)
    scratch, lanes = Scratch(), general.span_lanes(layer.x.shape[1], layer.arithmetic.real, target)
    fixed: dict[str, Any] = {"arithmetic": layer.arithmetic, "lanes": lanes}
    length = max(_TOKENS_PER_SUM, 16 * layer.taps)
    pieces = Pieces.of(layer, length, max(length // size_class(tokens or 1), 1))
    each_token = general.span_count(rows * tokens, channels, lanes)

    def launches(reach: Reach, partials: View | None) -> list[Launch]:
        if partials is None:
            return [
                Launch.over(each_token, general.causal_totals(arrays, reach, None, **fixed), target)
            ]
        kernels, dz = [], arrays.y
        if layer.arithmetic.activation:  # convolving again for each tap would cost taps squared
            dz = scratch.take(layer.arithmetic.real, *dz.shape)
            kernels.append(general.causal_totals(arrays, reach, dz, **fixed))
        kernels.append(general.causal_grad_input(arrays, reach, dz, **fixed))
        sums = general.causal_grad_weight(
            arrays._replace(partials=partials), reach, dz, pieces, **fixed
        )
        each_sum = general.span_count(
            pieces.groups * (layer.taps + 1) * layer.multiplier, channels, lanes
        )
        over_tokens = [Launch.over(each_token, kernel, target) for kernel in kernels]
        return [*over_tokens, Launch.over(each_sum, sums, target)]

    return _plan(layer, target, Main(pieces.groups, launches), scratch)


def few_tokens(layer: Layer, target: Target) -> Plan | Decline:
    """One launch, for a step."""
    tokens = layer.x.shape[2]
    if tokens > _MOST_TOKENS_FOR_EDGES_ALONE:
        return Decline(f"takes up to {_MOST_TOKENS_FOR_EDGES_ALONE} tokens")
    return Plan(_edge_launches(layer, target, tokens, None))


def _plan(layer: Layer, target: Target, main: Main, scratch: Scratch) -> Plan:
    reach, launches = measure(layer, target, scratch)
    partials = own = of_edges = None
    if layer.dx:
        extra = lesser(layer.sequences, _MOST_EDGE_GROUPS) if layer.state else 0
        shape = main.groups + extra, layer.taps + 1, layer.y.shape[1]
        partials = scratch.take(layer.arithmetic.real, *shape)
        own, of_edges = partials.slice(0, 0, main.groups), partials.slice(0, main.groups, shape[0])
    if layer.x.size:
        launches += main.launches(reach, own)
    launches += _edge_launches(layer, target, layer.heads, of_edges)
    if partials and partials.shape[2]:
        launches.append(total_launch(cast(View, layer.dw), layer.db, partials, target))
    whole = scratch.whole()
    return Plan(
        [launch for launch in launches if launch.tasks],
        [whole] if layer.dx or layer.is_packed else [],
    )


def _edge_launches(layer: Layer, target: Target, heads: int, partials: View | None) -> list[Launch]:
    if not (layer.state or layer.final):
        return []
    lanes, channels = (
        general.span_lanes(layer.x.shape[1], layer.arithmetic.real, target),
        layer.x.shape[1],
    )
    arrays = general.channels_last(layer)
    arrays = arrays._replace(
        weight=arrays.weight.pin(sizes=[0, 1] if layer.taps <= SHORT_TAPS else [])
    )
    arguments = edges.States.of(layer), heads
    fixed: dict[str, Any] = {"arithmetic": layer.arithmetic, "lanes": lanes}
    kernel = edges.causal_edge_inputs if layer.dx else edges.causal_edges
    work = [(layer.sequences, kernel(arrays, *arguments, **fixed))]
    if partials and layer.state:
        sums = edges.causal_edge_weights(arrays._replace(partials=partials), *arguments, **fixed)
        work.append((partials.shape[0] * (layer.taps + 1) * layer.multiplier, sums))
    return [Launch.over(general.span_count(n, channels, lanes), k, target) for n, k in work]


def _arrays(layer: Layer, order: tuple[int, ...], lanes: int = 1) -> Arrays:
    """For a tuned kernel, whose weight is (taps, channels)."""
    x, y, dx = (v and v.permute(*order).aligned(lanes) for v in (layer.x, layer.y, layer.dx))
    weight, bias = layer.weight, layer.bias
    weight = weight.restride(weight.shape[::-2], weight.strides[::-2]).pin(sizes=[0])
    return Arrays(x, y, weight, bias and bias.restride(bias.shape[:1], bias.strides[:1]), dx)


def _pieces(layer: Layer, length: int, least: int = _TOKENS_PER_SUM) -> Pieces:
    """Short rows are grouped until they hold `least` tokens."""
    tokens = size_class(layer.x.shape[2] or 1)
    return Pieces.of(layer, length, max(least // tokens, 1) if tokens <= length else 1)


def _channel_vectors(layer: Layer, target: Target) -> Main:
    block = 512 if layer.taps <= SHORT_TAPS else 128
    pieces, lanes = _pieces(layer, _TOKENS_PER_SUM), target.lanes(layer.arithmetic.real)
    fixed = {"arithmetic": layer.arithmetic, "lanes": lanes, "block": block}
    tasks = pieces.groups * ceil_div(layer.x.shape[1], block)
    return _one_launch(cpu.causal_channel_vectors, _arrays(layer, (0, 2, 1)), pieces, fixed, tasks)


def _token_vectors(
    layer: Layer, target: Target, initial: View | None = None, final: View | None = None
) -> Main:
    pieces, block = _pieces(layer, cpu.LONGEST_PIECE), 64
    fixed = {
        "arithmetic": layer.arithmetic,
        "lanes": target.lanes(layer.arithmetic.real),
        "block": block,
    }
    tasks = pieces.groups * ceil_div(layer.x.shape[1], block)
    arrays = _arrays(layer, (0, 1, 2))._replace(initial=initial, final=final)
    return _one_launch(cpu.causal_token_vectors, arrays, pieces, fixed, tasks)


def _channel_threads(layer: Layer, target: Target) -> Main:
    rows, channels, tokens = layer.x.shape
    tuning = _BY_CHANNELS["backward" if layer.dx else "forward"]
    widest = max(_VECTOR_BYTES // layer.arithmetic.result.itemsize, 1)
    widest = widest if layer.taps <= 4 else min(widest, 2) if layer.taps <= SHORT_TAPS else 1
    lanes, warps = common_factor(widest, channels), _THREADS // WARP
    slabs = ceil_div(channels, WARP * lanes)
    # Shorter pieces, where long ones would leave SMs idle.
    work = size_class(rows * tokens * slabs or 1) // (target.processors * _WARPS_THAT_FILL_AN_SM)
    length = floor_power_of_two(clamp(work, 2 * tuning.tile, tuning.piece))
    pieces = _pieces(layer, length, length)
    bands = ceil_div(pieces.groups, warps)
    fixed = {
        "arithmetic": layer.arithmetic,
        "lanes": lanes,
        "tile": tuning.tile,
        "ahead": tuning.ahead,
    }
    arrays = _arrays(layer, (0, 2, 1), lanes)
    if all(view.is_dense(2) for view in (arrays.x, arrays.y, arrays.dx) if view):
        # With a fixed step between tokens, one address serves a tile, which saves many registers.
        x, y, dx = (view and view.pin(strides=[1]) for view in (arrays.x, arrays.y, arrays.dx))
        arrays = arrays._replace(x=x, y=y, dx=dx)
    main = _one_launch(gpu.causal_channel_threads, arrays, pieces, fixed, bands * slabs, _THREADS)
    return main._replace(groups=bands)


def _token_threads(layer: Layer, target: Target) -> Main:
    _, channels, tokens = layer.x.shape
    packing = "packed" if layer.is_packed else "whole"
    tuning = _BY_TOKENS["backward" if layer.dx else "forward", packing]
    width = gpu.TOKENS_PER_THREAD if tokens % gpu.TOKENS_PER_THREAD == 0 else 1
    runs = tuning.runs if size_class(tokens or 1) > 2 * tuning.team * gpu.TOKENS_PER_THREAD else 1
    pieces = _pieces(layer, tuning.piece)
    fixed = {
        "arithmetic": layer.arithmetic,
        "width": width,
        "team": tuning.team,
        "runs": runs,
        "ahead": tuning.ahead,
        "resident": tuning.resident,
    }
    tasks = ceil_div(pieces.groups * ceil_div(channels, WARP // tuning.team) * WARP, _THREADS)
    arrays = _arrays(layer, (0, 1, 2), width)
    return _one_launch(gpu.causal_token_threads, arrays, pieces, fixed, tasks, _THREADS)


def _one_launch(
    kernel: Any, arrays: Arrays, pieces: Pieces, fixed: dict[str, Any], tasks: int, threads: int = 1
) -> Main:
    def launches(reach: Reach, partials: View | None) -> list[Launch]:
        bound = kernel(arrays._replace(partials=partials), reach, pieces, **fixed)
        return [Launch(bound, tasks, threads)]

    return Main(pieces.groups, launches)
