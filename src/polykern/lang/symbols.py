"""What users try on traced values out of habit, and what to write instead."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from polykern.lang.tracer import kernel_error

# A NumPy scalar on the left of an operator calls a ufunc, where Python would call these.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "power": "rpow",
    "floor_divide": "rfloordiv", "remainder": "rmod", "bitwise_and": "rand", "bitwise_or": "ror",
    "bitwise_xor": "rxor", "left_shift": "rlshift", "right_shift": "rrshift", "less": "gt",
    "less_equal": "ge", "greater": "lt", "greater_equal": "le", "equal": "eq", "not_equal": "ne",
}  # fmt: skip
_SPELLINGS = {
    "absolute": "kl.abs(x)", "astype": "x.to(dtype)", "clip": "kl.clamp(x, low, high)",
    "double": "x.to(kl.f64)", "float": "x.to(kl.f32)", "max": "kl.maximum(x, y)",
    "min": "kl.minimum(x, y)", "power": "x ** y", "relu": "kl.maximum(x, 0)",
    "rint": "kl.round(x)", "square": "x * x", "where": "kl.where(c, x, y)",
}  # fmt: skip


def _instead_of(name: str) -> str:
    if name in _SPELLINGS or name in importlib.import_module("polykern.lang").__all__:
        return f"write {_SPELLINGS.get(name, f'kl.{name}(x)')}"
    return "write it with operators and the functions of polykern.lang"


class Symbol:
    """Stands for a value that exists only when a kernel runs."""

    __slots__ = ()

    def __index__(self) -> NoReturn:
        raise kernel_error(
            "a traced value is not a Python number; write kl.loop(n) for range(n), .to(dtype) for "
            "int() or float(), and kl's functions for those of math"
        )

    __float__ = __index__

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, digits: int | None = None) -> NoReturn:
        raise kernel_error("round() cannot take a traced value; write kl.round(x)")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name, first = ufunc.__name__, operands[0]
        if name in _REFLECTED and isinstance(first, np.generic | np.ndarray):
            number = first if first.ndim else first.item()
            return getattr(self, f"__{_REFLECTED[name]}__")(number)
        raise kernel_error(f"NumPy's {name} cannot take a traced value; {_instead_of(name)}")

    def __array_function__(self, function: Any, *details: Any) -> NoReturn:
        name = function.__name__
        raise kernel_error(f"NumPy's {name} cannot take a traced value; {_instead_of(name)}")

    @classmethod
    def __torch_function__(cls, function: Any, *details: Any, **named: Any) -> NoReturn:
        name = function.__name__
        raise kernel_error(
            f"PyTorch's {name} cannot take a traced value; {_instead_of(name)}, and pass tensors "
            "as arguments"
        )

    if not TYPE_CHECKING:  # a type checker would then allow any attribute

        def __getattr__(self, name):
            error = kernel_error(f"a traced value has no .{name}; {_instead_of(name)}")
            raise AttributeError(str(error))


class Holder:
    """Holds values that must be read before they are computed with."""

    how_to_read: ClassVar[str]

    def refuse(self, *operands: object) -> NoReturn:
        raise kernel_error(f"expected a number or a traced value; {self.how_to_read}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __neg__ = refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = refuse
