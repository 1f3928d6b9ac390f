"""A declared call, as a parameter of JAX's primitives."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polykern.core.dtypes import boolean, f64
from polykern.core.views import Scalar, View
from polykern.frontends.strided import native_dtype
from polykern.runtime.operators import Operator
from polykern.runtime.preparing import outputs_of, written_by

_MOST_COMPILED = 16


class Site:
    """An operator, its options, and the shapes and dtypes of its arguments.

    A primitive takes the array arguments as operands, and the Python numbers as bytes. Its results
    are the outputs that are not None.
    """

    def __init__(
        self, op: Operator, described: Sequence[View | Scalar | None], options: dict[str, Any]
    ) -> None:
        self.op, self.described, self.options = op, described, options
        self.call = op.declare(*described, **options)
        for position in written_by(op, self.call, len(described)).values():
            raise TypeError(
                f"{op.name}: {op.argument_name(position)} would be written, but JAX arrays are "
                "immutable; leave out `out=` or `inplace=True`, and use the result"
            )
        self.results = [view for view in outputs_of(self.call) if view is not None]
        self.keeps_dtypes = getattr(self.call, "keeps_dtypes", False)
        self.dtypes = [native_dtype(view.dtype) for view in self.results]
        """As JAX sees the results. Without x64, those of 64 bits are narrowed."""
        if not self.keeps_dtypes:
            self.dtypes = [*map(jax.dtypes.canonicalize_dtype, self.dtypes)]
        self._numbers = [at for at, view in enumerate(outputs_of(self.call)) if view is not None]
        self.arrays = [at for at, each in enumerate(described) if isinstance(each, View)]
        self.scalars = {at: each for at, each in enumerate(described) if isinstance(each, Scalar)}
        codes = ["d" if scalar.dtype is f64 else "q" for scalar in self.scalars.values()]
        self.numbers = struct.Struct("".join(codes))
        self.compiled: dict[Hashable, Callable[..., Any]] = {}
        """The jitted functions that serve its eager calls."""

    def keep(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        if len(self.compiled) >= _MOST_COMPILED:
            self.compiled.clear()
        self.compiled[key] = function
        return function

    def __repr__(self) -> str:
        return self.op.name

    @property
    def has_tangent(self) -> list[bool]:
        """For each result."""
        return [
            jnp.issubdtype(dtype, jnp.inexact) and number not in self.op.no_gradient
            for number, dtype in zip(self._numbers, self.dtypes, strict=True)
        ]

    def saved(self, operands: Sequence[Any], results: Sequence[Any]) -> dict[int, Any]:
        """What the gradient rule reads, by position among the arguments followed by the outputs."""
        given = dict(zip(self.arrays, operands, strict=True))
        return {at: given[at] for at in self.op.saved_among(given)} | {
            len(self.described) + number: result
            for number, result in zip(self._numbers, results, strict=False)
            if number in self.op.saved_outputs
        }

    def arguments(self, arrays: Iterable[tuple[int, Any]], numbers: bytes) -> tuple[Any, ...]:
        """The positional arguments, from arrays by position. The rest are numbers or None."""
        found = dict(arrays)
        for at, value in zip(self.scalars, self.numbers.unpack(numbers), strict=True):
            found[at] = bool(value) if self.scalars[at].dtype is boolean else value
        return tuple(map(found.get, range(len(self.described))))

    def spread(self, results: Iterable[Any]) -> tuple[Any, ...]:
        """One for each output of the declaration, from one for each result."""
        given = iter(results)
        return tuple([view and next(given) for view in outputs_of(self.call)])

    def outputs(self, results: Sequence[Any]) -> Any:
        """The primitive's results, as the operator returns them."""
        return results[0] if isinstance(self.call.outputs, View) else self.spread(results)
