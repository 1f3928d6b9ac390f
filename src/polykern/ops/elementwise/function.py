"""A function of single elements that is called with whole arrays."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from polykern import lang as kl
from polykern.lang.formulas.elements import Element, number_dtype
from polykern.lang.formulas.promotion import Kind, Standing
from polykern.lang.pickling import Definition
from polykern.lang.tracer import is_recording, is_tracing
from polykern.lang.watching import is_constant
from polykern.ops.elementwise.declaration import Declaration
from polykern.ops.elementwise.overlap import find_overlap
from polykern.ops.elementwise.patterns import Pattern, holds_array, split
from polykern.ops.elementwise.versions import Caller, Versions
from polykern.runtime import dynamo, freshness, frontend
from polykern.runtime.operators import Operator

_LEAST_UINT64_ONLY = 1 << 63
_MOST_PATTERNS = 1024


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
        self._versions: dict[Hashable, Versions] = {}
        self._callers: dict[Pattern, Caller] = {}
        """Those whose settings are all constants. Any other lasts only as long as its call."""
        self._stored: dict[Pattern, Caller] = {}
        self._plain: dict[int, Caller] = {}
        if logical:
            self.__module__ = "polykern"
            self._caller(Pattern(len(self._parameters))).present()

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        if dynamo.is_reading():
            return dynamo.call_unread(self, "__call__", arguments, {"out": out, **named})
        caller = self._plain.get(len(arguments))
        if caller is not None and out is None and not named:
            front = None
            for argument in arguments:
                kind = type(argument)
                if kind in frontend.BY_TYPE:
                    front = front or frontend.BY_TYPE[kind]
                elif kind is not float and (kind is not int or argument >= _LEAST_UINT64_ONLY):
                    break
            else:
                if front is not None:
                    holds, version, _ = caller.versions.watched[0]
                    if freshness.observers or not holds(self._body):
                        version = caller.present()
                    return front.call(version.operator, arguments, {})
        kinds = {*map(type, arguments), *map(type, named.values())}
        only_numbers = kinds <= {bool, int, float}
        if Element in kinds or (only_numbers and is_recording()):  # from another such function
            if self._logical:
                arguments = tuple(kl.where(x, True, False) for x in arguments)
                named = {name: kl.where(x, True, False) for name, x in named.items()}
            return self._body(*arguments, **named)
        if self._logical and complex in kinds:
            arguments = tuple(bool(x) if type(x) is complex else x for x in arguments)
            named = {name: bool(x) if type(x) is complex else x for name, x in named.items()}
        if kl.Value in kinds or (only_numbers and is_tracing()):
            return self._run(self._inside_kernel, arguments, named)
        outs = None if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        return self._run(self._forward, arguments, named, outs=outs)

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
        gradients, by_name = self._run(self._backward, arguments, named, seeds=seeds)
        return *gradients, *[by_name[n] if holds_array(x) else None for n, x in named.items()]

    def snapshot(self) -> Declaration | Elementwise:
        """As a function of one argument, its present version. Any other gives itself."""
        if (caller := self._plain.get(1)) is not None and not freshness.observers:
            holds, version, _ = caller.versions.watched[0]
            if holds(self._body) and version.recordings:
                return version
        return self._caller(Pattern(1)).present() if self._takes_one_argument else self

    def operator_for(self, pattern: Pattern) -> Operator:
        """The present version of a call that a stored program makes."""
        if pattern not in self._stored:
            self._stored[pattern] = self._caller(pattern)
        return self._stored[pattern].present().operator

    def tester(self, pattern: Pattern, version: Declaration) -> Callable[[], bool]:
        """A test of whether this is still the present version, which keeps no function alive."""
        names = [name for name, _ in pattern.settings]
        held = [_weakly(each) for each in (self, *dict(pattern.settings).values())]
        bare = pattern._replace(settings=())

        def is_present() -> bool:
            function, *values = [each() for each in held]
            whole = (
                bare._replace(settings=tuple(zip(names, values, strict=True))) if names else bare
            )
            return function is not None and function._caller(whole).present() is version

        return is_present

    def __repr__(self) -> str:
        return f"<polykern elementwise function {self.__name__}>"

    def __deepcopy__(self, memo: Any) -> Any:
        """A copy of a model gets a function that reads the copy, as it would a bound method."""
        body = self._body if self.is_importable else copy.deepcopy(self._body, memo)
        return self if body is self._body else memo.get(id(self)) or Elementwise(body)

    def __getstate__(self) -> dict[str, Any]:
        return {"body": self._body}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Elementwise.__init__(self, state["body"])

    @functools.cached_property
    def _takes_one_argument(self) -> bool:
        try:
            inspect.signature(self._body).bind(None)
        except TypeError:
            return False
        return True

    def _caller(self, pattern: Pattern) -> Caller:
        caller = self._callers.get(pattern)
        if caller is not None:
            return caller
        if len(self._versions) >= _MOST_PATTERNS:
            self._versions, self._callers, self._plain = {}, {}, {}
        objects = {name: value for name, value in pattern.settings if not is_constant(value)}
        bare = pattern
        if objects:
            settings = [(name, ... if name in objects else x) for name, x in pattern.settings]
            bare = Pattern.from_stored(*pattern[:2], tuple(settings), pattern.outs, pattern.seeds)
        key = bare, *objects
        if (versions := self._versions.get(key)) is None:
            versions = self._versions.setdefault(key, Versions(self.__name__, bare, self._logical))
        caller = Caller(self, pattern, objects, versions)
        if not objects:
            caller = self._callers.setdefault(pattern, caller)
        if pattern == Pattern(pattern.positional):
            self._plain[pattern.positional] = caller
        return caller

    def _run(
        self,
        action: Callable[..., Any],
        arguments: tuple[Any, ...],
        named: dict[str, Any],
        outs: tuple[Any, ...] | None = None,
        seeds: tuple[Any, ...] | None = None,
    ) -> Any:
        """A tuple's numbers are run-time values, unless the function needs to look at them."""
        extras = outs if seeds is None else seeds
        counts = len(outs or ()), len(seeds or ())
        pattern, operands = split(self.__name__, arguments, named, *counts)
        caller = self._caller(pattern)
        versions = caller.versions
        if not versions.needs_constants:
            try:
                return action(caller, operands, extras)
            except Exception:
                tuples = [value for value in named.values() if isinstance(value, tuple)]
                versions.needs_constants &= not any(map(holds_array, tuples))
                if not versions.needs_constants:
                    raise
        pattern, operands = split(self.__name__, arguments, named, *counts, open_tuples=False)
        try:
            return action(self._caller(pattern), operands, extras)
        except Exception:
            versions.needs_constants = False
            raise

    def _forward(self, caller: Caller, operands: Sequence[Any], outs: Any) -> Any:
        options = _unsigned_option(operands)
        if outs is not None:
            options["overlap"] = self._check_outs(operands, outs)
        return caller.present().operator(*operands, *outs or (), **options)

    def _backward(self, caller: Caller, operands: Sequence[Any], seeds: Any) -> Any:
        frontend.find(self.__name__, operands)
        gradients = caller.present().operator(*operands, *seeds, **_unsigned_option(operands))
        count = caller.pattern.positional
        return gradients[:count], caller.pattern.named(gradients[count:])

    def _inside_kernel(self, caller: Caller, operands: Sequence[Any], _: None) -> Any:
        values: dict[int, kl.Value] = {}
        kinds: list[Kind | None] = [None] * len(operands)
        for at, operand in enumerate(operands):
            if isinstance(operand, kl.Value):
                values[at], kinds[at] = operand, Kind(operand.dtype)
            elif operand is not None:
                values[at] = kl.constant(operand, number_dtype(operand))
                kinds[at] = Kind(values[at].dtype, Standing.NUMBER)
        formula, dtypes, is_tuple = caller.present().recording(tuple(kinds))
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


def _weakly(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if isinstance(value, Definition) else lambda: value


def _unsigned_option(operands: Sequence[Any]) -> dict[str, Any]:
    """An integer travels as 64 bits, so the declaration must be told of those that are unsigned."""
    large = [at for at, x in enumerate(operands) if isinstance(x, int) and x >= _LEAST_UINT64_ONLY]
    return {"unsigned": tuple(large)} if large else {}
