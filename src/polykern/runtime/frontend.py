"""The protocol that adapts an array library, and the part of a first call that all share."""

from __future__ import annotations

import importlib
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polykern.core.dtypes import boolean, f64, i64
from polykern.core.views import Scalar, View, require_rank
from polykern.runtime import autotune, backend, dynamo, hooks
from polykern.runtime.calls import TABLE_BYTES_PER_ENTRY
from polykern.runtime.calls import forget_calls as forget_calls
from polykern.runtime.plans import Choice
from polykern.runtime.preparing import Declared, Described, overlap_test, plan_call
from polykern.runtime.preparing import Prepared as Prepared
from polykern.runtime.preparing import outputs_of as outputs_of
from polykern.runtime.resizing import Family, Template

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

Key = tuple[tuple[Any, ...], tuple[Any, ...]]
"""A call's kinds and its sizes."""

_SCALAR_DTYPES = {bool: boolean, int: i64, float: f64}


class Frontend(ABC):
    """Runs operators on one library's arrays.

    `call` is the whole warm path, so each library writes its own: build a key from the metadata,
    pass it to `find_or_prepare`, allocate, run.
    """

    name: str
    has_byte_strides = True
    """Whether the strides among a key's sizes count bytes, and not elements."""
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
        self,
        op: Operator,
        kinds: list[Any],
        sizes: list[Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Prepared | None:
        """The call that has this key, or None if the options must be frozen first."""
        if hooks.active:
            kinds.append(hooks.host_backend())
        key = tuple(kinds), tuple(sizes)
        try:
            prepared: Prepared | None = op.calls.get(key)
        except TypeError:
            return None
        if prepared is not None:
            return prepared
        family: Family | None = op.families.get(key[0])
        if family is not None:
            recurs = family.recurs(key[1])
            needs_tables = recurs and op.has_passing_plans
            if not needs_tables and (found := family.replayed(key[1])) is not None:
                prepared = found[0].prepared(key[1], *found[1], lasts=recurs)
                if prepared.written and not op.is_built_in:
                    prepared.clashes = overlap_test(prepared.declared.arguments, prepared.written)
                if recurs:
                    self.finish(prepared)
                    op.calls.keep(key, prepared, options.values())
                return prepared
            if op.has_passing_plans and family.keeps_changing and not recurs:
                options = options | {"passing": True}
                prepared = cast(Prepared | None, op.calls.get((key, "passing")))
        if prepared is not None:
            return prepared
        arrays = {op.argument_name(at): a for at, a in enumerate(arguments) if self.owns(a)}
        described = self.describe(op, arguments)
        self.common_device(op, arrays)
        return self.prepare(op, key, described, options, next(iter(arrays.values())))

    def prepare(
        self, op: Operator, key: Key, described: Described, options: dict[str, Any], like: Any
    ) -> Prepared:
        """Check, plan and compile a call for the device of the array `like`, and remember it."""
        kind, number = self.device(like)
        engine = _backend(op, kind, number)

        def choose(call: Any) -> Choice:
            hooks.announce_planning(op, call)
            return hooks.choose_at((self, engine, like), lambda: op.choose(call, engine.target))

        planned = plan_call(op, described, options, engine, choose)
        call, choice, steps, fresh, results, _ = planned
        given, plan = len(described), choice.plan
        written = [place for place in results if place is not None and place < given]
        tables = [self.from_host(table, like) for table in planned.tables]
        buffers = [*described, *planned.allocated, *plan.tables]
        report = getattr(call, "report", None) if getattr(call, "is_reporting", False) else None
        prepared = Prepared(
            Declared(described, call),
            call,
            choice,
            engine.bind(steps, backend.Memory(buffers, given, len(fresh), len(plan.scratch))),
            getattr(like, "device", None),
            None if kind == "cpu" else number,
            [self.recipe(view) for view in planned.allocated],
            tables,
            [self.address(table) for table in tables],
            cast(int, results[0]) if isinstance(call.outputs, View) else results,
            written,
            op.saved_among(at for at, each in enumerate(described) if isinstance(each, View)),
            [place for place in op.with_gradient(results) if place in written],
            None if report is None else fresh.index(report),
        )
        if written and not op.is_built_in:
            prepared.clashes = overlap_test(described, written)
        is_passing = op.has_passing_plans and "passing" in options
        if not is_passing:  # which gets no shortcut, and so is counted when it comes again
            self.finish(prepared)
        cost = 1 + sum(table.nbytes for table in planned.tables) // TABLE_BYTES_PER_ENTRY
        op.calls.keep((key, "passing") if is_passing else key, prepared, options.values(), cost)
        # Observers are shown each call's own plan, and a plug-in's runner may depend on `Memory`.
        if not hooks.active and kind in backend.DEVICES and not autotune.is_enabled():
            family = op.families.get(key[0]) or Family(key[1])
            template = Template(op, described, options, engine, self.recipe, self.has_byte_strides)
            family.learn(key[1], template, planned, prepared)
            op.families.keep(key[0], family, options.values(), cost)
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
