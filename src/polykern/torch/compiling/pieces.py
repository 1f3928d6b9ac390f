"""Parts of lazy values: slicing them, joining them and padding them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.torch.compiling import values
from polykern.torch.compiling.values import Axes, Blank, Input, Map, Number, Value, Window, Write

Pads = tuple[tuple[int, int], ...]
"""For each axis, how much comes before and after."""

_MOST_MAPS_SLICED = 4
_MOST_TERMS_SLICED = 4


def sliced(value: Value, axis: int, start: int, stop: int, most_arrays: int = 1) -> Value:
    """A map of up to `most_arrays` becomes a map of their slices, so that it need not be stored."""
    if (start, stop) == (0, value.shape[axis]):
        return value
    if len(_sources(value, axis, _MOST_MAPS_SLICED)) > most_arrays:
        return _window(value, axis, start, stop)
    return _through_maps(value, axis, start, stop, _MOST_MAPS_SLICED)


def _window(value: Value, axis: int, start: int, stop: int) -> Value:
    return Window(value.layout.slice(axis, start, stop), (value,))


def _behind(value: Value, axis: int, steps: int) -> list[tuple[Value, int]] | None:
    """What a slice can be computed from instead, each with the axis in its own terms."""
    if isinstance(value, Axes) and (source := value.sources[axis]) is not None:
        return [(value.operands[0], source)]
    if isinstance(value, Map) and steps and not value.is_opaque:
        return [(each, axis) for each in value.operands]
    return None


def _sources(value: Value, axis: int, steps: int) -> set[Value]:
    """The arrays of the value's own size that `_through_maps` would slice."""
    behind, left = _behind(value, axis, steps), steps - isinstance(value, Map)
    if behind is None:
        return {value}
    large = (pair for pair in behind if pair[0].size == value.size)
    return {source for each, along in large for source in _sources(each, along, left)}


def _is_of_inputs(value: Value, steps: int) -> bool:
    """Unlike statistics, a map of parameters would be stored only to be sliced."""
    value = values.through_axes(value)
    if isinstance(value, Map) and steps:
        return all(_is_of_inputs(each, steps - 1) for each in value.operands)
    return isinstance(value, Input | Number)


def _through_maps(value: Value, axis: int, start: int, stop: int, steps: int) -> Value:
    if isinstance(value, Number) or value.shape[axis] == 1:
        return value
    if (behind := _behind(value, axis, steps)) is None:
        return _window(value, axis, start, stop)
    left = steps - isinstance(value, Map)
    operands = [
        _through_maps(each, along, start, stop, left)
        if each.size == value.size or _is_of_inputs(each, left)
        else _through_maps(each, along, start, stop, 0)
        for each, along in behind
    ]
    if isinstance(value, Axes):
        return values.with_axes(operands[0], value.sources)
    assert isinstance(value, Map)
    shape = value.layout.slice(axis, start, stop).shape
    layout = values.dense(value.dtype, shape, value.layout.order)
    made = values.mapped(value.formula, operands, layout)
    made.origin, made.has_chosen_order = value.origin, value.has_chosen_order
    return made


def summed(value: Value, axes: Sequence[int], dtype: DType | None = None) -> Value:
    """Between other axes, as in split attention, a few terms would leave a reduction idle."""
    along, order = [axis for axis in axes if value.shape[axis] != 1], value.layout.order
    count = value.shape[along[0]] if len(along) == 1 and along[0] in order[1:-1] else None
    if type(count) is not int or count > _MOST_TERMS_SLICED:  # a size on a tape may grow
        return values.reduced("sum", value, axes, dtype)
    terms = (sliced(value, along[0], at, at + 1, most_arrays=2) for at in range(count))
    return values.compute(_added, *terms, dtype=dtype)


def _added(*terms: Any) -> Any:
    return sum(terms[1:], terms[0])


def joined(pieces: Sequence[Value], axis: int, layout: View) -> Value:
    """The pieces end to end. Each is stored in its place by the stage that computes it."""
    memory, writes, start = Blank(layout), [], 0
    for piece in pieces:
        place = _window(memory, axis, start, start := start + piece.shape[axis])
        writes.append(Write(place.layout, (piece, place)))
    return Window(layout, (memory, *writes))


def padded(value: Value, pads: Pads, fill: float) -> Value:
    """The value is stored in the middle by the stage that computes it."""
    shape = [size + sum(pad) for size, pad in zip(value.shape, pads, strict=True)]
    layout = values.dense(value.dtype, shape, value.layout.order)
    memory = Blank(layout)
    middle, writes = layout, []
    for axis, (size, (before, after)) in enumerate(zip(value.shape, pads, strict=True)):
        for start, length in ((0, before), (before + size, after)):
            if length:
                border = Window(middle.slice(axis, start, start + length), (memory,))
                writes.append(Write(border.layout, (values.filled(border.layout, fill), border)))
        middle = middle.slice(axis, before, before + size)
    writes.append(Write(middle, (value, Window(middle, (memory,)))))
    whole = Window(layout, (memory, *writes))
    whole.has_chosen_order = value.has_chosen_order
    return whole
