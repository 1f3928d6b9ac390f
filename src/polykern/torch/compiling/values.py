"""Lazy arrays: what a program computes, before it is decided which of them are stored.

Every value has the layout that it would have in memory, so layouts are settled as a graph is read.
Values are numbered as they are made, which is an order that they can be computed in.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, boolean, compute_dtype, f64, i64
from polykern.core.integers import Symbol
from polykern.core.views import Scalar, View
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.runtime.operators import Operator

Shape = tuple[int, ...]
Order = tuple[int, ...]


class Origin(NamedTuple):
    """The node of the graph that a value comes from."""

    place: int
    operation: str


ORIGIN: ContextVar[Origin | None] = ContextVar("origin", default=None)
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Value:
    layout: View
    operands: tuple[Value, ...] = ()
    turn: tuple[int, ...] = field(init=False, default_factory=lambda: (next(_serials),))
    origin: Origin | None = field(init=False, default_factory=ORIGIN.get)
    copies: dict[Any, Value] = field(init=False, default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @functools.cached_property
    def size(self) -> int:
        return self.layout.size

    @functools.cached_property
    def has_chosen_order(self) -> bool:
        """Whether its memory order comes from a layer, rather than from the caller's arrays."""
        return any(each.has_chosen_order for each in self.operands if each.size == self.size)


@dataclass(eq=False, repr=False)
class Input(Value):
    """An argument of the program."""


@dataclass(eq=False, repr=False)
class Blank(Value):
    """New memory, which `Write`s fill."""


@dataclass(eq=False, repr=False, kw_only=True)
class Number(Value):
    """A Python number. It reaches kernels at launch, so that layers can share them."""

    number: int | float


@dataclass(eq=False, repr=False, kw_only=True)
class Map(Value):
    """A formula of its operands, which are numbers or have its rank and broadcast to its shape."""

    formula: Formula
    linear: int = 0
    """If it is a gradient: in how many of its last operands it is linear, taken together."""
    is_opaque: bool = False
    """Whether its readers must take it as it is, and not compute it again from its operands."""


@dataclass(eq=False, repr=False, kw_only=True)
class RowMap(Map):
    """Its formula also takes means along one axis, as layer norm's does."""

    axis: int
    is_opaque: bool = True


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Value):
    """A "sum", "mean" or "variance" that keeps its axes, with size 1."""

    kind: str
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class Axes(Value):
    """Its operand's axes in another order, with or without those of size 1. Fusion sees through."""

    sources: tuple[int | None, ...]


@dataclass(eq=False, repr=False)
class Window(Value):
    """Any other view of the memory of its first operand. Further operands write that memory."""


@dataclass(eq=False, repr=False)
class Reshape(Window):
    """All the memory of an operand that has no gaps, with other axes."""


@dataclass(eq=False, repr=False, kw_only=True)
class Write(Value):
    """Stores its first operand in the memory of its second."""

    is_counted: bool = False
    """Whether autograd's version counter sees it."""


@dataclass(eq=False, repr=False, kw_only=True)
class Call(Value):
    """Something that needs its arguments in memory, and gives new arrays."""

    arguments: tuple[Value | None, ...]
    results: list[Value | None] = field(init=False, default_factory=list)
    has_chosen_order = True


@dataclass(eq=False, repr=False, kw_only=True)
class KernelCall(Call):
    op: Operator
    options: dict[str, Any]


class Socket(NamedTuple):
    """A place where a convolution's kernel can run a stage."""

    option: str
    most_arrays: int = 0
    """How many arrays of the stage's own size it may read, besides the one that it is on."""
    per_image: bool = False
    """Whether operands may differ between images, and not only between channels."""
    stores_more: bool = False
    """Whether the stage may store further arrays, of any dtype, beside the result."""


@dataclass(eq=False, repr=False, kw_only=True)
class StagedCall(KernelCall):
    """A convolution. The operands of its stages follow its arguments."""

    before: dict[int, Socket]
    """By the position of an argument."""
    after: Socket | None
    """On its last result."""


@dataclass(eq=False, repr=False, kw_only=True)
class TorchCall(Call):
    function: Callable[..., Any]
    reason: str
    """Why PyTorch does this."""


@dataclass(eq=False, repr=False)
class Result(Value):
    """An array that a call gives."""

    has_chosen_order = True


_NO_LAYOUT = View("", boolean, (), ())


def dense(dtype: DType, shape: Sequence[int], order: Order | None = None) -> View:
    return View.dense("", dtype, shape, order)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def number(given: int | float) -> Number:
    is_whole = isinstance(given, int) and abs(given) < 1 << 63
    is_taped = isinstance(given, Symbol) and is_whole == isinstance(given, int)
    held = given if is_taped else int(given) if is_whole else float(given)
    return Number(dense(i64 if is_whole else f64, ()), number=held)


@functools.lru_cache(1024)
def formula_of(function: Callable[..., Any], dtypes: tuple[DType, ...]) -> Formula:
    kinds = [Kind(dtype) for dtype in dtypes]
    return record_function(lambda elements: function(*elements), kinds, function).formula


def compute(
    function: Callable[..., Any],
    *operands: Value | float,
    dtype: DType | None = None,
    like: View | None = None,
) -> Map:
    """`function` of the operands' elements, which are bools or floats of one precision.

    The result has the shape and memory order of `like`, or else of the largest operand. Its dtype
    is `dtype`, or else that of `like`, or else the arithmetic's.
    """
    values = [each if isinstance(each, Value) else number(each) for each in operands]
    formula, layout = recorded(function, values, dtype, like)
    return mapped(formula, values, layout)


def recorded(
    function: Callable[..., Any],
    operands: Sequence[Value],
    dtype: DType | None,
    like: View | None = None,
) -> tuple[Formula, View]:
    """The formula and the layout of what `compute` gives."""
    arrays = [each for each in operands if not isinstance(each, Number)]
    dtype = dtype or (like.dtype if like else None)
    real = compute_dtype(dtype or boolean, *(each.dtype for each in arrays))
    dtypes = tuple(boolean if each.dtype is boolean else real for each in operands)
    if like is None:
        shape = [max(sizes) for sizes in zip(*(each.shape for each in arrays), strict=True)]
        leading = max(arrays, key=lambda each: (each.size, each.has_chosen_order))
        like = dense(real, shape, leading.layout.order)
    return formula_of(function, dtypes), dense(dtype or real, like.shape, like.order)


def mapped(formula: Formula, operands: Sequence[Value], layout: View) -> Map:
    """Drops the operands that the formula does not read."""
    read = formula.inputs
    if len(read) < len(operands):
        formula = formula.reading({old: new for new, old in enumerate(read)})
    made = Map(layout, tuple(operands[at] for at in read), formula=formula)
    made.has_chosen_order  # noqa: B018 - asked later, a long chain would recurse
    return made


def along_rows(function: Callable[..., Any], axis: int, *operands: Value, like: View) -> RowMap:
    """As `compute`, for a function with a `row_mean`, whatever axes it gives that."""
    made = compute(function, *operands, like=like)
    return RowMap(made.layout, made.operands, formula=made.formula, axis=axis)


def filled(layout: View, fill: float) -> Map:
    return compute(_itself, fill, like=layout)


def _itself(x: Any) -> Any:
    return x


def copied(value: Value, layout: View) -> Map:
    return mapped(Formula.identity(value.dtype), [value], layout)


def same_places(left: View, right: View) -> bool:
    """Whether two views of one shape put each element in the same place."""
    strides = zip(left.shape, left.strides, right.strides, strict=True)
    return all(size == 1 or one == other for size, one, other in strides)


def cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else arranged(value, value.layout.order, dtype)


def arranged(value: Value, order: Order | None, dtype: DType | None = None) -> Value:
    """The value with no gaps, in this memory order. A copy fuses with what it is a copy of."""
    layout = dense(dtype or value.dtype, value.shape, order)
    if layout.dtype is value.dtype and same_places(layout, value.layout):
        return value
    if isinstance(value, Reshape) and same_places(layout, value.layout):
        converted = cast(value.operands[0], layout.dtype)  # which can join the original's stage
        return Reshape(layout, (converted,))
    key = layout.dtype, layout.order
    if key not in value.copies:
        value.copies[key] = copied(value, layout)
    return value.copies[key]


def restrided(value: Value, order: Order | None, dtype: DType | None = None) -> Value:
    """`arranged`, with the strides by which a callee knows that order on axes of size 1 too."""
    value = arranged(value, order, dtype)
    strides = dense(value.dtype, value.shape, order).strides
    if strides == value.layout.strides:
        return value
    return Window(value.layout.restride(value.shape, strides), (value,))


def with_axes(value: Value, sources: Sequence[int | None]) -> Value:
    """Axis i of the result is axis `sources[i]` of the value, or a new one of size 1."""
    if list(sources) == list(range(len(value.shape))):
        return value
    shape = [1 if axis is None else value.shape[axis] for axis in sources]
    strides = [0 if axis is None else value.layout.strides[axis] for axis in sources]
    return Axes(value.layout.restride(shape, strides), (value,), sources=tuple(sources))


def reshaped(value: Value, shape: Sequence[int], order: Order | None = None) -> Value:
    """If that takes a copy, the copy has `order`, where a view can be taken of such a one."""
    if [n for n in shape if n != 1] == [n for n in value.shape if n != 1]:
        kept = (axis for axis, size in enumerate(value.shape) if size != 1)
        same = tuple(shape) == value.shape
        return value if same else with_axes(value, [None if n == 1 else next(kept) for n in shape])
    strides = _strides_for(value.layout, shape)
    if strides is None:
        strides = _strides_for(dense(value.dtype, value.shape, order), shape)
        if strides is None:
            order, strides = None, dense(value.dtype, shape).strides
        value = arranged(value, order)
    has_gaps = not same_places(value.layout, dense(value.dtype, value.shape, value.layout.order))
    return (Window if has_gaps else Reshape)(value.layout.restride(shape, strides), (value,))


def _strides_for(layout: View, shape: Sequence[int]) -> Shape | None:
    """Those with which a view has another shape, if each run of adjoining axes can be cut so."""
    runs: list[tuple[int, int]] = []  # the size and the stride of each, from the last axis back
    for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if size != 1 and runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    pending, strides = runs[::-1] or [(1, 1)], []
    (whole, unit), taken = pending.pop(), 1
    for size in reversed(shape):
        if size != 1 and taken == whole:
            (whole, unit), taken = pending.pop(), 1
        strides.append(taken * unit)
        if (taken := taken * size) > whole:
            return None
    return tuple(strides[::-1])


def reduced(kind: str, value: Value, axes: Iterable[int], dtype: DType | None = None) -> Value:
    """Its dtype is by default the arithmetic's."""
    along = tuple(sorted(axis for axis in axes if value.shape[axis] != 1))
    shape = [1 if axis in along else size for axis, size in enumerate(value.shape)]
    layout = dense(dtype or compute_dtype(value.dtype), shape, value.layout.order)
    if along and kind == "sum" and (term := _same_along(value, along)):
        count = math.prod(value.shape[axis] for axis in along)
        return compute(operator.mul, term, count, like=layout)
    if along:
        return Reduction(layout, (value,), kind=kind, axes=along)
    return filled(layout, 0.0) if kind == "variance" else copied(value, layout)


def _same_along(value: Value, axes: Sequence[int], steps: int = 3) -> Value | None:
    """The value with size 1 on these axes, if it is plain that it does not change along them."""
    if isinstance(value, Number) or all(value.shape[axis] == 1 for axis in axes):
        return value
    if not isinstance(value, Map) or value.is_opaque or not steps:
        return None
    operands = [_same_along(each, axes, steps - 1) for each in value.operands]
    if None in operands:
        return None
    shape = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
    layout = dense(value.dtype, shape, value.layout.order)
    return mapped(value.formula, list(filter(None, operands)), layout)


def seen_by(op: Operator, position: int, value: Value, layout: View) -> View | Scalar:
    """An argument as an operator's declaration sees it."""
    name = op.argument_name(position)
    if isinstance(value, Number):
        return Scalar(name, value.dtype)
    return replace(layout, buffer=name, is_new=False)


def call_kernel(
    op: Operator,
    *arguments: Value | None,
    sockets: tuple[dict[int, Socket], Socket | None] | None = None,
    **options: Any,
) -> list[Any]:
    """A value or None for each of the operator's outputs, which must all be new arrays."""
    described = [
        None if each is None else seen_by(op, at, each, each.layout)
        for at, each in enumerate(arguments)
    ]
    outputs = op.declare(*described, **options).outputs
    operands = tuple(each for each in arguments if each is not None)
    make: Any = KernelCall
    if sockets is not None:
        make = functools.partial(StagedCall, before=sockets[0], after=sockets[1])
    call = make(_NO_LAYOUT, operands, arguments=arguments, op=op, options=options)
    return _results(call, [outputs] if isinstance(outputs, View) else outputs)


def call_torch(
    function: Callable[..., Any],
    arguments: Sequence[Value | None],
    layouts: Sequence[View | None],
    reason: str,
) -> list[Any]:
    """`function` takes tensors and numbers, and gives a new tensor or a tuple of them and None.

    A size that it holds in any other way can no longer change.
    """
    _fix_sizes(function)
    operands = tuple(each for each in arguments if each is not None)
    call = TorchCall(
        _NO_LAYOUT, operands, arguments=tuple(arguments), function=function, reason=reason
    )
    return _results(call, layouts)


def _fix_sizes(held: Any) -> None:
    if isinstance(held, Symbol):
        held.fixed()
    elif isinstance(held, View):
        _fix_sizes((held.shape, held.strides, held.byte_offset))
    elif isinstance(held, functools.partial):
        _fix_sizes((held.func, held.args, *held.keywords.values()))
    elif inspect.isfunction(held):
        _fix_sizes([cell.cell_contents for cell in held.__closure__ or ()])
    elif isinstance(held, tuple | list):
        for each in held:
            _fix_sizes(each)


def _results(call: Call, layouts: Sequence[View | None]) -> list[Value | None]:
    call.results = [Result(replace(it, buffer=""), (call,)) if it else None for it in layouts]
    return call.results


def through_axes(value: Value) -> Value:
    while isinstance(value, Axes):
        value = value.operands[0]
    return value


def base_of(value: Value) -> Value:
    """The value whose memory this is."""
    while isinstance(value, Axes | Window):
        value = value.operands[0]
    return value


def reachable(targets: Iterable[Value], given: set[Value]) -> list[Value]:
    """The targets and what they need besides `given`, in an order that they can be computed in."""
    found, pending = set[Value](), list(targets)
    while pending:
        value = pending.pop()
        if value not in found and value not in given:
            found.add(value)
            pending += value.operands
    return sorted(found, key=lambda value: value.turn)
