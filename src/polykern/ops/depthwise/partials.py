"""The last step of every weight gradient: adding up partial sums, in a fixed order.

Partial sums are an array of (chunks, taps + 1, channels * multiplier). The extra tap is the bias's.
"""

# mypy refuses a generic NamedTuple's `self` when it is narrowed to the kernel's side.
# mypy: disable-error-code="misc"
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import greater
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.lang.records import ArrayT, IntT
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.stages.finishing import finishing_launch
from polykern.ops.stages.stage import Reduction, Total
from polykern.ops.stages.totals import Partial
from polykern.runtime.plans import Launch, Plan


def most_chunks(conv: Convolution) -> int:
    """How many sets of partial sums fit in a sixteenth of x plus 6 MB."""
    one_set = (conv.taps + 1) * conv.channels * conv.multiplier * conv.real.itemsize
    return greater(1, (conv.image.nbytes // 16 + 6_000_000) // one_set)


def partial_sums(conv: Convolution, chunks: int) -> View:
    shape = chunks, conv.taps + 1, conv.channels * conv.multiplier
    return View.dense("partial_sums", conv.real, shape)


class _Gradients(NamedTuple, Generic[ArrayT, IntT]):
    dw: ArrayT
    db: ArrayT | None
    shape: tuple[IntT, ...]
    """(taps + 1, features)"""

    def store(
        self: _Gradients,
        reduction: Reduction,
        outer: Sequence[Any],
        span: kl.Span,
        partial: Partial,
    ) -> None:
        self.store_totals(outer[0], span, partial[0])

    def store_totals(self: _Gradients, tap: kl.Value, features: kl.Span, totals: kl.Value) -> None:
        lanes, is_bias = range(features.lanes), tap == self.shape[0] - 1
        places = [kl.divmod(features.start + lane, self.dw.shape[1]) for lane in lanes]

        def scatter(array: kl.Out, within: Sequence[kl.Index], wanted: kl.Condition) -> None:
            for lane, place in enumerate(places):
                exists = wanted & (features.length is None or lane < features.length)
                array.store(*place, *within, totals.to(array.dtype)[lane], mask=exists)

        with kl.when(~is_bias):
            scatter(self.dw, kl.unravel(tap, *self.dw.shape[2:]), True)
        if self.db is not None:
            scatter(self.db, (), is_bias)


class Sums(NamedTuple, Generic[ArrayT]):
    """Where a GPU block's sums go: to its chunk of `partials`, or if there is only one, to dw."""

    partials: ArrayT
    dw: ArrayT
    db: ArrayT | None

    @staticmethod
    def of(conv: Convolution, chunks: int) -> Sums[View]:
        fixed = range(1, conv.weight.ndim)
        return Sums(
            partial_sums(conv, chunks), conv.weight.pin(sizes=fixed, strides=fixed), conv.bias
        )

    def store(
        self: Sums, chunk: kl.Value, tap: kl.Value, feature: kl.Value, total: kl.Value
    ) -> None:
        chunks, rows, features = self.partials.shape
        self.partials.store(chunk, tap, feature, total, mask=(feature < features) & (chunks > 1))
        with kl.when((feature < features) & (chunks == 1)):
            _Gradients(self.dw, self.db, (rows, features)).store_totals(
                tap, kl.Span(feature, 1), total
            )

    def plan(self: Sums[View], conv: Convolution, target: Target, first: Launch) -> Plan:
        if self.partials.shape[0] == 1:
            return Plan([first], [self.partials])
        return plan_with_total(conv, target, self.partials, first)


def plan_with_total(conv: Convolution, target: Target, partials: View, first: Launch) -> Plan:
    """`first`, which fills `partials`, and then the launch that adds them up."""
    return Plan([first, total_launch(conv.weight, conv.bias, partials, target)], [partials])


def total_launch(dw: View, db: View | None, partials: View, target: Target) -> Launch:
    adding = Reduction((Total(partials.dtype, moments=False),), (), Formula((), ()))
    dest: Any = _Gradients(dw.pin(sizes=range(1, dw.ndim)), db, partials.shape[1:])
    return finishing_launch(adding, [partials.permute(1, 0, 2)], dest, target)
