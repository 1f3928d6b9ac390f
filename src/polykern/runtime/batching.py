"""Serving many examples with one call, for the vmap of any array library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from polykern.core.views import View
from polykern.runtime.frontend import Frontend
from polykern.runtime.preparing import outputs_of, written_by

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator


@dataclass(frozen=True)
class Batched:
    """What a batching rule is given. It returns the results with the examples along axis 0."""

    op: Operator
    xp: Any
    """The array library's module."""
    call: Any
    """What the declaration returned for one example."""
    arguments: tuple[Any, ...]
    mapped: tuple[bool, ...]
    """For each argument, whether it has the examples along axis 0. If not, they all share it."""
    options: dict[str, Any]
    size: Any

    def fold(self, arguments: Mapping[int, int], results: int | Sequence[int], **new: Any) -> Any:
        """One call with the examples laid end to end, along axes whose slices are independent.

        `arguments` maps positions to such an axis of one example, `results` has the axis of all
        the results or of each, and `new` replaces options. Gives None if an argument that is not
        among them is mapped.
        """
        if any(mapped and at not in arguments for at, mapped in enumerate(self.mapped)):
            return None
        folded = [
            self._merged(at, arguments[at]) if at in arguments and given is not None else given
            for at, given in enumerate(self.arguments)
        ]
        found, views = self.op(*folded, **self.options | new), outputs_of(self.call)
        axes = [results] * len(views) if isinstance(results, int) else results
        if isinstance(self.call.outputs, View):
            return self._split(found, self.call.outputs, axes[0])
        return tuple(
            view and self._split(array, view, axis)
            for array, view, axis in zip(found, views, axes, strict=True)
        )

    def scaled(self, shape: Sequence[Any], axis: int) -> tuple[Any, ...]:
        """The shape that `fold` gives to an array with this one for each example."""
        axis %= len(shape)
        return *shape[:axis], self.size * shape[axis], *shape[axis + 1 :]

    def _merged(self, position: int, axis: int) -> Any:
        array = self.arguments[position]
        if not self.mapped[position]:
            array = self.xp.broadcast_to(array, (self.size, *array.shape))
        shape = array.shape[1:]
        return _moved(self.xp, array, 0, axis % len(shape)).reshape(self.scaled(shape, axis))

    def _split(self, array: Any, one: View, axis: int) -> Any:
        axis %= one.ndim
        apart = array.reshape((*one.shape[:axis], self.size, *one.shape[axis:]))
        return _moved(self.xp, apart, axis, 0)


def _moved(xp: Any, array: Any, source: int, destination: int) -> Any:
    """PyTorch's `moveaxis` fails inside an outer vmap."""
    return (getattr(xp, "movedim", None) or xp.moveaxis)(array, source, destination)


def apply_rule(
    op: Operator,
    xp: Any,
    front: Frontend,
    arguments: Sequence[Any],
    axes: Sequence[int | None],
    options: dict[str, Any],
    call: Any = None,
) -> Any:
    """The results, mapped along axis 0, or None if the examples must be run one at a time.

    `axes` has each argument's mapped axis, or None. `call` is the declaration of one example.
    """
    if op.batching_rule is None:
        return None
    mapped = tuple(axis is not None for axis in axes)
    moved = tuple(
        given if axis is None else _moved(xp, given, axis, 0)
        for given, axis in zip(arguments, axes, strict=True)
    )
    size = moved[mapped.index(True)].shape[0]
    if size == 0:
        return None
    if call is None:
        first = [given[0] if each else given for given, each in zip(moved, mapped, strict=True)]
        call = front.declare(op, first, options)
    if written_by(op, call, len(arguments)):
        return None
    return op.batching_rule(Batched(op, xp, call, moved, mapped, options, size))
