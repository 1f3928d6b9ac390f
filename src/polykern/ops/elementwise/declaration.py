"""The operator that one way of calling an elementwise function becomes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from polykern.core.dtypes import KERNEL_DTYPES, c64, c128, f32, f64, u64
from polykern.core.views import Scalar, View, repeats_elements
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.promotion import Kind, Standing, can_store
from polykern.lang.formulas.recording import Recording
from polykern.ops.elementwise import op, plans
from polykern.ops.elementwise.op import Application, Operand
from polykern.ops.elementwise.overlap import Overlap
from polykern.ops.elementwise.patterns import Pattern
from polykern.runtime.operators import Operator

_PARTS = {c64: f32, c128: f64}


Kinds = tuple[tuple[Kind | None, ...], tuple[int, ...]]
"""Those of the inputs, and which inputs are complex. Their imaginary parts follow the others."""


class Source(Protocol):
    """What can run the function. It refers to the user's objects, so it is held weakly."""

    pattern: Pattern

    @property
    def function(self) -> Any: ...

    def record_for(self, declaration: Declaration, kinds: Kinds) -> Recording: ...


class PatternOperator(Operator):
    """A stored program refers to it by the elementwise function and the pattern."""

    declaration: Declaration


class Declaration:
    """One version of a function: the formulas that it gives while what it reads stays the same.

    Prepared calls, autograd's nodes and compiled graphs all hold one, so it holds only data.
    """

    def __init__(
        self, name: str, parameters: Sequence[str], pattern: Pattern, on_truths: bool, listed: bool
    ) -> None:
        """With `on_truths`, arguments of any dtype, complex too, reach the body as bools."""
        self._name, self._pattern, self._on_truths = name, pattern, on_truths
        self.recordings: dict[Kinds, Recording] = {}
        self._sources: dict[weakref.ref[Source], None] = {}
        self._saved: set[str] = set()
        names = pattern.names(parameters)
        for word, count in (("out", pattern.outs), ("dy", pattern.seeds)):
            extra = [word] if count == 1 else [f"{word}_{number}" for number in range(count)]
            names += [each + "_" * (each in names) for each in extra]
        signature = inspect.Signature(
            [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in names]
        )
        dtypes = (*KERNEL_DTYPES, *(_PARTS if on_truths else ()))

        def declare(*operands: Operand, **options: Any) -> Application:
            return self._declare(operands, **options)

        declare.__signature__ = signature  # type: ignore[attr-defined]
        self.operator = PatternOperator(declare, name=name, dtypes=dtypes, listed=listed)
        self.operator.declaration = self
        self.operator.planner("simd", "simt")(plans.fused)
        self.operator.gradient(zeros_for_unused=False)(op.gradient_rule)
        self.operator.batching(op.batching_rule)

    def __repr__(self) -> str:
        return f"<polykern elementwise function {self._name}>"

    def lend(self, source: Source) -> None:
        """Let this source record other dtypes, for as long as it lives."""
        self._sources[weakref.ref(source, self._sources.pop)] = None

    @property
    def source(self) -> Source:
        for reference in reversed([*self._sources]):
            if (source := reference()) is not None:
                return source
        raise ValueError(f"{self._name}: it was traced for other dtypes, and no longer exists")

    def recording(
        self, kinds: tuple[Kind | None, ...], complexes: tuple[int, ...] = ()
    ) -> Recording:
        found = self.recordings.get((kinds, complexes))
        return found or self.source.record_for(self, (kinds, complexes))

    def _declare(
        self,
        operands: Sequence[Operand],
        unsigned: tuple[int, ...] = (),
        overlap: tuple[Any, Any] | None = None,
    ) -> Application:
        """`unsigned` has the positions of Python integers that only uint64 holds."""
        inputs, extras = list(operands[: self._pattern.inputs]), operands[self._pattern.inputs :]
        complexes = self._split_complex(inputs)
        kinds = tuple(self._kind(x, at in unsigned) for at, x in enumerate(inputs))
        recording = self.recording(kinds, complexes)
        views = [x for x in operands[: self._pattern.inputs] if isinstance(x, View)]
        shape = op.broadcast_shape(self._name, views)
        order = op.memory_order(views, shape)
        outputs = op.new_outputs([(dtype, shape) for dtype in recording.dtypes], order)
        call = Application(outputs, recording.formula, tuple(inputs), shape, order)
        if extras and len(extras) != len(outputs):
            raise ValueError(
                f"{self._name}: {'dy' if self._pattern.seeds else 'out'} needs one array for each "
                f"of the {len(outputs)} results, got {len(extras)}"
            )
        if self._pattern.seeds:
            return self._backward(call, extras)
        if overlap is not None:
            call = self._into(call, extras, Overlap(*overlap))
        else:
            self._save_what_gradients_read(call)
        return call if recording.is_tuple else replace(call, outputs=call.destinations[0])

    def _split_complex(self, inputs: list[Any]) -> tuple[int, ...]:
        found = [at for at, x in enumerate(inputs) if self._on_truths and x and x.dtype in _PARTS]
        for at in found:
            inputs[at], imaginary = [inputs[at].part(_PARTS[inputs[at].dtype], i) for i in (0, 1)]
            inputs.append(imaginary)
        return tuple(found)

    def _kind(self, operand: Operand, unsigned: bool) -> Kind | None:
        if operand is None:
            if self._on_truths:
                raise TypeError(f"{self._name}: takes arrays and numbers, got None")
            return None
        if isinstance(operand, Scalar):
            return Kind(u64 if unsigned else operand.dtype, Standing.NUMBER)
        if operand.dtype not in KERNEL_DTYPES:
            others = ", complex64 or complex128" if self._on_truths else ""
            raise TypeError(
                f"{self._name}: {operand.buffer} must hold bools, integers or floats{others}, "
                f"got {operand.dtype}"
            )
        return Kind(operand.dtype, Standing.ARRAY if operand.ndim else Standing.NO_AXES)

    def _save_what_gradients_read(self, call: Application) -> None:
        """So that x + bias keeps no array alive. Other dtypes can only add to the list."""
        seeds = tuple(range(len(call.inputs), len(call.inputs) + len(call.destinations)))
        gradients = differentiate(call.formula, seeds, op.float_positions(call.inputs))
        read = [call.inputs[at] for at in gradients.inputs if at not in seeds]
        self._saved.update(operand.buffer for operand in read if operand)
        self.operator.saves = frozenset(self._saved)

    def _backward(self, call: Application, seeds: Sequence[Any]) -> Application:
        for seed in filter(None, seeds):
            if not isinstance(seed, View) or not seed.dtype.is_float:
                got = seed.dtype if isinstance(seed, View) else "a number"
                raise TypeError(
                    f"{self._name}: {seed.buffer} must be an array of floats, got {got}"
                )
            if seed.shape != call.shape:
                raise ValueError(
                    f"{self._name}: {seed.buffer} must have the result's shape {call.shape}, "
                    f"got {seed.shape}"
                )
        positions = range(self._pattern.inputs)
        wanted = op.float_positions(call.inputs[: len(positions)])
        options = op.gradient_options(call, [seed is not None for seed in seeds], wanted)
        backward: Application = op.evaluate.declare(*call.inputs, *seeds, **options)
        gradients = dict(zip(wanted, backward.destinations, strict=True))
        return replace(backward, outputs=tuple(map(gradients.get, positions)))

    def _into(self, call: Application, outs: Sequence[Any], overlap: Overlap) -> Application:
        """As in NumPy, the inputs are broadcast to the shape of the outs."""
        shape = outs[0].shape
        trailing = zip(call.shape[::-1], shape[::-1], strict=False)
        fits = len(shape) >= len(call.shape) and all(own in (1, size) for own, size in trailing)
        for out, result in zip(outs, call.destinations, strict=True):
            if out.shape != shape or not fits:
                wanted = shape if fits else call.shape
                raise ValueError(
                    f"{self._name}: {out.buffer} must have shape {wanted}, got {out.shape}"
                )
            if out.dtype not in KERNEL_DTYPES:
                raise TypeError(
                    f"{self._name}: {out.buffer} must hold bools, integers or floats, "
                    f"got {out.dtype}"
                )
            if not can_store(result.dtype, out.dtype):
                raise TypeError(
                    f"{self._name}: {out.buffer} must be able to hold a {result.dtype} result, got "
                    f"{out.dtype}; convert in the function, with .to(dtype)"
                )
            if repeats_elements(out):
                raise ValueError(
                    f"{self._name}: {out.buffer} must not repeat elements, as a broadcast array "
                    f"does, got shape {out.shape} with strides {out.strides}"
                )
        # A kernel takes an array that it never writes to be constant, and may load it late.
        shift = len(call.inputs) - self._pattern.inputs
        moves = {at: out_at + shift for at, out_at in overlap.in_place} if len(outs) > 1 else {}
        formula = call.formula.reading(moves)
        return Application(tuple(outs), formula, call.inputs, shape, call.order, overlap.partial)
