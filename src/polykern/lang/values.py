"""Traced scalars and vectors, and Python's operators on them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from polykern.core.dtypes import DType, boolean, f32, unsigned
from polykern.ir.nodes import Node, Type
from polykern.ir.operations import MAX_LANES
from polykern.lang.symbols import Holder, Symbol
from polykern.lang.tracer import current, kernel_error

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | bool | int | float"
Index: TypeAlias = "Value | int"
Condition: TypeAlias = "Value | bool"

# Constants that leave the other operand of an integer operation as it is, on the right.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0, "or": 0, "xor": 0}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
# Enough to be refused, where listing all the lanes that were asked for could fill the memory.
_TOO_MANY_LANES = MAX_LANES + 1
_node_of = operator.attrgetter("node")


class Value(Symbol):
    """A scalar or a vector that is known only when the kernel runs.

    Both sides of an operator have one dtype. Python numbers take the other side's, and a scalar
    is repeated to match a vector.
    """

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.type.dtype

    @property
    def lanes(self) -> int:
        return self.node.type.lanes

    def to(self, dtype: DType, *, saturate: bool = True) -> Value:
        """Convert, rounding floats once to nearest even.

        Integers wrap. A float becomes an integer by truncation, limited to the integer's range,
        with NaN giving 0; `saturate=False` skips that for values known to be in range.
        """
        from polykern.lang.conversions import convert  # it is written in Values

        return convert(self, dtype, saturate)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another dtype. The number of lanes changes with the size."""
        return self if dtype is self.dtype else apply("bitcast", self, attr=dtype)

    def pick(self, lanes: Sequence[int]) -> Value:
        """A vector of the given lanes of this one."""
        lanes = tuple(map(operator.index, lanes))
        return self if lanes == tuple(range(self.lanes)) else apply("pick", self, attr=lanes)

    def __getitem__(self, lanes: int | slice) -> Value:
        chosen = range(self.lanes)[lanes]
        return self.pick([chosen] if isinstance(chosen, int) else chosen)

    def __add__(self, other: Operand) -> Value:
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _true_divide(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _true_divide(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _floor_divide(self, other)[0]

    def __rfloordiv__(self, other: Operand) -> Value:
        return _floor_divide(other, self)[0]

    def __mod__(self, other: Operand) -> Value:
        return _floor_divide(self, other)[1]

    def __rmod__(self, other: Operand) -> Value:
        return _floor_divide(other, self)[1]

    def __pow__(self, other: Operand) -> Value:
        from polykern.lang.powers import pow  # it is written in Values

        return pow(self, other)

    def __rpow__(self, other: Number) -> Value:
        return constant(other, self.dtype) ** self

    def __and__(self, other: Operand) -> Value:
        return binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return binary("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Value:
        return _shift("shl", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return _shift("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return _shift("shr", self, other)

    def __rrshift__(self, other: Operand) -> Value:
        return _shift("shr", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return apply("abs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def __invert__(self) -> Value:
        if self.dtype is boolean:
            return self ^ True
        return self ^ (self.dtype.limits[1] if self.dtype.kind == "uint" else -1)

    def __lt__(self, other: Operand) -> Value:
        return binary("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return binary("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return binary("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return binary("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return binary("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return binary("ne", self, other)

    def __bool__(self) -> NoReturn:
        raise kernel_error(
            "a traced value has no truth value until the kernel runs; write kl.where(c, a, b) or "
            "`with kl.when(c):` for if, & | ~ for and, or, not, and kl.minimum for min"
        )

    def __repr__(self) -> str:
        return f"<traced {self.node.type}>"


def apply(op: str, *operands: Value, attr: Any = None) -> Value:
    """Emit one raw IR operation."""
    return Value(current().emit(op, *map(_node_of, operands), attr=attr))


def _encode(number: Number, dtype: DType) -> int:
    if type(number) is int and dtype.is_integer:  # the usual case, without the slow checks
        low, high = dtype.limits
        if low <= number <= high:
            return number
    if not isinstance(number, numbers.Real | np.bool_):
        current()  # outside a kernel, this has the better advice
        if isinstance(number, Holder):
            number.refuse()
        raise kernel_error(f"expected a number or a traced value, got {number!r}")
    if dtype.is_float:
        return dtype.bit_pattern(float(number))
    low, high = (0, 1) if dtype is boolean else dtype.limits
    if not isinstance(number, numbers.Integral | np.bool_) or not low <= int(number) <= high:
        raise kernel_error(f"{number!r} is not a value of {dtype}; convert with .to(dtype) first")
    return int(number)


def constant(number: Number | Sequence[Number], dtype: DType, lanes: int = 1) -> Value:
    """A number in every lane, or one number for each lane."""
    if isinstance(number, list | tuple | range):
        encoded = tuple(_encode(each, dtype) for each in number[:_TOO_MANY_LANES])
        lanes, bits = len(encoded), encoded[0] if len(set(encoded)) == 1 else encoded
        return apply("const", attr=(Type(dtype, lanes), bits))
    return apply("const", attr=(Type(dtype, lanes), _encode(number, dtype)))  # type: ignore[arg-type]


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    """A traced value as it is; a Python number as `dtype`, or as bool, an index or float32."""
    if isinstance(operand, Value):
        return operand
    if dtype is None:
        dtype = current().index if isinstance(operand, numbers.Integral) else f32
        dtype = boolean if isinstance(operand, bool) else dtype
    return constant(operand, dtype)


def splat(value: Value, lanes: int) -> Value:
    """A scalar in every lane of a vector."""
    if value.lanes == lanes:
        return value
    if value.lanes != 1:
        raise kernel_error(f"a vector of {value.lanes} lanes does not match one of {lanes}")
    return value.pick([0] * min(lanes, _TOO_MANY_LANES))


def unify(*operands: Operand) -> list[Value]:
    """The operands as values of one type."""
    traced = [operand for operand in operands if isinstance(operand, Value)]
    if len(traced) == len(operands) and len({value.node.type for value in traced}) == 1:
        return traced
    if not traced:
        traced = [as_value(next((o for o in operands if isinstance(o, float)), operands[0]))]
    dtype, lanes = traced[0].dtype, max(value.lanes for value in traced)
    for value in traced:
        if value.dtype is not dtype:
            raise kernel_error(f"{dtype} meets {value.dtype}; convert one side with .to(dtype)")
    return [
        splat(operand, lanes) if isinstance(operand, Value) else constant(operand, dtype, lanes)
        for operand in operands
    ]


def binary(op: str, left: Operand, right: Operand) -> Value:
    if op in _COMMUTATIVE and not isinstance(left, Value):
        left, right = right, left
    if isinstance(left, Value):  # the usual cases, which are most of a trace's time
        dtype, lanes, _ = declared = left.node.type
        if isinstance(right, int) and not dtype.is_float:
            if right == (True if op == "and" and dtype is boolean else _NEUTRAL.get(op)):
                return left
            right = constant(right, dtype, lanes)
        if isinstance(right, Value) and right.node.type == declared:
            return Value(current().emit(op, left.node, right.node))
    return apply(op, *unify(left, right))


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = unify(chosen, otherwise)
    lanes = max(condition.lanes, first.lanes)
    return apply("select", condition, splat(first, lanes), splat(second, lanes))


def _true_divide(dividend: Operand, divisor: Operand) -> Value:
    top, bottom = unify(dividend, divisor)
    if not top.dtype.is_float:
        raise kernel_error(f"/ is for floats, not {top.dtype}; write // or convert with .to(dtype)")
    return apply("div", top, bottom)


def _floor_divide(dividend: Operand, divisor: Operand) -> tuple[Value, Value]:
    """Python's divmod, except that a zero divisor gives (0, 0) and the least integer wraps."""
    top, bottom = unify(dividend, divisor)
    if top.dtype.is_float:
        from polykern.lang.rounding import float_divmod  # it is written in Values

        return float_divmod(top, bottom)
    if not top.dtype.is_integer:
        raise kernel_error(f"// and % are for numbers, not {top.dtype}; convert with .to(dtype)")
    known_positive = isinstance(divisor, int) and divisor > 0
    if isinstance(divisor, int) and known_positive and divisor.bit_count() == 1:
        return top >> (divisor.bit_length() - 1), top & (divisor - 1)
    if isinstance(divisor, Value) and top.lanes > 1 and current().target.model == "simd":
        from polykern.lang.division import by_reciprocal  # it is written in Values

        return by_reciprocal(top, divisor, lambda: _divide_lanes(top, bottom, False))
    return _divide_lanes(top, bottom, known_positive)


def _divide_lanes(top: Value, bottom: Value, known_positive: bool) -> tuple[Value, Value]:
    is_signed = top.dtype.kind == "int"
    safe = bottom
    if not known_positive:
        safe = select((bottom == 0) | (is_signed and bottom == -1), 1, bottom)
    quotient, remainder = apply("div", top, safe), apply("rem", top, safe)
    if is_signed:
        rounded_up = (remainder != 0) & ((remainder ^ bottom) < 0)
        quotient = select(rounded_up, quotient - 1, quotient)
        remainder = select(rounded_up, remainder + bottom, remainder)
        if not known_positive:
            quotient = select(bottom == -1, -top, quotient)
    return (quotient if known_positive else select(bottom == 0, 0, quotient)), remainder


def _shift(op: str, shifted: Operand, amount: Operand) -> Value:
    """A shift by a negative amount, or by the width or more, shifts every bit out."""
    value, count = unify(shifted, amount)
    bits = value.dtype.bits
    if not value.dtype.is_integer:
        raise kernel_error(f"shifts are for integers, not {value.dtype}")
    if isinstance(amount, int) and 0 <= amount < bits:
        return binary(op, value, amount)
    in_range = count.bitcast(unsigned(value.dtype.itemsize)) < bits
    result = apply(op, value, select(in_range, count, bits - 1))
    return result if op == "shr" and value.dtype.kind == "int" else select(in_range, result, 0)
