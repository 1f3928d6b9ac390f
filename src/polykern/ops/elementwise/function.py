"""A function of single elements that is called with whole arrays."""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from polykern import lang as kl
from polykern.lang.formulas.elements import Element, number_dtype
from polykern.lang.formulas.promotion import Kind, Standing
from polykern.lang.pickling import Definition
from polykern.lang.tracer import is_recording, is_tracing
from polykern.ops.elementwise.declaration import Declaration, Pattern
from polykern.ops.elementwise.overlap import find_overlap
from polykern.runtime import dynamo, frontend
from polykern.runtime.operators import Operator

_LEAST_UINT64_ONLY = 1 << 63


class Elementwise(Definition):
    """Call it with arrays and numbers, and perhaps `out=`. Make one with `@elementwise`."""

    def __init__(self, body: Callable[..., Any], *, logical: bool = False) -> None:
        """A `logical` function is one of polykern's own, and sees only its arguments' truth."""
        self.__name__ = self.__qualname__ = type(body).__name__
        functools.update_wrapper(self, body, updated=())
        self._body, self._logical = body, logical
        self._parameters = frozenset(inspect.signature(body).parameters)
        if "out" in self._parameters:
            raise TypeError(
                f"{self.__name__}: no parameter may be named out; return the result, and callers "
                "pass out= to say where it goes"
            )
        self._declarations: dict[Pattern, Declaration] = {}
        self._plain: dict[int, Operator] = {}
        if logical:
            self.__module__ = "polykern"
            self._declaration(Pattern(len(self._parameters)), listed=True)

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        if dynamo.is_reading():
            return dynamo.call_unread(self, "__call__", arguments, {"out": out, **named})
        operator = self._plain.get(len(arguments))
        if operator is not None and out is None and not named:
            has_array = False
            for argument in arguments:
                kind = type(argument)
                if kind in frontend.BY_TYPE:
                    has_array = True
                elif kind is not float and (kind is not int or argument >= _LEAST_UINT64_ONLY):
                    break
            else:
                if has_array:
                    return frontend.dispatch(operator, arguments, {})
        return self._call(arguments, named, out)

    def backward(self, dy: Any, /, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        """The gradient of each argument, in the order given, from `dy` for the call's result.

        Each has its argument's shape and dtype, or is None if that is not an array of floats.
        For several results, `dy` is a tuple, in which None stands for zeros.
        """
        if dynamo.is_reading():
            gradients: tuple[Any, ...] = dynamo.call_unread(
                self, "backward", (dy, *arguments), named
            )
            return gradients
        seeds = tuple(dy) if isinstance(dy, tuple | list) else (dy,)
        pattern, operands = self._split(arguments, named)
        frontend.find(self.__name__, operands)
        operator = self.operator_for(pattern._replace(seeds=len(seeds)))
        gradients = operator(*operands, *seeds, **_unsigned_option(operands))
        by_name = dict(zip(pattern.keywords, gradients[len(arguments) :], strict=True))
        return *gradients[: len(arguments)], *map(by_name.get, named)

    def operator_for(self, pattern: Pattern) -> Operator:
        return self._declaration(pattern).operator

    def __repr__(self) -> str:
        return f"<polykern elementwise function {self.__name__}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"body": self._body}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Elementwise.__init__(self, state["body"])

    def _call(self, arguments: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        kinds = {*map(type, arguments), *map(type, named.values())}
        only_numbers = kinds <= {bool, int, float}
        if Element in kinds or (
            only_numbers and is_recording()
        ):  # from another elementwise function
            if self._logical:
                arguments = tuple(kl.where(x, True, False) for x in arguments)
                named = {name: kl.where(x, True, False) for name, x in named.items()}
            return self._body(*arguments, **named)
        if self._logical and complex in kinds:
            arguments = tuple(bool(x) if type(x) is complex else x for x in arguments)
            named = {name: bool(x) if type(x) is complex else x for name, x in named.items()}
        pattern, operands = self._split(arguments, named)
        if kl.Value in kinds or (only_numbers and is_tracing()):
            return self._inside_kernel(pattern, operands)
        options = _unsigned_option(operands)
        if out is not None:
            outs = tuple(out) if isinstance(out, tuple | list) else (out,)
            options["overlap"] = self._check_outs(operands, outs)
            pattern, operands = pattern._replace(outs=len(outs)), (*operands, *outs)
        return self.operator_for(pattern)(*operands, **options)

    def _declaration(self, pattern: Pattern, listed: bool = False) -> Declaration:
        if pattern not in self._declarations:
            made = Declaration(self.__name__, self._body, pattern, self._logical, listed)
            made.operator.function = self
            self._declarations[pattern] = made
            if pattern == Pattern(pattern.positional):
                self._plain[pattern.positional] = made.operator
        return self._declarations[pattern]

    def _split(
        self, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Pattern, tuple[Any, ...]]:
        """The pattern of a call, and its run-time operands."""
        given = (*arguments, *named.values())
        if any(isinstance(x, np.generic) for x in given) and any(map(_is_array, given)):
            arguments = tuple(map(_as_number, arguments))  # as beside a tensor
            named = {name: _as_number(value) for name, value in named.items()}
        if not named:
            return Pattern(len(arguments)), arguments
        live = {name: value for name, value in named.items() if _is_run_time(value)}
        settings = tuple((name, value) for name, value in named.items() if name not in live)
        for name, value in settings:
            if not isinstance(value, Hashable):
                raise TypeError(
                    f"{self.__name__}: {name} must be an array, a number or hashable, got {value!r}"
                )
        pattern = Pattern.from_stored(len(arguments), tuple(live), settings)
        return pattern, (*arguments, *live.values())

    def _inside_kernel(self, pattern: Pattern, operands: Sequence[Any]) -> Any:
        values: dict[int, kl.Value] = {}
        kinds: list[Kind | None] = [None] * len(operands)
        for at, operand in enumerate(operands):
            if isinstance(operand, kl.Value):
                values[at], kinds[at] = operand, Kind(operand.dtype)
            elif operand is not None:
                values[at] = kl.constant(operand, number_dtype(operand))
                kinds[at] = Kind(values[at].dtype, Standing.NUMBER)
        formula, dtypes, is_tuple = self._declaration(pattern).recording(tuple(kinds))
        lanes = max(value.lanes for value in values.values())
        pairs = zip(formula.evaluate(values), dtypes, strict=True)
        results = tuple(kl.splat(result.to(dtype), lanes) for result, dtype in pairs)
        return results if is_tuple else results[0]

    def _check_outs(self, operands: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
        name, everything = self.__name__, (*operands, *outs)
        front = frontend.find(name, everything)
        if not outs or not all(map(front.owns, outs)):
            got = ", ".join(type(out).__name__ for out in outs) or "nothing"
            raise TypeError(f"{name}: out must be a {front.name} array for each result, got {got}")
        tracked = any([getattr(array, "requires_grad", False) for array in everything])
        if tracked and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{name}: out= cannot be differentiated, but a tensor requires grad; leave it out, "
                "or call under torch.no_grad()"
            )
        # A plain tuple, since exported programs hold it.
        return tuple(find_overlap(name, front, everything, len(operands)))


def _is_array(value: Any) -> bool:
    has_memory = hasattr(value, "__dlpack__") or hasattr(value, "strides")
    return has_memory and not isinstance(value, type | np.generic)


def _as_number(value: Any) -> Any:
    is_bfloat16 = type(value).__name__ == "bfloat16"
    return float(value) if is_bfloat16 else frontend.plain_scalar(value)


def _is_run_time(value: Any) -> bool:
    is_symbol = type(value).__name__ in ("SymInt", "SymFloat", "SymBool")  # PyTorch's, when traced
    return is_symbol or _is_array(value) or isinstance(value, numbers.Real | np.generic | kl.Value)


def _unsigned_option(operands: Sequence[Any]) -> dict[str, Any]:
    """An integer travels as 64 bits, so the declaration must be told of those that are unsigned."""
    large = [at for at, x in enumerate(operands) if isinstance(x, int) and x >= _LEAST_UINT64_ONLY]
    return {"unsigned": tuple(large)} if large else {}
