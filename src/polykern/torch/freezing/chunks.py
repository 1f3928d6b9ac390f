"""Taking a batch through a network a few images at a time, so that they stay in cache.

Later layers have small activations and large weights, and take more images at once. Where the batch
divides well among the threads, each takes its own images in its own memory: as a strand, which
neither waits for another thread nor reads what that wrote.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

from polykern.core.integers import ceil_div, clamp, round_up, typical
from polykern.core.views import View
from polykern.ops.dense import op as dense
from polykern.ops.dense.cpu import gates, groups, margins, winograd
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.expansions import api as expansions
from polykern.ops.normalization import op as norms
from polykern.ops.pooling import api as pooling
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Stage
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import Number, Value

_CACHED_BYTES = 3 << 20
"""An array of this size stays in one core's share of the last cache, beside its neighbours."""
_LEAST_BUSY = 0.85
"""The share of the threads' time that strands must fill."""
_LEAST_TURN_BYTES, _WEIGHTS_FOR_A_BYTE = 16 << 10, 8
"""A turn has so many bytes of activations, and one for so many of the weights that it reads."""
_ROW_NORMS = norms.LAYER.forward, norms.RMS.forward
_LAYERS = (
    dense.forward,
    gates.forward,
    groups.forward,
    margins.forward,
    winograd.forward,
    depthwise.forward,
    expansions.forward,
)
_BATCHED = *_LAYERS, *_ROW_NORMS, pooling.forward, apply
"""The operators whose arrays, but for parameters, all have the batch as their first axis."""


class Loop(NamedTuple):
    """Lines that are written for the first chunk of images, and run once for each chunk."""

    lines: list[Line]
    turns: int = 1
    whole: Collection[Value] = ()
    """The values that outlive a turn, and so hold every chunk. The others hold one."""
    strands: int = 1
    """How many threads divide the turns between them. With one, all the threads share each turn."""


def in_loops(
    lines: Sequence[Line], constants: set[Value], outputs: set[Value], threads: int
) -> Iterator[Loop]:
    readers = Counter([*outputs, *(value for line in lines for value in line.reads)])
    for batch, group in itertools.groupby(lines, lambda line: _batch(line, constants)):
        run = list(group)
        large = [at for at, line in enumerate(run) if batch > 1 and _largest(line) > _CACHED_BYTES]
        start, stop = (large[0], large[-1] + 1) if len(large) > 1 else (0, 0)
        for part in filter(None, (run[:start], run[start:stop], run[stop:])):
            is_large = part[0] is run[start] and stop > 0
            fitting = batch * _CACHED_BYTES // max(map(_largest, part)) if is_large else batch
            images, strands = _shares(_worthy_chunks(part, batch), max(fitting, 1), threads)
            yield _loop(part, batch, images, strands, threads, readers)


def at_once(lines: list[Line], threads: int) -> Loop:
    """For sizes that keep changing."""
    return _loop(lines, 1, 1, 1, threads, Counter())


def _worthy_chunks(lines: list[Line], batch: int) -> list[int]:
    """The numbers of images that repay a turn and its reading of the weights, from the most."""
    if batch == 1:
        return [1]
    cost = max(_LEAST_TURN_BYTES, sum(map(_weight_bytes, lines)) // _WEIGHTS_FOR_A_BYTE)
    least = clamp(ceil_div(batch * cost, max(sum(map(_largest, lines)), 1)), 1, batch)
    return [size for size in range(batch, least - 1, -1) if batch % size == 0]


def _shares(sizes: list[int], fitting: int, threads: int) -> tuple[int, int]:
    """The images in a turn, and the strands. So many images are `fitting` for one core's cache."""
    for size in sizes:
        turns = sizes[0] // size
        if size <= max(fitting, sizes[-1]) and turns >= _LEAST_BUSY * round_up(turns, threads):
            return size, min(threads, turns)
    return next((size for size in sizes if size <= fitting * threads), sizes[-1]), 1


def _loop(
    lines: list[Line], batch: int, images: int, strands: int, threads: int, readers: Counter[Value]
) -> Loop:
    def with_threads(line: Line) -> Line:
        if line.callee is not expansions.forward:
            return line
        present = images if images < batch else cast(Value, line.results[0]).shape[0]
        sharing = ceil_div(threads, max(typical(present), 1)) if strands == 1 else 1
        return line._replace(options=line.options | {"threads": sharing})

    if images == batch:
        return Loop([with_threads(line) for line in lines])
    made = {value for line in lines for value in line.results}
    outer = readers - Counter(value for line in lines for value in line.reads)
    whole = {it for line in lines for it, _ in _batched(line) if it not in made or it in outer}
    chunk = [with_threads(_first_chunk(line, images)) for line in lines]
    return Loop(chunk, batch // images, whole, strands)


def _stages(line: Line) -> list[Stage]:
    options = [
        *line.options.items(),
        *line.options.get("first", ()),
        *line.options.get("second", ()),
    ]
    return [option for _, option in options if isinstance(option, Stage)]


def overwrites(line: Line) -> bool:
    return any(result.into is not None for stage in _stages(line) for result in stage.results)


def _parameters(line: Line) -> tuple[int, ...]:
    """The positions of weights and biases."""
    if line.callee is expansions.forward:
        return 1, 2, line.options["count"], line.options["count"] + 1
    return () if line.callee in (apply, pooling.forward) else (1, 2)


def _has_batch(line: Line, position: int) -> bool:
    argument = line.arguments[position]
    if argument is None or position in _parameters(line):
        return False
    return argument[1].shape[:1] not in ((), (1,))


def _batched(line: Line) -> list[tuple[Value, View]]:
    given = [each for at, each in enumerate(line.arguments) if each and _has_batch(line, at)]
    return [*given, *((value, value.layout) for value in line.results if value)]


def _batch(line: Line, constants: set[Value]) -> int:
    """How many parts of its arrays the line treats apart, each a stretch of memory. Else 1."""
    if line.callee not in _BATCHED or overwrites(line):
        return 1
    arrays = _batched(line)
    if any(0 in stage.axes for stage in _stages(line)) or not all(it.ndim for _, it in arrays):
        return 1
    if not arrays or (line.callee in _ROW_NORMS and len(line.options["form"]) == arrays[0][1].ndim):
        return 1
    if _weight_bytes(line) > max(_CACHED_BYTES, 4 * _WEIGHTS_FOR_A_BYTE * _largest(line)):
        return 1
    batch = line.options["shape"][0] if line.callee is apply else arrays[0][1].shape[0]
    for value, view in arrays:
        step = view.strides[0] * view.dtype.itemsize
        reach = view.byte_offset + view.slice(0, 0, 1).extent[1] * view.dtype.itemsize
        is_apart = view.shape[0] == batch and step * batch == value.layout.nbytes and reach <= step
        if value in constants or not is_apart:
            return 1
    # An array that every image reads must be complete before the first turn.
    shared = [
        each[0] for at, each in enumerate(line.arguments) if each and not _has_batch(line, at)
    ]
    return (
        max(int(batch), 1) if all(it in constants or isinstance(it, Number) for it in shared) else 1
    )


def _weight_bytes(line: Line) -> int:
    places = _parameters(line)
    return sum(each[1].nbytes for at, each in enumerate(line.arguments) if each and at in places)


def _largest(line: Line) -> int:
    return max(view.nbytes for _, view in _batched(line))


def _first_chunk(line: Line, images: int) -> Line:
    arguments = [
        (each[0], each[1].slice(0, 0, images)) if each and _has_batch(line, at) else each
        for at, each in enumerate(line.arguments)
    ]
    options = dict(line.options)
    if line.callee is apply:
        options["shape"] = (images, *options["shape"][1:])
    return line._replace(arguments=arguments, options=options)
