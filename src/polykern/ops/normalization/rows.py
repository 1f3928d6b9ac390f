"""Layer and RMS norm over adjacent elements, in one pass: the rows, and a CPU's arithmetic.

Backward finds the statistics again, which costs less than reading saved ones would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.access import read
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.normalization.forms import Norm
from polykern.ops.normalization.formulas import slope_of
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays, plain_sums
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import mean_of
from polykern.runtime.plans import Decline, Launch


class Rows(NamedTuple):
    """Arrays of (..., rows, columns), or None. The parameters repeat down the rows."""

    x: Any
    weight: Any
    bias: Any
    residual: Any
    dy: Any
    result: Any
    """y, or dx."""
    dresidual: Any

    def at(self, row: kl.Value) -> Rows:
        """Each as (1, columns), for a row that is counted along all the leading axes."""
        *outer, last = kl.unravel(row, *self.x.shape[:-1])
        return Rows(*(array and array[tuple(outer)].at(last, 0) for array in self))


class Maths(NamedTuple):
    """What a kernel is compiled for."""

    real: kl.DType
    centred: bool
    corrected: bool
    """Whether to measure what rounding left of the mean. Sums of 16-bit floats leave too little."""
    function: Formula | None
    """The activation, or backward its slope."""
    sums: tuple[str, ...]
    """Backward: of "weight" and "bias", those whose gradients are wanted."""

    @classmethod
    def of(cls, call: Norm) -> Maths:
        function, centred = call.activation, call.form.centred
        if function is not None:
            function = slope_of(function) if call.gradients else function
            function = function.approximated if call.approximate else function
        sums = tuple(name for name in ("weight", "bias") if getattr(call.gradients, name, None))
        return cls(call.real, centred, centred and not call.terms.x.dtype.is_half, function, sums)

    @property
    def totals(self) -> tuple[Total, ...]:
        return (Total(self.real, False),) * len(self.sums)

    def read(self, array: Any, span: kl.Span, mask: kl.Condition = True) -> kl.Value:
        return kl.splat(read(array, 0, span, mask).to(self.real), span.lanes)

    def statistics(
        self, sums: Sequence[kl.Value], count: kl.Value, eps: kl.Value
    ) -> tuple[Any, kl.Value]:
        """A correction to the mean, and 1 / deviation, from the sums of d * d and perhaps of d."""
        means = [mean_of(total, count) for total in sums]
        variance, correction = means[0], means[1] if self.corrected else None
        if correction is not None:
            variance = kl.maximum(kl.fma(-correction, correction, variance), 0)
        root = kl.sqrt(variance + eps.to(self.real))
        return correction, kl.approximate_reciprocal(root) if self.real is kl.f32 else 1 / root

    def activate(
        self,
        row: Rows,
        span: kl.Span,
        mask: kl.Condition,
        normal: kl.Value,
        dy: Any = None,
    ) -> kl.Value:
        """From normalised elements, y. Given dy, the gradient before the activation instead."""
        if dy is not None and self.function is None:
            return kl.splat(dy, span.lanes)
        weight, bias = (x and self.read(x, span, mask) for x in (row.weight, row.bias))
        z = normal
        if weight is not None:
            z = z * weight if bias is None else kl.fma(z, weight, bias)
        elif bias is not None:
            z = z + bias
        z = z + self.read(row.residual, span, mask) if row.residual else z
        if self.function is not None:
            z = kl.splat(self.function.evaluate({0: z, 1: dy})[0].to(self.real), span.lanes)
        return z

    def weighted(self, row: Rows, span: kl.Span, mask: kl.Condition, g: kl.Value) -> kl.Value:
        return g * self.read(row.weight, span, mask) if row.weight else g


def input_gradient(
    pull: kl.Value, normal: kl.Value, means: kl.Value, inverse: kl.Value
) -> kl.Value:
    """`means` are a row's of pull * normal and, if it is centred, of pull = g * weight."""
    rest = kl.fma(normal, -means[0], pull)
    return (rest - means[1] if means.lanes > 1 else rest) * inverse


def as_rows(call: Norm, most_columns: int) -> Rows | Decline:
    form, terms, gradients = call.form, call.terms, call.gradients
    if not terms.x.size or form.count > most_columns:
        return Decline(f"a row must have 1 to {most_columns} elements")
    results = (gradients.x, gradients.residual) if gradients else (call.y, None)
    arrays = [*terms[:4], terms.dy, *results]
    views = {at: x.broadcast_to(form.shape) for at, x in enumerate(arrays) if x}
    (many, columns), along = _merged(views, form.reduced)
    if many != (1,) or any(strides[-1] not in (0, 1) for strides in along):
        return Decline("the normalised elements are not adjacent")
    (outer, rows), down = _merged(views, [axis for axis in terms.x.order if axis in form.kept])
    shape = (rows, columns) if outer == (1,) else (*outer, rows, columns)
    for (at, view), steps, (_, step) in zip(views.items(), down, along, strict=True):
        arrays[at] = view.restride(shape, (*steps[1 - len(shape) :], step if columns > 1 else 1))
    return Rows(*arrays)


def _merged(views: dict[int, View], axes: Sequence[int]) -> tuple[tuple[Any, int], list[Any]]:
    sizes, strides = merged_axes(list(views.values()), axes)
    return (sizes[:-1], sizes[-1]), strides


def row_count(rows: Rows) -> int:
    count: int = math.prod(rows.x.shape[:-1])
    return count


def parameter_sums(
    call: Norm, maths: Maths, chunks: int, target: Target
) -> tuple[tuple[View, ...], list[Launch], list[View]]:
    """The partial sums of the parameters' gradients, the launch that adds them, and the scratch."""
    if not maths.sums:
        return (), [], []
    reduction = plain_sums(maths.real, len(maths.sums))
    scratch, form = Scratch(), call.form
    partials = partial_arrays(scratch, maths.totals, chunks, form.count)
    outputs = [getattr(call.gradients, name) for name in maths.sums]
    arrays = Finish.of(reduction, (), outputs, form.only(form.along), form.along, 0)
    return partials, [finishing_launch(reduction, partials, arrays, target)], [scratch.whole()]
