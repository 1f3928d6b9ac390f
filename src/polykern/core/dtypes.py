"""Element types, independent of any array library."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex", "opaque"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, so compare with `is` or `==`."""

    name: str
    kind: Kind
    itemsize: int

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_half(self) -> bool:
        """Whether this is a 16-bit float, which kernels store but never compute in."""
        return self.kind == "float" and self.itemsize == 2

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is not bf16:
            return np.dtype(self.name)
        import ml_dtypes  # takes up to a second, and only NumPy's bfloat16 arrays need it

        native: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return native

    def bit_pattern(self, number: float) -> int:
        """The bits of the value of this float type that is nearest to `number`."""
        if self is bf16:
            if math.isfinite(number) and number:
                unit = 2.0 ** (max(math.frexp(number)[1], -125) - 8)
                number = math.copysign(round(number / unit) * unit, number)
            return f32.bit_pattern(number) >> 16
        if self is f32 and 0 < abs(number) < 2.0**-126:  # which this thread may flush to zero
            return (number < 0) << 31 | round(abs(number) * 2.0**149)
        with np.errstate(over="ignore"):
            return int(np.array(number).astype(self.numpy).view(f"u{self.itemsize}"))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return intern_dtype, (self.name, self.kind, self.itemsize)


_BY_NAME: dict[str, DType] = {}


def intern_dtype(name: str, kind: Kind, itemsize: int) -> DType:
    """The one dtype of this name. Kind "opaque" is for data that kernels only move."""
    return _BY_NAME.setdefault(name, DType(name, kind, itemsize))


boolean = intern_dtype("bool", "bool", 1)
i8, i16, i32, i64 = (intern_dtype(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
u8, u16, u32, u64 = (intern_dtype(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
f16, f32, f64 = (intern_dtype(f"float{8 * size}", "float", size) for size in (2, 4, 8))
bf16 = intern_dtype("bfloat16", "float", 2)
c64, c128 = (intern_dtype(f"complex{8 * size}", "complex", size) for size in (8, 16))

FLOATS = (f16, bf16, f32, f64)
INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)
KERNEL_DTYPES = (boolean, *INTEGERS, *FLOATS)


def plain_dtype(name: str) -> DType | None:
    """The dtype that NumPy and PyTorch both know by this name, if polykern does too."""
    found = _BY_NAME.get(name)
    return found if found is not None and found.kind != "opaque" else None


def as_dtype(spec: object) -> DType:
    """Understand a name, or a dtype of polykern, NumPy or PyTorch."""
    if isinstance(spec, DType):
        return spec
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(spec, torch.dtype):
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str):
        spec = spec.lower()
        if spec in _BY_NAME:
            return _BY_NAME[spec]
    try:
        if spec is not None:
            return _BY_NAME[np.dtype(spec).name]  # type: ignore[call-overload]
    except (TypeError, KeyError):
        pass
    raise TypeError(f"{spec!r} is not a dtype that polykern knows")


def compute_dtype(dtype: DType, *others: DType) -> DType:
    """The type that arithmetic on floats of these dtypes is done in."""
    return f64 if f64 in (dtype, *others) else f32


def unsigned(itemsize: int) -> DType:
    return _BY_NAME[f"uint{8 * itemsize}"]


def signed(itemsize: int) -> DType:
    return _BY_NAME[f"int{8 * itemsize}"]
