"""Finding the executable for a call's sizes.

Sizes that stay get an executable of their own, with the best kernels for them. Sizes that keep
changing share one, which is lowered on a tape. A size keeps what it was first given, so a call
repeats its bits, and a checkpoint recomputes as it first computed.
"""

from __future__ import annotations

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import torch

from polykern.core.dtypes import as_dtype
from polykern.core.integers import typical
from polykern.core.views import ALIGNMENT, View
from polykern.runtime.compiling import without_collections
from polykern.runtime.keys import split, with_sizes
from polykern.runtime.loose_tapes import LooseTape
from polykern.torch.compiling.examples import example_of
from polykern.torch.compiling.executables import Describe, Sizes
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.programs import Argument

MOST_FIXED = 32
"""Sizes with an executable of their own."""
_MOST_TAPED = 32
_MOST_INSTANCES = 64
_MOST_REMEMBERED = 1 << 16
_MOST_GROWTH = 8
"""Beyond so many times an input's typical size, other kernels may be much faster."""

_Instance = TypeVar("_Instance")
_Instance_co = TypeVar("_Instance_co", covariant=True)


class Habits:
    """Tells from a run of calls whether a new size is likely to stay."""

    _ON_TRUST, _REPEATS_FOR_ANOTHER, _MOST_EARNED = 1, 16, 2

    def __init__(self, on_trust: int | None = None) -> None:
        """`on_trust` is how many of the first sizes are taken to stay."""
        self._credit: float = self._ON_TRUST if on_trust is None else on_trust
        self._fixed: set[Any] = set()
        self._changing: set[int] = set()

    def note_repeat(self) -> None:
        """Of the size of the call before."""
        if self._credit < self._MOST_EARNED:
            self._credit += 1 / self._REPEATS_FOR_ANOTHER

    def stays(self, sizes: Any) -> bool:
        """The answer for some sizes never changes, unless very many others come in between."""
        if sizes in self._fixed:
            return True
        if (
            self._credit >= 1
            and len(self._fixed) < MOST_FIXED
            and hash(sizes) not in self._changing
        ):
            self._credit -= 1
            self._fixed.add(sizes)
            return True
        if len(self._changing) >= _MOST_REMEMBERED:
            self._changing.clear()
        self._changing.add(hash(sizes))
        self._credit = 0
        return False


class Signature:
    """Reads a span's sizes: its numbers, and the shapes and strides that dynamo lets change."""

    def __init__(self, span: Span) -> None:
        examples = [example_of(node) for node in span.inputs]
        self.tensors = [at for at, it in enumerate(examples) if isinstance(it, torch.Tensor)]
        self.numbers = [at for at, it in enumerate(examples) if not isinstance(it, torch.Tensor)]
        self.changing = [
            at
            for at in self.tensors
            if any(type(n) is not int for n in (*examples[at].shape, *examples[at].stride()))
        ]
        self.names: list[str | None] = []
        """For each size, its formula in dynamo's symbols. Strides and floats have none."""
        for at in self.changing:
            self.names += [*map(str, examples[at].shape), *[None] * examples[at].ndim]
        self.count = len(self.names)
        """Of the tensors' sizes, which come first."""
        self._examples = examples

    def read(self, arguments: Sequence[Any]) -> tuple[Sizes, list[Any]]:
        """The sizes, and what else there is to know of the numbers."""
        sizes: list[Any] = []
        kinds: list[Any] = []
        for at in self.changing:
            sizes += arguments[at].shape
            sizes += arguments[at].stride()
        if self.numbers:
            split([_plain(arguments[at]) for at in self.numbers], kinds, sizes)
        return tuple(sizes), kinds

    def names_of(self, arguments: Sequence[Any]) -> list[str | None]:
        names = list(self.names)
        for at in self.numbers:
            sizes: list[Any] = []
            split([_plain(arguments[at])], [], sizes)
            is_size = isinstance(self._examples[at], torch.SymInt)
            names += [str(self._examples[at]) if is_size else None] * len(sizes)
        return names


def _plain(number: Any) -> Any:
    return tuple(number) if isinstance(number, torch.Size) else number


def described(argument: Any) -> Any:
    """As a program is told of it."""
    if not isinstance(argument, torch.Tensor):
        return _plain(argument)
    geometry = tuple(argument.shape), argument.stride()
    alignment = math.gcd(argument.data_ptr(), ALIGNMENT)
    layout = View("", as_dtype(argument.dtype), *geometry, 0, alignment)
    return Argument(layout, argument.requires_grad and torch.is_grad_enabled())


class _Resizable(Protocol[_Instance_co]):
    def sized(self, sizes: Sizes) -> _Instance_co | None: ...


class Executables(Generic[_Instance]):
    """Those of a span, for calls that differ from `arguments` only in their sizes."""

    def __init__(
        self,
        span: Span,
        signature: Signature,
        arguments: Sequence[Any],
        make: Callable[[Span, Describe, Sizes], _Resizable[_Instance]],
        habits: Habits,
    ) -> None:
        self._make, self._signature = functools.partial(make, span), signature
        self._arguments = list(map(described, arguments))
        self._names = signature.names_of(arguments)
        self._first = self._largest = self._factors = signature.read(arguments)[0]
        self._varying = [type(each) is float for each in self._first]
        self._habits, self._lock = habits, threading.RLock()
        self._fixed: dict[Sizes, list[_Resizable[_Instance]]] = {}
        self._taped: list[_Resizable[_Instance]] = []
        self._instances: OrderedDict[Sizes, _Instance] = OrderedDict()
        self._latest: tuple[Sizes, _Instance] | None = None

    def find(self, sizes: Sizes) -> _Instance:
        if (latest := self._latest) is not None and latest[0] == sizes:
            self._habits.note_repeat()
            return latest[1]
        with self._lock:
            instance = self._instances.pop(sizes, None)
            if instance is None:
                self.note(sizes)
                whole = tuple([each for each in sizes if type(each) is not float])
                instance = self.instance(sizes, whole if self._habits.stays(whole) else None)
            self._instances[sizes] = instance
            if len(self._instances) > _MOST_INSTANCES:
                self._instances.popitem(last=False)
        self._latest = sizes, instance
        return instance

    def note(self, sizes: Sizes) -> None:
        """Learn which sizes vary, and how."""
        pairs = list(zip(self._factors, sizes, strict=True))
        self._factors = tuple([math.gcd(a, b) if type(a) is int else a for a, b in pairs])
        self._largest = tuple(map(max, self._largest, sizes))
        changes = zip(self._varying, self._first, sizes, strict=True)
        self._varying = [varies or first != size for varies, first, size in changes]

    def instance(self, sizes: Sizes, fixed: Sizes | None = None) -> _Instance:
        """`fixed` has the integers among the sizes, if those are to have their own executable."""
        alike = self._taped if fixed is None else self._fixed.setdefault(fixed, [])
        for executable in alike:
            if (instance := executable.sized(sizes)) is not None:
                return instance
        varying = self._varying if fixed is None else [type(each) is float for each in sizes]
        describe = functools.partial(self._describe, varying, self._largest, self._factors)

        def lowered() -> _Instance:
            executable = copy_context().run(self._make, describe, sizes)
            alike[:] = *alike[1 - _MOST_TAPED :], executable
            instance = executable.sized(sizes)
            assert instance is not None
            return instance

        return without_collections(lowered)  # nearly all that it makes is kept

    def _describe(
        self, varying: list[bool], largest: Sizes, factors: Sizes, sizes: Sizes
    ) -> tuple[LooseTape | None, list[Any]]:
        tape = LooseTape(sizes, varying, largest) if any(varying) else None
        given = list(tape.inputs if tape else sizes)
        named: dict[str, Any] = {}
        for at, name in enumerate(self._names):
            if name is not None and (first := named.setdefault(name, given[at])) == given[at]:
                given[at] = first
        arguments, start = list(self._arguments), 0
        for at in self._signature.changing:
            rank = arguments[at].layout.ndim
            shape, strides = (
                given[start : start + rank],
                slice(start + rank, start := start + 2 * rank),
            )
            steps = _in_terms_of(shape, given[strides], largest[strides], factors[strides])
            layout = replace(arguments[at].layout, shape=tuple(shape), strides=steps)
            bool(layout.size <= _MOST_GROWTH * typical(layout.size))
            arguments[at] = arguments[at]._replace(layout=layout)
        numbers = iter(given[start:])
        for at in self._signature.numbers:
            arguments[at] = with_sizes(arguments[at], numbers)
        return tape, arguments


def _in_terms_of(
    shape: Sequence[int], strides: Sequence[int], values: Sequence[int], factors: Sequence[int]
) -> tuple[int, ...]:
    """Strides that change, as products of the sizes, or else as multiples of what aligns them."""
    found, spans = list(strides), list[int]()
    for axis in sorted(range(len(shape)), key=lambda axis: values[axis]):
        if type(stride := strides[axis]) is not int:
            unit = math.gcd(factors[axis], ALIGNMENT)
            offers = *reversed(spans), stride // unit * unit, stride
            found[axis] = next(offer for offer in offers if offer == stride)
        spans.append(found[axis] * shape[axis])
    return tuple(found)
