"""The protocol that adapts an array library, and the part of a first call that all share."""

from __future__ import annotations

import importlib
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.core.dtypes import boolean, f64, i64
from polykern.core.errors import KernelError, TooLargeError
from polykern.core.targets import Target
from polykern.core.views import Scalar, View, require_rank
from polykern.runtime import backend, dynamo, hooks
from polykern.runtime.plans import Choice, Plan

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator

# Library, its array class, and the module that holds its front end as FRONTEND.
LIBRARIES = [
    ("torch", "Tensor", "polykern.frontends.torch"),
    ("jax", "Array", "polykern.frontends.jax"),
    ("cupy", "ndarray", "polykern.frontends.cupy"),
    ("numpy", "ndarray", "polykern.frontends.numpy"),
    ("numpy", "generic", "polykern.frontends.numpy"),
]
AN_ARRAY = "a NumPy array or a PyTorch tensor, or an array of JAX or CuPy"
BY_TYPE: dict[type, Frontend] = {}

PREPARED: dict[Hashable, Any] = {}
"""Prepared calls, and whatever a front end derives from them."""
_MOST_PREPARED = 4096
_MOST_TABLE_BYTES = 64 << 20
_table_bytes = 0

_SCALAR_DTYPES = {bool: boolean, int: i64, float: f64}


@dataclass(slots=True)
class Prepared:
    """Everything about a call that does not depend on its data."""

    call: Any
    choice: Choice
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
    described: Sequence[Any] = ()
    """The arguments as the declaration saw them."""
    launch: Any = None
    """The front end's own, set by `Frontend.finish`."""
    may_recur: bool = True
    """False until its second use, if its shapes are likely never to come again."""

    def select(self, arrays: Sequence[Any]) -> Any:
        if isinstance(self.results, int):
            return arrays[self.results]
        return tuple([None if place is None else arrays[place] for place in self.results])


class Frontend(ABC):
    """Runs operators on one library's arrays.

    `call` is the whole warm path, so each library writes its own: build a key from the metadata,
    pass it to `find_or_prepare`, allocate, run.
    """

    name: str
    has_addresses = True
    """False if the library decides where arrays lie, and which to differentiate, after the call."""

    @property
    def largest_integer(self) -> int:
        """That a result can hold."""
        return i64.limits[1]

    @abstractmethod
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any: ...

    @abstractmethod
    def owns(self, argument: object) -> bool: ...

    @abstractmethod
    def view(self, name: str, array: Any) -> View: ...

    @abstractmethod
    def device(self, array: Any) -> tuple[str, int]:
        """The kind of device and its number."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """Arrays that kernels can address, and the address, shape and strides of each, in a row."""

    @abstractmethod
    def recipe(self, view: View) -> Any:
        """What `call` needs in order to allocate a dense view quickly."""

    @abstractmethod
    def from_host(self, array: np.ndarray[Any, Any], like: Any, *, wait: bool = True) -> Any:
        """A NumPy array's contents on the device of `like`.

        With `wait=False` the copy is ordered only on the current stream, and the host goes on.
        """

    @abstractmethod
    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        """An array's contents in NumPy, after waiting for them."""

    @abstractmethod
    def random_seed(self, like: Any) -> Any:
        """64 fresh bits, from the library's generator if it has one.

        They are a Python int, or one int64 on the device of `like`.
        """

    def strides(self, array: Any) -> Sequence[int]:
        """Those of its `view`."""
        return self.view("", array).strides

    def trial_stream(self, like: Any) -> int | None:
        """Where autotuning may run kernels and wait for them. None during a graph's capture."""
        return 0 if self.device(like)[0] == "cpu" else None

    def has_tangent(self, array: Any) -> bool:
        """Whether forward-mode differentiation is carrying one with the array."""
        return False

    def is_abstract(self, *arrays: Any) -> bool:
        """Whether any is being traced, by a library whose programs can call back into Python."""
        return False

    def call_abstract(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Add a call on such arrays to the program. `op` may be a `Procedure`."""
        raise NotImplementedError

    def abstract_seed(self, like: Any) -> Any:
        """Add the drawing of a `random_seed` to the program."""
        raise NotImplementedError

    def declare(self, op: Operator, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Check a call and find its outputs, with no device and no plan."""
        return op.declare(*self.describe(op, arguments), **options)

    def describe(self, op: Operator, arguments: Sequence[Any]) -> list[View | Scalar | None]:
        return [self._describe(op, op.argument_name(at), a) for at, a in enumerate(arguments)]

    def read_bytes(self, array: Any) -> bytes:
        """The contents of a small dense array, after waiting for them."""
        return self.to_host(array).tobytes()

    def find_or_prepare(
        self, parts: list[Any], op: Operator, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Prepared | None:
        """The call whose key has these parts, or None if the options must be frozen first."""
        if hooks.active:
            parts.append(hooks.host_backend())
        key = tuple(parts)
        try:
            prepared: Prepared | None = PREPARED.get(key)
        except TypeError:
            return None
        if prepared is None and op.resizer is not None and not hooks.active:
            return op.resizer(self, key, arguments, options)
        return prepared or self.prepare(key, op, arguments, options)

    def prepare(
        self, key: Hashable, op: Operator, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Prepared:
        """Check a call, plan it, compile it, and remember the result under `key`."""
        arrays = {op.argument_name(at): a for at, a in enumerate(arguments) if self.owns(a)}
        described = self.describe(op, arguments)
        self.common_device(op, arrays)
        prepared = self.prepare_beside(next(iter(arrays.values())), op, described, options)
        remember(key, prepared, sum(view.nbytes for view in prepared.choice.plan.tables))
        return prepared

    def prepare_beside(
        self,
        like: Any,
        op: Operator,
        described: Sequence[View | Scalar | None],
        options: dict[str, Any],
    ) -> Prepared:
        """Check, plan and compile a call for the device of the array `like`."""
        names = [op.argument_name(position) for position in range(len(described))]
        kind, number = self.device(like)
        engine = _backend(op, kind, number)
        call = op.declare(*described, **options)
        outputs = outputs_of(call)
        fresh = [view for view in outputs if view is not None and _is_allocated(view, names)]
        for view in fresh:
            require_room(op, view, engine)
        hooks.announce_planning(op, call)
        choice = hooks.choose_at((self, engine, like), lambda: op.choose(call, engine.target))
        plan = choice.plan

        allocated = [*fresh, *plan.scratch]
        buffers = [*described, *allocated, *plan.tables]
        places = _places(op, len(names), fresh)
        results = tuple(None if view is None else places[view.buffer] for view in outputs)
        written = [place for place in results if place is not None and place < len(names)]
        steps = steps_of(op, described, fresh, plan, engine.target, written)
        tables = [
            self.from_host(np.array(data, view.dtype.numpy, order="C").reshape(view.shape), like)
            for view, data in plan.tables.items()
        ]
        memory = backend.Memory(buffers, len(names), len(fresh), len(plan.scratch))
        prepared = Prepared(
            call,
            choice,
            engine.bind(steps, memory),
            getattr(like, "device", None),
            None if kind == "cpu" else number,
            [self.recipe(view) for view in allocated],
            tables,
            [self.address(table) for table in tables],
            places[call.outputs.buffer] if isinstance(call.outputs, View) else results,
            written,
            op.saved_among(at for at, each in enumerate(described) if isinstance(each, View)),
            [place for place in op.with_gradient(results) if place in written],
            described,
        )
        self.finish(prepared)
        return prepared

    def finish(self, prepared: Prepared) -> None:  # noqa: B027 - optional
        """Add to a prepared call before other threads can see it."""

    def _describe(self, op: Operator, name: str, argument: Any) -> View | Scalar | None:
        if argument is None:
            return None
        if type(argument) in _SCALAR_DTYPES:
            return Scalar(name, _SCALAR_DTYPES[type(argument)])
        if not self.owns(argument):
            kind = f"{type(argument).__module__}.{type(argument).__name__}".removeprefix(
                "builtins."
            )
            raise TypeError(
                f"{op.name}: {name} must be a {self.name} array like the others, got {kind}"
            )
        try:
            view = self.view(name, argument)
        except TypeError as error:
            raise TypeError(f"{op.name}: {name} {error}") from None
        require_rank(op.name, view)
        return view

    def common_device(self, op: Operator, arrays: dict[str, Any]) -> tuple[str, int]:
        devices = {name: self.device(array) for name, array in arrays.items()}
        if len(set(devices.values())) > 1:
            places = ", ".join(
                f"{name} on {kind if kind == 'cpu' else f'{kind}:{number}'}"
                for name, (kind, number) in devices.items()
            )
            raise ValueError(f"{op.name}: the arrays must be on one device, got {places}")
        return next(iter(devices.values()))


def _backend(op: Operator, kind: str, number: int) -> backend.Backend:
    stand_in = hooks.host_backend()
    if kind == "cpu" and stand_in is not None:
        return stand_in
    if not op.serves(kind):
        raise op.no_kernel(kind)
    return backend.get(kind, number)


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


def find(operator: str, arguments: Sequence[Any]) -> Frontend:
    """The front end for a call's arguments."""
    if arguments and type(arguments[0]) in BY_TYPE:
        return BY_TYPE[type(arguments[0])]
    for library, class_name, module in _libraries():
        array_class = getattr(sys.modules.get(library), class_name, None)
        for argument in arguments if array_class else ():
            if isinstance(argument, array_class):  # type: ignore[arg-type]
                front: Frontend = importlib.import_module(module).FRONTEND
                if class_name != "generic":  # a NumPy scalar goes with any library's arrays
                    BY_TYPE[type(argument)] = front
                return front
    kinds = ", ".join(type(argument).__name__ for argument in arguments) or "no arguments"
    raise TypeError(f"{operator}: needs {AN_ARRAY}, got {kinds}")


def _libraries() -> Iterator[tuple[str, str, str]]:
    """Plug-ins are looked up only if need be, but NumPy's scalars go with their arrays too."""
    yield from (line for line in LIBRARIES if line[1] != "generic")
    yield from ((*kind.array, kind.module) for kind in backend.plugins().values() if kind.array)
    yield from (line for line in LIBRARIES if line[1] == "generic")


def dispatch(op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`op(*arguments, **options)`, less the half microsecond of packing them again."""
    if dynamo.is_reading():
        return dynamo.call_unread(op, "__call__", arguments, options)
    front = BY_TYPE.get(type(arguments[0])) or find(op.name, arguments)
    if op.watcher is not None:
        return op.watcher.call(front, op, arguments, options)
    return front.call(op, arguments, options)


def plain_scalar(argument: Any) -> Any:
    """NumPy's scalars and subclasses of Python's as plain numbers; anything else as it is."""
    if argument is None or type(argument) in _SCALAR_DTYPES:
        return argument
    if isinstance(argument, bool | np.bool_):
        return bool(argument)
    if isinstance(argument, numbers.Real):
        return int(argument) if isinstance(argument, numbers.Integral) else float(argument)
    return argument


def slot_value(op: Operator, integer: int) -> int:
    """An integer as it travels: in 64 bits, where those from 2^63 wrap as uint64 does."""
    if not -(1 << 63) <= integer < 1 << 64:
        raise ValueError(f"{op.name}: an integer argument must fit 64 bits, got {integer}")
    return integer - (1 << 64) if integer >= 1 << 63 else integer


def forget_calls() -> None:
    global _table_bytes
    PREPARED.clear()
    _table_bytes = 0


def remember(key: Hashable, prepared: Any, table_bytes: int = 0) -> None:
    """Starting afresh when full keeps bookkeeping off the warm path; kernels stay loaded."""
    global _table_bytes
    if len(PREPARED) >= _MOST_PREPARED or _table_bytes > _MOST_TABLE_BYTES:
        forget_calls()
    _table_bytes += table_bytes
    PREPARED[key] = prepared
