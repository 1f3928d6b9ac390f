"""Every IR operation and its typing rule. Nothing outside this table is legal.

The operations are raw: integer division by zero, a shift by the width or more, and converting
an out-of-range float are undefined. The language guards them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polykern.core.dtypes import (
    INTEGERS,
    KERNEL_DTYPES,
    DType,
    bf16,
    boolean,
    f32,
    f64,
    i32,
    i64,
    u32,
)
from polykern.core.errors import KernelError
from polykern.ir.nodes import Access, Type

MAX_LANES = 256
NOTHING = Type(boolean, 0)
"""The type of an operation that yields no value."""

Types = Sequence[Type]
Rule = Callable[[Types, Any], Type]

_BOOL = Type(boolean)
_INDICES = (Type(i32), Type(i64))
_REALS = frozenset({f32, f64})
_INTEGERS = frozenset(INTEGERS)
_NUMBERS = _REALS | _INTEGERS
_BITS = _INTEGERS | {boolean}
_ANY = frozenset(KERNEL_DTYPES)


@dataclass(frozen=True)
class Operation:
    rule: Rule
    pure: bool = True
    """Whether equal operands always give an equal result, with no other effect."""
    regions: int = 0
    model: str | None = None
    """The one execution model that has this operation, if both do not."""
    feature: str | None = None
    """What a target must list in `Target.features` to have it. CPUs have all the shared ones."""


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise KernelError(rule)


def _same(count: int, allowed: frozenset[DType]) -> Rule:
    def rule(types: Types, attr: Any) -> Type:
        first = types[0]
        _require(len(types) == count == types.count(first), f"needs {count} operands of one type")
        if first.dtype not in allowed or first.holder != "value":
            hint = "; compute in float32, with .to(kl.f32)" if first.dtype.is_half else ""
            raise KernelError(f"is not defined for {first}{hint}")
        return first

    return rule


def _comparison(allowed: frozenset[DType]) -> Rule:
    operands = _same(2, allowed)
    return lambda types, attr: Type(boolean, operands(types, attr).lanes)


def _declared(types: Types, declared: Type) -> Type:
    _require(declared.dtype in _ANY, f"cannot hold {declared.dtype}; reinterpret the view")
    _require(1 <= declared.lanes <= MAX_LANES, f"takes 1 to {MAX_LANES} lanes")
    return declared


def _first_attribute(types: Types, attr: tuple[Type, Any]) -> Type:
    return _declared(types, attr[0])


def _values(types: Types) -> Type:
    _require(all(t.holder == "value" and t.lanes for t in types), "needs values")
    return types[0]


def _select(types: Types, attr: None) -> Type:
    condition, chosen = types[0], _same(2, _ANY)(types[1:], attr)
    _require(condition in (_BOOL, Type(boolean, chosen.lanes)), "needs a bool condition")
    return chosen


def _convert(types: Types, dtype: DType) -> Type:
    source = _values(types)
    pair = {source.dtype, dtype}
    _require(len(pair) == 2 and pair <= _ANY and dtype is not boolean, "needs another number type")
    _require(f32 in pair or not any(d.is_half for d in pair), "takes 16-bit floats via float32")
    return Type(dtype, source.lanes)


def _bitcast(types: Types, dtype: DType) -> Type:
    source = _values(types)
    lanes, rest = divmod(source.lanes * source.dtype.itemsize, dtype.itemsize)
    _require(rest == 0 and boolean not in (source.dtype, dtype), "must keep the number of bits")
    return _declared(types, Type(dtype, lanes))


def _pick(types: Types, lanes: tuple[int, ...]) -> Type:
    source = _same(len(types), _ANY)(types, None)
    _require(len(types) <= 2, "takes one or two vectors")
    _require(all(0 <= lane < len(types) * source.lanes for lane in lanes), "names a missing lane")
    return _declared(types, Type(source.dtype, len(lanes)))


def _vector(types: Types, attr: None) -> Type:
    element = _same(len(types), _ANY)(types, None)
    _require(element.lanes == 1 < len(types), "needs two or more scalars")
    return _declared(types, Type(element.dtype, len(types)))


def _pointee(pointer: Type) -> DType:
    _require(pointer.holder in ("global", "local"), "needs a pointer")
    return pointer.dtype


def _offset(types: Types, attr: None) -> Type:
    _pointee(types[0])
    _require(len(types) == 2 and types[1] in _INDICES, "needs a scalar int32 or int64 index")
    return types[0]


def _pointer(types: Types, dtype: DType) -> Type:
    _require(list(types) == [Type(i64)] * 3, "needs an int64 address and two int64 bounds")
    return _declared(types, Type(dtype, 1, "global"))


def _accessed(pointer: Type, guards: Types, access: Access) -> Type:
    _require(len(guards) == access.masked + access.counted <= 1, "takes one mask or one count")
    _require(not access.masked or guards[0] == _BOOL, "needs one bool as its mask")
    _require(not access.counted or guards[0] in _INDICES, "needs an index as its count")
    return _declared(guards, Type(_pointee(pointer), access.lanes))


def _store(types: Types, access: Access) -> Type:
    wanted = _accessed(types[0], types[2:], access)
    _require(types[1] == wanted, f"needs {wanted}; convert with .to(array.dtype)")
    return NOTHING


def _prefetch(types: Types, attr: None) -> Type:
    _pointee(types[0])
    return NOTHING


def _move(types: Types, attr: None) -> Type:
    _require(_pointee(types[0]) is _pointee(types[1]), "needs two arrays of one dtype")
    _require(list(types[2:]) == [Type(i64)], "needs an int64 count")
    return NOTHING


def _settle(types: Types, attr: None) -> Type:
    _same(1, _ANY)(types, attr)
    return NOTHING


def _atomic(types: Types, kind: str) -> Type:
    dtype = _pointee(types[0])
    _require(kind in ("add", "min", "max"), "is one of add, min and max")
    _require(dtype.is_integer and dtype.itemsize >= 4, "takes 32- and 64-bit integers only")
    _require(list(types[1:]) == [Type(dtype)], f"needs one {dtype}")
    return types[1]


def _get(types: Types, attr: None) -> Type:
    _require(types[0].holder == "variable", "needs a variable")
    return Type(types[0].dtype, types[0].lanes)


def _set(types: Types, attr: None) -> Type:
    _require(types[1] == _get(types, attr), "must keep the variable's type")
    return NOTHING


def _loop(types: Types, attr: None) -> Type:
    _require(types[0] in _INDICES, "needs scalar int32 or int64 bounds")
    return _same(3, _INTEGERS)(types, attr)


def _condition(types: Types, attr: None) -> Type:
    _require(list(types) == [_BOOL], "needs one scalar bool; for vectors use kl.where")
    return NOTHING


def _exchange(types: Types, attr: None) -> Type:
    value = _values(types)
    _require(value.lanes == 1 and value.dtype.itemsize == 4, "moves one 32-bit value")
    _require(list(types[1:]) == [Type(i32)], "needs an int32 lane")
    return value


def _load_matrices(types: Types, attr: tuple[int, bool]) -> Type:
    dtype = _pointee(types[0])
    _require(types[0].holder == "local" and dtype.itemsize == 2, "needs a 16-bit local array")
    _require(attr[0] in (1, 2, 4), "loads 1, 2 or 4 blocks")
    return Type(dtype, 2 * attr[0])


def _transpose(types: Types, attr: None) -> Type:
    _require(list(types) == [Type(u32)], "takes one word of two 16-bit elements")
    return types[0]


def _mma(types: Types, attr: None) -> Type:
    left = _values(types)
    _require(left.dtype.is_half and left.lanes in (4, 8), "needs 4 or 8 16-bit floats on the left")
    rest = [Type(left.dtype, left.lanes // 2), Type(f32, 4)]
    _require(list(types[1:]) == rest, f"needs {rest[0]} on the right, and {rest[1]} to add")
    return rest[1]


def _dot_pairs(types: Types, attr: None) -> Type:
    wanted = [Type(bf16, 32), Type(bf16, 32), Type(f32, 16)]
    _require(list(types) == wanted, f"needs two of {wanted[0]}, and {wanted[2]} to add")
    return wanted[2]


def _warpgroup_mma(types: Types, attr: None) -> Type:
    right, left, addend = types[0], _values(types[1:]), types[2]
    _require(left.dtype.is_half and left.lanes % 8 == 0, "needs 16-bit floats in eights")
    _require(right == Type(left.dtype, 1, "local"), f"needs a local array of {left.dtype}")
    is_whole = addend.dtype is f32 and addend.lanes in range(4, 129, 4)
    _require(is_whole, "adds to float32 in fours, up to 128")
    return addend


def _copy(types: Types, lanes: int) -> Type:
    dtype = _pointee(types[0])
    ends = [Type(dtype, 1, "local"), Type(dtype, 1, "global")]
    _require(list(types[:2]) == ends, "goes to a local array from an argument of its dtype")
    _require(list(types[2:]) in ([], [_BOOL]), "needs one bool as its mask")
    _require(lanes * dtype.itemsize in (4, 8, 16), "moves 4, 8 or 16 bytes")
    return NOTHING


def _wait(types: Types, pending: int) -> Type:
    _require(isinstance(pending, int) and pending >= 0, "needs a compile-time count of groups")
    return NOTHING


def _statement(types: Types, attr: None) -> Type:
    return NOTHING


OPERATIONS: dict[str, Operation] = {
    # attr (type, value): an int, a float's bit pattern, or a tuple of those
    "const": Operation(_first_attribute),
    # attr (type, slot)
    "param": Operation(_first_attribute),
    **{name: Operation(_same(2, _NUMBERS)) for name in ("add", "sub", "mul", "div")},
    # Integer div and rem truncate. shr is arithmetic for signed types.
    **{name: Operation(_same(2, _INTEGERS)) for name in ("rem", "shl", "shr", "min", "max")},
    **{name: Operation(_same(2, _BITS)) for name in ("and", "or", "xor")},
    **{name: Operation(_same(1, _REALS)) for name in ("neg", "abs", "sqrt")},
    # The hardware's, within 2 ulp. Subnormal operands and results count as zero.
    **{
        name: Operation(_same(1, frozenset({f32})), model="simt", feature="approximations")
        for name in ("approximate_exp2", "approximate_reciprocal")
    },
    "fma": Operation(_same(3, _REALS)),
    "dot_pairs": Operation(_dot_pairs, model="simd", feature="bfloat16"),
    **{name: Operation(_comparison(_NUMBERS)) for name in ("lt", "le")},
    **{name: Operation(_comparison(_NUMBERS | _BITS)) for name in ("eq", "ne")},
    "select": Operation(_select),
    "convert": Operation(_convert),
    "bitcast": Operation(_bitcast),
    # attr: for each lane of the result, a lane of the operands laid end to end
    "pick": Operation(_pick),
    "vector": Operation(_vector),
    # attr (pointer type, elements)
    "local": Operation(_first_attribute, pure=False),
    # operands: an address, and the lowest and one past the highest offset that may be read
    "pointer": Operation(_pointer),
    "offset": Operation(_offset),
    # Lanes that a mask or count leaves out are not touched, and load as zero.
    "load": Operation(lambda types, access: _accessed(types[0], types[1:], access), pure=False),
    "store": Operation(_store, pure=False),
    # operands: where to, where from, and a count of elements that is not negative
    "move": Operation(_move, pure=False, model="simd", feature="moves"),
    "prefetch": Operation(_prefetch, pure=False, feature="prefetch"),
    # keeps the computation of its operand ahead of later instructions
    "settle": Operation(_settle, pure=False, model="simd"),
    "atomic": Operation(_atomic, pure=False),
    "variable": Operation(lambda types, _: _values(types)._replace(holder="variable"), pure=False),
    "get": Operation(_get, pure=False),
    "set": Operation(_set, pure=False),
    # operands start, stop and a positive step; its value is the counter, inside its region
    "loop": Operation(_loop, pure=False, regions=1),
    # runs its region until a "leave_unless" directly inside it fails
    "repeat": Operation(_statement, pure=False, regions=1),
    "leave_unless": Operation(_condition, pure=False),
    "if": Operation(_condition, pure=False, regions=2),
    "task_id": Operation(_declared),
    "thread_id": Operation(_declared, model="simt"),
    "barrier": Operation(_statement, pure=False, model="simt"),
    "exchange": Operation(_exchange, pure=False, model="simt"),
    # attr (8x8 blocks, whether each is transposed)
    "load_matrices": Operation(_load_matrices, pure=False, model="simt", feature="matrices"),
    "transpose": Operation(_transpose, pure=False, model="simt", feature="matrices"),
    "mma": Operation(_mma, pure=False, model="simt", feature="matrices"),
    # operands: the right factor's address, the left factor, and the addend
    "warpgroup_mma": Operation(_warpgroup_mma, pure=False, model="simt", feature="warpgroups"),
    # operands: where to, where from, and perhaps a mask that writes zeros if false; attr: lanes
    "copy": Operation(_copy, pure=False, model="simt", feature="copies"),
    # the same, through the first-level cache at any size
    "cached_copy": Operation(_copy, pure=False, model="simt", feature="copies"),
    "commit_copies": Operation(_statement, pure=False, model="simt", feature="copies"),
    # attr: how many of the latest groups may stay in flight
    "wait_for_copies": Operation(_wait, pure=False, model="simt", feature="copies"),
}


@functools.lru_cache(1 << 14, typed=True)
def result_type(op: str, types: tuple[Type, ...], attr: Any, model: str) -> Type:
    """The type that an operation yields, or a KernelError saying which rule it breaks."""
    try:
        operation = OPERATIONS.get(op)
        if operation is None:
            raise KernelError("is not an operation")
        if operation.model not in (None, model):
            raise KernelError(f"exists only in {operation.model} kernels")
        return operation.rule(types, attr)
    except (KernelError, IndexError) as error:
        rule = "lacks an operand" if isinstance(error, IndexError) else error
        raise KernelError(f"{op}({', '.join(map(str, types))}) {rule}") from None
