"""What an elementwise function computes with: values that promote, and record each operation."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from polykern.core.dtypes import KERNEL_DTYPES, DType, as_dtype, boolean, f32, f64, i32, i64, u64
from polykern.lang.formulas.graph import Builder, Step, computed_as
from polykern.lang.formulas.promotion import Kind, Standing, promote
from polykern.lang.symbols import Symbol
from polykern.lang.tracer import kernel_error

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_PREDICATES = frozenset({"isnan", "isinf", "isfinite"})
_LIMITS = frozenset({"minimum", "maximum", "at_least", "at_most"})
_BITWISE = {"and_": "&", "or_": "|", "xor": "^", "invert": "~", "lshift": "<<", "rshift": ">>"}
_SPOILED_BY_WRAPPING = frozenset({"floordiv", "mod", "pow", "lshift", "rshift"})
_NARROW_BITS = 16
_SHIFTER = 1.5 * 2.0**23  # adding it leaves the nearest integer in the lowest bits
_ON_BOOLS = {"add": "or_", "mul": "and_"}
_NOT_ON_BOOLS = {"sub": "-", "neg": "-", "floordiv": "//", "mod": "%", "pow": "**",
                 "lshift": "<<", "rshift": ">>"}  # fmt: skip
_GIVE_FLOATS = frozenset(
    "truediv sqrt rsqrt exp exp2 expm1 log log2 log1p tanh sigmoid erf sin cos copysign".split()  # noqa: SIM905
) | {"normal_cdf", "normal_pdf"}


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Element, *other: Any) -> Element:
        return record(self.builder, op, (*other, self) if reflected else (self, *other))

    return method


class Element(Symbol):
    """One element of an array, or a Python number. A 16-bit float is held in float32."""

    __slots__ = ("builder", "kind", "place", "precise")

    def __init__(self, builder: Builder, place: int, kind: Kind) -> None:
        self.builder, self.place, self.kind = builder, place, kind
        self.precise: int | None = None
        """The same in float64, if no array decided this dtype and a float may yet meet it."""

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    def to(self, dtype: Any) -> Element:
        """Convert as `Value.to` does. To a 16-bit float, this rounds."""
        wanted = _kernel_dtype(dtype)
        place = _source(self, wanted)
        if wanted is not self.builder.steps[place].dtype:
            place = self.builder.add(Step("convert", computed_as(wanted), (place,), wanted))
        return Element(self.builder, place, _strong(wanted, self))

    def bitcast(self, dtype: Any) -> Element:
        """The same bits as another dtype of the same size."""
        wanted = _kernel_dtype(dtype)
        if wanted.itemsize != self.dtype.itemsize or boolean in (wanted, self.dtype):
            raise kernel_error(f"cannot see {self.dtype} as {wanted}; convert with .to(dtype)")
        step = Step("bitcast", computed_as(wanted), (self.place,), (self.dtype, wanted))
        return Element(self.builder, self.builder.add(step), _strong(wanted, self))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")

    def __pos__(self) -> Element:
        return self

    def __getitem__(self, index: object) -> NoReturn:
        raise kernel_error(
            "an elementwise function sees one element of each array; slice the arrays outside it"
        )

    def __bool__(self) -> NoReturn:
        raise kernel_error(
            "an element has no truth value until the kernel runs, nor has a number passed in; "
            "write kl.where(c, a, b) for if, & | ~ for and, or, not, and kl.minimum for min, or "
            "pass a string by keyword to choose while tracing"
        )

    def __repr__(self) -> str:
        return f"<element of {self.dtype}>"


def _strong(dtype: DType, like: Element) -> Kind:
    return Kind(dtype, max(like.kind.standing, Standing.NO_AXES))


def _kernel_dtype(spec: Any) -> DType:
    try:
        if as_dtype(spec) in KERNEL_DTYPES:
            return as_dtype(spec)
    except TypeError:
        pass
    raise kernel_error(f"expected a dtype such as kl.f32 or x.dtype, got {spec!r}")


def read(builder: Builder, position: int, kind: Kind) -> Element:
    return Element(builder, builder.add(Step("input", computed_as(kind.dtype), (), position)), kind)


def as_element(builder: Builder, operand: Any) -> Element:
    if isinstance(operand, Element):
        if operand.builder is not builder:
            raise kernel_error("this element belongs to another call; pass it as an argument")
        return operand
    dtype = number_dtype(operand)
    return Element(builder, builder.constant(operand, dtype), Kind(dtype, Standing.NUMBER))


def number_dtype(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return boolean
    if isinstance(number, int | np.integer) and i64.limits[0] <= number <= u64.limits[1]:
        return i64 if number <= i64.limits[1] else u64
    if not isinstance(number, numbers.Real) and type(number).__name__ != "bfloat16":
        hint = "; pass arrays as arguments" if hasattr(number, "shape") else ""
        raise kernel_error(f"expected a number or an element, got {type(number).__name__}{hint}")
    return f64


def held_as(element: Element, dtype: DType) -> int:
    """The step that has this element in `dtype`'s arithmetic, with no rounding to 16 bits."""
    builder, dtype = element.builder, computed_as(dtype)
    step = builder.steps[element.place]
    place = _source(element, dtype)
    if builder.steps[place].dtype is dtype:
        return place
    if step.op == "constant" and element.kind.standing == Standing.NUMBER:
        return builder.constant(step.number, dtype)
    return builder.add(Step("convert", dtype, (place,), dtype))


def _source(element: Element, dtype: DType) -> int:
    gains = dtype is f64 or (dtype.is_float and not element.dtype.is_float)
    return element.precise if gains and element.precise is not None else element.place


def _with_precise(result: Element, op: str, elements: Sequence[Element]) -> Element:
    """So that where(c, 0.1, 0.2) * x keeps float64's digits, and x * 2**n takes a negative n."""
    builder = result.builder
    if result.dtype is f32:
        wanted = all(
            not each.dtype.is_float or each.precise or each.kind.standing == Standing.NUMBER
            for each in elements
        )
    else:
        wanted = result.kind == (i64, Standing.NUMBER) and op in ("add", "sub", "mul", "neg", "pow")
        wanted = wanted and (op in ("pow", "mul") or any(each.precise for each in elements))
    if wanted:
        places = [held_as(each, f64) for each in elements]
        if op == "where":
            places[0] = held_as(elements[0], boolean)
        elif op == "pow" and places[0] == builder.constant(2, f64):
            op, places = "exp2", places[1:]
        result.precise = builder.add(Step(op, f64, tuple(places)))
    return result


def _step(builder: Builder, op: str, kind: Kind, places: Sequence[int]) -> Element:
    return Element(builder, builder.add(Step(op, computed_as(kind.dtype), tuple(places))), kind)


def record(builder: Builder, op: str, operands: Sequence[Any]) -> Element:
    """Promote the operands, and add the steps for one operator or function."""
    if op == "clamp":
        value = as_element(builder, operands[0])
        for limit, bound in zip(("at_least", "at_most"), operands[1:], strict=True):
            value = value if bound is None else record(builder, limit, (value, bound))
        return value
    elements = [as_element(builder, operand) for operand in operands]
    if op == "where":
        condition, *choices = elements
        kind = promote([choice.kind for choice in choices], condition.kind.standing)
        places = [held_as(condition, boolean), *(held_as(each, kind.dtype) for each in choices)]
        return _with_precise(_step(builder, op, kind, places), op, elements)
    if op in _COMPARISONS:
        return _compare(builder, op, *elements)

    kind = promote([element.kind for element in elements])
    if op in _GIVE_FLOATS and not kind.dtype.is_float:
        kind = kind._replace(dtype=f64 if kind.standing == Standing.NUMBER else f32)
    if op == "fma" and not kind.dtype.is_float:
        return record(builder, "add", (elements[0] * elements[1], elements[2]))
    if op in _BITWISE and kind.dtype.is_float:
        given = " and ".join(str(element.dtype) for element in elements)
        raise kernel_error(
            f"{_BITWISE[op]} needs bools or integers with a common integer dtype, got {given}; "
            "put comparisons in brackets, as in (x > 0) & (y > 0), or convert with .to(dtype)"
        )
    if kind.dtype is boolean:
        if op in _NOT_ON_BOOLS:
            raise kernel_error(
                f"{_NOT_ON_BOOLS[op]} is not defined for bools; write ^ or ~, or .to(kl.i32) first"
            )
        if op == "abs":
            return elements[0]
        op = _ON_BOOLS.get(op, op)
    if op in _LIMITS and kind.dtype.is_integer:
        elements = [_saturated(element, kind.dtype) for element in elements]
    if op in ("floordiv", "mod") and _divides_in_float32(elements[0], elements[1], kind.dtype):
        return _narrow_divmod(elements[0], elements[1], kind)[op == "mod"]
    may_wrap = op in _SPOILED_BY_WRAPPING and kind.dtype.is_integer and kind.dtype.bits < 64
    if may_wrap and any(_saturated(element, kind.dtype) is not element for element in elements):
        exact = _step(builder, op, Kind(i64), [held_as(_saturated(x, i64), i64) for x in elements])
        return Element(builder, held_as(exact, kind.dtype), kind)
    places = [held_as(element, kind.dtype) for element in elements]
    if op in _PREDICATES:
        return _step(builder, op, kind._replace(dtype=boolean), places)
    return _with_precise(_step(builder, op, kind, places), op, elements)


def _divides_in_float32(top: Element, bottom: Element, dtype: DType) -> bool:
    is_constant = bottom.builder.steps[bottom.place].op == "constant"
    is_narrow = dtype.is_integer and dtype.bits <= _NARROW_BITS
    return is_narrow and not is_constant and _saturated(top, dtype) is top


def _narrow_divmod(top: Element, bottom: Element, kind: Kind) -> list[Element]:
    """As `lang.division` does in float64, but for any divisor and with twice the lanes."""
    builder, limit, is_zero = top.builder, 2.0 ** (_NARROW_BITS + 1), bottom == 0

    def unless_zero(value: Element) -> Element:
        return record(builder, "where", (is_zero, 0, value))

    reciprocal = unless_zero(1 / record(builder, "clamp", (bottom.to(f32), -limit, limit)))
    addend = unless_zero(abs(reciprocal) * 0.5 - 0.5)
    shifted = record(builder, "fma", (top.to(f32), reciprocal, addend)) + _SHIFTER
    quotient = shifted.bitcast(i32).to(kind.dtype)
    remainder = unless_zero(top.to(kind.dtype) - quotient * bottom.to(kind.dtype))
    return [Element(builder, each.place, kind) for each in (quotient, remainder)]


def _saturated(element: Element, dtype: DType) -> Element:
    """An integer limited to the range of `dtype`, or itself if it cannot be outside."""
    if element.dtype is boolean:
        return element
    builder, step = element.builder, element.builder.steps[element.place]
    least, most = (step.number,) * 2 if step.op == "constant" else element.dtype.limits
    low, high = dtype.limits
    for op, bound, passed in (("maximum", low, least < low), ("minimum", high, most > high)):
        if passed:
            limit = builder.constant(bound, element.dtype)
            element = _step(builder, op, element.kind, (element.place, limit))
    return element


def _compare(builder: Builder, op: str, *sides: Element) -> Element:
    """Integers compare exactly, even where no dtype holds both or promotion would wrap one."""
    dtype, standing = promote([side.kind for side in sides])
    truth = Kind(boolean, standing)
    if any(side.dtype.is_float for side in sides):
        # So that x == 0.1 holds for the x nearest to 0.1, as it does in NumPy and PyTorch.
        rounded = [s.to(dtype) if s.kind.standing < standing else s for s in sides]
        return _step(builder, op, truth, [held_as(side, dtype) for side in rounded])
    dtype = i64 if dtype is boolean and op in ("lt", "le") else u64 if dtype is f64 else dtype
    limited = [_saturated(side, dtype) for side in sides]
    result = _step(builder, op, truth, [held_as(side, dtype) for side in limited])
    for side, inside in zip(sides, limited, strict=True):
        if inside is not side:  # past the limit, it compares with every value as with the limit
            pair = [side.place if each is side else inside.place for each in sides]
            fits = _step(builder, "eq", truth, (side.place, inside.place))
            result = record(builder, "where", (fits, result, _step(builder, op, truth, pair)))
    return result
