"""One lane of each pure operation, as an expression in OpenCL C."""

from __future__ import annotations

from polykern import lang as kl

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>",
    "and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_CALLS = {"min": "min", "max": "max", "abs": "fabs", "sqrt": "sqrt", "fma": "fma", "neg": "-"}
_WRAPPING = ("add", "sub", "mul", "shl")

LANEWISE = frozenset({*_INFIX, *_CALLS})

# A half can only be pointed at, but these two functions convert one on every device.
HALF_CONVERSIONS = """\
float widen_half(ushort bits) { return vload_half(0, (const half *)&bits); }
ushort narrow_half(float value) { ushort bits; vstore_half_rte(value, 0, (half *)&bits); return bits; }
"""  # noqa: E501


def c_type(dtype: kl.DType) -> str:
    """16-bit floats travel as their bits."""
    named = {kl.boolean: "bool", kl.f32: "float", kl.f64: "double"}
    return named.get(dtype) or "u" * (dtype.kind != "int") + _INTEGERS[dtype.itemsize]


def stored_type(dtype: kl.DType, lanes: int = 1) -> str:
    return ("uchar" if dtype is kl.boolean else c_type(dtype)) + (str(lanes) if lanes > 1 else "")


def packed(dtype: kl.DType, lanes: list[str]) -> str:
    return f"({stored_type(dtype, len(lanes))})({', '.join(lanes)})"


def unpacked(name: str, lanes: int) -> list[str]:
    return [f"{name}.s{lane:x}" for lane in range(lanes)] if lanes > 1 else [name]


def literal(dtype: kl.DType, bits: int) -> str:
    digits = f"{bits % (1 << dtype.bits):#x}{'ul' if dtype.itemsize == 8 else 'u'}"
    if dtype in (kl.f32, kl.f64):
        return f"as_{c_type(dtype)}({digits})"
    return f"(({c_type(dtype)}){digits})"


def lanewise(op: str, dtype: kl.DType, operands: tuple[str, ...]) -> str:
    if op in _CALLS:
        return f"{_CALLS[op]}({', '.join(operands)})"
    if op in _WRAPPING and dtype.is_integer:
        # Signed overflow is undefined in C, which also promotes narrow unsigned types to int.
        wide = "ulong" if dtype.itemsize == 8 else "uint"
        operands = tuple(f"({wide}){operand}" for operand in operands)
    return f" {_INFIX[op]} ".join(operands)


def conversion(source: kl.DType, wanted: kl.DType, value: str) -> str:
    """The language itself rounds to bfloat16, since the target lacks that feature."""
    if source is kl.bf16:
        return f"as_float((uint){value} << 16)"
    if source is kl.f16:
        return f"widen_half({value})"
    return f"narrow_half({value})" if wanted is kl.f16 else f"({c_type(wanted)}){value}"
