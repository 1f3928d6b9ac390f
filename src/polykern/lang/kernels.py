"""Turns a Python function and its arguments into IR, once for each specialisation."""

from __future__ import annotations

import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern.core import dtypes
from polykern.core.dtypes import DType, boolean, f64, i32, i64, u8
from polykern.core.errors import KernelError
from polykern.core.integers import Symbol
from polykern.core.recent import recent_slots
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.ir.nodes import Function, Node, Type
from polykern.lang.memory import Array
from polykern.lang.pickling import Definition
from polykern.lang.tracer import Tracer, definition_line, is_tracing, kernel_error, trace
from polykern.lang.values import Value
from polykern.lang.watching import Watch, is_own_module, watch

# GPUs index in 32 bits below this, which leaves room for tiles that overhang an array.
NARROW_INDEX_LIMIT = 1 << 30

MOST_SPECIALISATIONS = 256
"""How many traces of one kernel are kept."""

ON_REDEFINITION: list[Callable[[], None]] = []
"""Called when a kernel takes an earlier one's name, as when a notebook's cell is run again."""


class CompileTime:
    """Marks a hashable value that stays as it is among a kernel's positional arguments."""


class Traced(NamedTuple):
    """A function, and what fills its parameters: first the call's own values, then numbers."""

    function: Function
    operands: list[View | Scalar]
    numbers: list[int | float]


class Kernel(Definition):
    """A function in the kernel language. Calling it binds arguments, for a `Launch`.

    Positional arguments are run-time values: views, scalars, Python numbers, None, or tuples of
    those. An int arrives as an index and a float as float64, unless its parameter is annotated
    with a dtype. Keyword arguments are compile-time: hashable, and passed as they are.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        functools.update_wrapper(self, body)
        self.name: str = body.__name__
        self._body = body
        self._declared = [_annotated_dtype(p) for p in inspect.signature(body).parameters.values()]
        self._functions = recent_slots(MOST_SPECIALISATIONS)
        self._watches: weakref.WeakKeyDictionary[Function, Watch] = weakref.WeakKeyDictionary()
        """What a user's kernel read as it was traced."""

    def __call__(self, *arguments: Any, **constants: Hashable) -> BoundKernel:
        if is_tracing():
            raise kernel_error(
                f"a kernel cannot call the kernel {self.name}; take @kl.kernel off a function "
                "that kernels share"
            )
        for name, value in constants.items():
            if isinstance(value, Symbol):
                constants[name] = value.fixed()
            if not isinstance(value, Hashable) or isinstance(value, Scalar):
                raise kernel_error(
                    f"{self.name}'s keyword {name} is compile-time, so cannot be {value!r}; write "
                    "a tuple for a list, and pass run-time values by position"
                )
        if any(hasattr(argument, "__dlpack__") for argument in arguments):
            raise kernel_error(
                f"{self.name} takes views, not arrays; launch it from a planner of a pk.operator, "
                "and call that with the arrays"
            )
        return BoundKernel(self, arguments, constants)

    def __getstate__(self) -> dict[str, Any]:
        return {"body": self._body}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Kernel.__init__(self, state["body"])

    def _trace(self, bound: BoundKernel, target: Target, threads: int, tasks: int) -> Traced:
        leaves = list(_leaves(bound.arguments))
        operands = [leaf for leaf in leaves if isinstance(leaf, View | Scalar)]
        fixed = [number for leaf in leaves for number in _run_time_numbers(leaf)]
        index = i32 if target.model == "simt" and _is_narrow([tasks * threads, *leaves]) else i64
        constants = tuple((name, type(value), value) for name, value in bound.constants.items())
        key = (target, threads, index, _signature(bound.arguments), constants)
        slot = self._functions(key)
        function = slot[0] if slot else None
        seen = function and self._watches.get(function)
        if function is None or (seen and not seen.holds(self._body, *bound.constants.values())):
            tracer = Tracer(self.name, target, threads, index)
            function = trace(lambda: self._record(tracer, bound, operands), tracer)
            if not is_own_module(self.__module__):
                self._watches[function] = watch(self._body, bound.constants)
            slot[:] = [function]
        return Traced(function, operands, fixed)

    def _record(
        self, tracer: Tracer, bound: BoundKernel, operands: list[View | Scalar]
    ) -> Function:
        params = iter([tracer.param(_operand_type(operand)) for operand in operands])
        declared = [*self._declared, *[None] * len(bound.arguments)]
        arguments = [
            _receive(argument, dtype, params, tracer)
            for argument, dtype in zip(bound.arguments, declared, strict=False)
        ]
        if self._body(*arguments, **bound.constants) is not None:
            raise KernelError(
                f"{definition_line(self._body)}: {self.name} returns a value; store results "
                "in an array"
            )
        tracer.require_closed()
        return tracer.function


@dataclass(frozen=True)
class BoundKernel:
    kernel: Kernel
    arguments: tuple[Any, ...]
    constants: dict[str, Hashable]

    def trace(self, target: Target, threads: int, tasks: int) -> Traced:
        return self.kernel._trace(self, target, threads, tasks)


def kernel(body: Callable[..., None]) -> Kernel:
    """Mark a function as a kernel. It runs once, in Python, for each specialisation."""
    if isinstance(getattr(body, "__globals__", {}).get(body.__name__), Kernel):
        for listener in ON_REDEFINITION:
            listener()
    return Kernel(body)


def _annotated_dtype(parameter: inspect.Parameter) -> DType | None:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = getattr(dtypes, annotation.rpartition(".")[2], None)
    return annotation if isinstance(annotation, DType) else None


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _leaves(item)
    elif isinstance(argument, View | Scalar | numbers.Real):
        yield argument
    elif argument is not None and not isinstance(argument, CompileTime):
        raise KernelError(
            f"a kernel's positional arguments are views and numbers, got {argument!r}; "
            "pass compile-time values by keyword"
        )


def _layout(view: View) -> list[int | None]:
    """The sizes and then the strides: each a compile-time constant, or None."""
    sizes = [n if axis in view.pinned_sizes else None for axis, n in enumerate(view.shape)]
    strides = [s if axis in view.pinned_strides else None for axis, s in enumerate(view.strides)]
    if view.ndim and view.is_dense(-1):
        strides[-1] = 1
    return sizes + strides


def _run_time_numbers(leaf: Any) -> list[int | float]:
    if isinstance(leaf, View):
        pairs = zip(leaf.shape + leaf.strides, _layout(leaf), strict=True)
        return [
            leaf.byte_offset // leaf.dtype.itemsize,
            *(n for n, known in pairs if known is None),
        ]
    if isinstance(leaf, Scalar):
        return []
    if isinstance(leaf, Symbol):
        return [leaf]  # type: ignore[list-item]
    return [int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)]


def _is_narrow(leaves: list[Any]) -> bool:
    reaches: list[Any] = [leaf for leaf in leaves if isinstance(leaf, numbers.Integral)]
    for view in (leaf for leaf in leaves if isinstance(leaf, View)):
        low, high = view.extent
        reaches += view.size, high - low, *view.shape
    return all(-NARROW_INDEX_LIMIT < reach < NARROW_INDEX_LIMIT for reach in reaches)


def _signature(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return type(argument), *map(_signature, argument)
    if isinstance(argument, View):
        return argument.dtype, argument.vector, *_layout(argument)
    if isinstance(argument, CompileTime):
        return argument
    return argument.dtype if isinstance(argument, Scalar) else argument.__class__


def _operand_type(operand: View | Scalar) -> Type:
    if isinstance(operand, View):
        return Type(operand.dtype, 1, "global")
    return Type(u8 if operand.dtype is boolean else operand.dtype)


def _receive(argument: Any, dtype: DType | None, params: Iterator[Node], tracer: Tracer) -> Any:
    """The traced counterpart of an argument, taking parameters in `_run_time_numbers`' order."""
    if argument is None or isinstance(argument, CompileTime):
        return argument
    if isinstance(argument, tuple | list):
        items = [_receive(item, dtype, params, tracer) for item in argument]
        return argument._make(items) if hasattr(argument, "_make") else tuple(items)
    if isinstance(argument, View):
        pointer = tracer.emit("offset", next(params), tracer.param(Type(i64)))
        layout = tuple(
            Value(tracer.param(Type(tracer.index))) if known is None else known
            for known in _layout(argument)
        )
        return Array(pointer, layout[: argument.ndim], layout[argument.ndim :], argument.vector)
    if isinstance(argument, Scalar):
        return Value(next(params)).to(dtype or argument.dtype)
    natural = tracer.index if isinstance(argument, numbers.Integral) else f64
    value = Value(tracer.param(Type(natural)))
    return value.to(dtype or (boolean if isinstance(argument, bool) else natural))
