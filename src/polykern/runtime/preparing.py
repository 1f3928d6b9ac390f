"""From a call's metadata to its launches, and the prepared call that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from polykern.core.errors import KernelError, TooLargeError
from polykern.core.targets import Target
from polykern.core.views import Scalar, View, repeats_elements, require_rank
from polykern.runtime import backend
from polykern.runtime.plans import Choice, Plan

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator

Described = Sequence[View | Scalar | None]


class Declared(NamedTuple):
    arguments: Described
    call: Any


@dataclass(slots=True)
class Prepared:
    """Everything about a call that does not depend on its data."""

    declaration: Declared | Callable[[], Declared]
    """A call of a new size runs its declaration only if a gradient rule asks for it."""
    planned_as: Any
    choice: Choice
    """The declared call and its plan. For a new size, both are of the size that was planned."""
    run: backend.Runner
    """Takes the values of the arguments, then of the allocations, then of the tables."""
    device: Any
    """As the array library names it."""
    gpu: int | None
    """The device's number, unless it is the CPU."""
    allocations: list[Any]
    """The front end's recipes for the new outputs and the scratch arrays."""
    tables: list[Any]
    table_addresses: list[int]
    results: int | tuple[int | None, ...]
    """Where the outputs stand among the arguments followed by the allocations."""
    written: list[int]
    """The arguments that are also outputs."""
    saved: list[int]
    """The array arguments that the gradient rule reads."""
    dirty: Sequence[int] = ()
    """The written arguments that have a gradient."""
    report: int | None = None
    """Where a `ReportingCall` has its report among the allocations."""
    launch: Any = None
    """The front end's own, set by `Frontend.finish`. A size that has seldom come has none."""
    clashes: Callable[[Sequence[Any]], bool] | None = None
    """For a user's operator that writes: `overlap_test`. Built-in operators make their own."""

    @property
    def declared(self) -> Declared:
        if callable(self.declaration):
            self.declaration = self.declaration()
        return self.declaration

    def select(self, arrays: Sequence[Any]) -> Any:
        if isinstance(self.results, int):
            return arrays[self.results]
        return tuple([None if place is None else arrays[place] for place in self.results])


class Planned(NamedTuple):
    """A call that is checked, planned and traced, with nothing compiled or allocated."""

    call: Any
    choice: Choice
    steps: list[backend.Step]
    fresh: list[View]
    """The outputs that are allocated."""
    results: tuple[int | None, ...]
    """Where each output stands among the arguments followed by `fresh`."""
    tables: list[np.ndarray[Any, Any]]

    @property
    def allocated(self) -> list[View]:
        return [*self.fresh, *self.choice.plan.scratch]


def plan_call(
    op: Operator,
    described: Described,
    options: dict[str, Any],
    engine: backend.Backend,
    choose: Callable[[Any], Choice],
) -> Planned:
    """`choose` is given the declared call."""
    names = [op.argument_name(position) for position in range(len(described))]
    call = op.declare(*described, **options)
    outputs = outputs_of(call)
    fresh = [view for view in outputs if view is not None and _is_allocated(view, names)]
    for view in fresh:
        require_room(op, view, engine)
    choice = choose(call)
    places = _places(op, len(names), fresh)
    results = tuple(None if view is None else places[view.buffer] for view in outputs)
    written = [place for place in results if place is not None and place < len(names)]
    for view in () if op.is_built_in else (cast(View, described[place]) for place in written):
        if repeats_elements(view):
            raise ValueError(
                f"{op.name}: {view.buffer} is written, so must not repeat elements, as a broadcast "
                f"array does, got shape {view.shape} with strides {view.strides}"
            )
    steps = steps_of(op, described, fresh, choice.plan, engine.target, written)
    tables = [
        np.array(data, view.dtype.numpy, order="C").reshape(view.shape)
        for view, data in choice.plan.tables.items()
    ]
    return Planned(call, choice, steps, fresh, results, tables)


def overlap_test(described: Described, written: Sequence[int]) -> Callable[[Sequence[Any]], bool]:
    """Tells from the arguments' addresses whether a written one may share memory with another."""
    spans = {
        at: [view.byte_offset + edge * view.dtype.itemsize for edge in view.extent]
        for at, view in enumerate(described)
        if isinstance(view, View) and view.size
    }
    pairs = [
        (at, other, spans[other][0] - spans[at][1], spans[other][1] - spans[at][0])
        for at in spans.keys() & set(written)
        for other in spans.keys() - {at}
    ]

    def clashes(addresses: Sequence[Any]) -> bool:
        for at, other, least, most in pairs:
            if least < addresses[at] - addresses[other] < most:
                return True
        return False

    return clashes


def with_originals(results: Any, originals: dict[int, Any]) -> Any:
    """The results of a call on copies of its written arguments. `originals` is by their ids."""
    if type(results) is tuple:
        return tuple([originals.get(id(each), each) for each in results])
    return originals[id(results)]


def steps_of(
    op: Operator,
    described: Sequence[View | Scalar | None],
    fresh: Sequence[View],
    plan: Plan,
    target: Target,
    written: Sequence[int] = (),
) -> list[backend.Step]:
    """A plan's launches. Their places count the arguments, `fresh`, the scratch and the tables."""
    others, first = [*fresh, *plan.scratch, *plan.tables], len(described)
    places = _places(op, first, others)
    writable = {*written, *range(first, first + len(fresh) + len(plan.scratch))}
    return [
        backend.Step.of(launch, target, [*described, *others], places, writable)
        for launch in plan.launches
        if launch.tasks > 0
    ]


def _places(op: Operator, arguments: int, others: Sequence[View]) -> dict[str, int]:
    places = {op.argument_name(place): place for place in range(arguments)}
    for place, view in enumerate(others, arguments):
        if places.setdefault(view.buffer, place) != place:
            raise KernelError(f"{op.name} has two buffers named {view.buffer!r}; rename one")
    return places


def _is_allocated(output: View, arguments: list[str]) -> bool:
    """A new array that takes an argument's name counts, so that the clash is found."""
    return output.is_new or output.buffer not in arguments


def require_room(op: Operator, output: View, engine: backend.Backend) -> None:
    require_rank(op.name, output)
    if output.nbytes > engine.memory_bytes:
        raise TooLargeError(
            f"{op.name}: the result is too large to allocate: {output.dtype} of shape "
            f"{output.shape} takes {output.nbytes} bytes, and the device has {engine.memory_bytes}"
        )


def outputs_of(call: Any) -> tuple[View | None, ...]:
    outputs = getattr(call, "outputs", None)
    if outputs is None:
        raise TypeError(f"an operator's declaration must return a Call, got {call!r}")
    return (outputs,) if isinstance(outputs, View) else tuple(outputs)


def written_by(op: Operator, call: Any, arguments: int) -> dict[int, int]:
    """For each output that is one of so many arguments, that argument's position."""
    names = [op.argument_name(position) for position in range(arguments)]
    return {
        number: names.index(view.buffer)
        for number, view in enumerate(outputs_of(call))
        if view is not None and not _is_allocated(view, names)
    }
