"""Taking a batch through a network's large layers a few images at a time, so it stays in cache.

Later layers have small activations and large weights, and take the whole batch at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from polykern.core.views import ALIGNMENT, View
from polykern.ops.dense import op as dense
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.expansions import op as expansions
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Stage
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import Number, Value

_CACHED_BYTES = 3 << 20
"""An array of this size stays in one core's share of the last cache, beside its neighbours."""
_BATCHED = dense.forward, depthwise.forward, expansions.forward, apply
"""The operators whose arrays, but for parameters, all have the batch as their first axis."""


class Loop(NamedTuple):
    """Lines that are written for the first chunk of images, and run once for each chunk."""

    lines: list[Line]
    turns: int = 1
    whole: Collection[Value] = ()
    """The values that outlive a turn, and so hold every chunk. The others hold one."""


def in_loops(lines: Sequence[Line], constants: set[Value], outputs: set[Value]) -> Iterator[Loop]:
    constants, varying = set(constants), []
    for line in lines:
        is_fixed = all(each in constants or isinstance(each, Number) for each in line.reads)
        if is_fixed and line.callee is apply and not overwrites(line):
            constants.update(filter(None, line.results))
            yield Loop([line])
        else:
            varying.append(line)
    for batch, group in itertools.groupby(varying, lambda line: _batch(line, constants)):
        run = list(group)
        large = [at for at, line in enumerate(run) if batch > 1 and _largest(line) > _CACHED_BYTES]
        if len(large) < 2:
            yield Loop(run)
            continue
        inside = run[large[0] : large[-1] + 1]
        most = max(1, batch * _CACHED_BYTES // max(map(_largest, inside)))
        images = next(size for size in range(most, 0, -1) if batch % size == 0)
        made = {value for line in inside for value in line.results}
        members = set(map(id, inside))
        outer = {value for line in varying if id(line) not in members for value in line.reads}
        arrays = [array for line in inside for array in _batched(line)]
        whole = {it for it, _ in arrays if it not in made or it in outer or it in outputs}
        yield Loop(run[: large[0]])
        yield Loop([_first_chunk(line, images) for line in inside], batch // images, whole)
        yield Loop(run[large[-1] + 1 :])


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
    return () if line.callee is apply else (1, 2)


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
    batch = line.options["shape"][0] if line.callee is apply else arrays[0][1].shape[0]
    for value, view in arrays:
        step = view.strides[0] * view.dtype.itemsize
        reach = view.byte_offset + view.slice(0, 0, 1).extent[1] * view.dtype.itemsize
        is_apart = view.shape[0] == batch and step * batch == value.layout.nbytes and reach <= step
        if value in constants or not is_apart or step % ALIGNMENT:
            return 1
    # An array that every image reads must be complete before the first turn.
    shared = [
        each[0] for at, each in enumerate(line.arguments) if each and not _has_batch(line, at)
    ]
    return int(batch) if all(it in constants or isinstance(it, Number) for it in shared) else 1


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
