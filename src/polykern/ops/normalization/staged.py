"""Any norm as a few stages: forward, statistics and then y; backward, sums and then dx."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.ops.normalization import formulas
from polykern.ops.normalization.forms import Axes, Norm, Running, Terms
from polykern.ops.normalization.formulas import Row, deviation, inverse, kl, pull, times
from polykern.ops.normalization.rows import as_rows
from polykern.ops.scratch import Scratch
from polykern.ops.stages.passes import Application, Shape
from polykern.ops.stages.plans import stage_launches
from polykern.ops.stages.recording import applied, kind_of, mean_over, sum_over, variance_over
from polykern.ops.stages.rowwise import longest_row
from polykern.ops.stages.stage import Result, Stage
from polykern.runtime.plans import Decline, Launch, Plan

_TERMS = len(Terms._fields)


def stages(call: Norm, target: Target) -> Plan:
    chain, terms = _Chain(call, target), call.terms
    if call.gradients and not terms.x.size:
        for output in filter(None, call.gradients):
            chain.run(_zero, terms, [], [output], output.shape)
    elif call.gradients:
        _backward(chain, _with_statistics(chain, terms) if terms.variance is None else terms)
    else:
        terms = terms if call.form.frozen else _with_statistics(chain, terms)
        chain.run(_result, chain.by_channel(terms)[0], [], [call.y], activation=call.activation)
    return chain.plan()


def whole_rows(call: Norm, target: Target) -> Plan | Decline:
    """A layer or RMS norm as one stage, whose threads hold a row in their registers."""
    form, terms, gradients = call.form, call.terms, call.gradients
    rows = as_rows(call, longest_row(call.real, target, sums=bool(gradients)))
    if isinstance(rows, Decline):
        return rows
    chain = _Chain(call, target)
    row = Row(form.reduced, form.centred, form.centred and not terms.x.dtype.is_half)
    if gradients:
        chain.run(
            _row_gradients,
            terms,
            [],
            gradients,
            activation=call.activation,
            row=row,
            axes=form.kept,
        )
    else:
        chain.run(_row_result, terms, [], [call.y], activation=call.activation, row=row)
    return chain.plan()


class _Chain:
    def __init__(self, call: Norm, target: Target) -> None:
        self.call, self.form, self.target = call, call.form, target
        self.launches: list[Launch] = []
        self.scratch = Scratch()

    def plan(self) -> Plan:
        return Plan(self.launches, [whole] if (whole := self.scratch.whole()).size else [])

    def new(self, axes: Axes) -> View:
        """Scratch that moves along these axes, in x's order."""
        dense = View.dense("", self.call.real, self.form.only(axes), self.call.terms.x.order)
        return self.scratch.take(dense.dtype, dense.size).restride(dense.shape, dense.strides)

    def run(
        self,
        function: Callable[..., Sequence[Any]],
        terms: Terms,
        more: Sequence[Any],
        outputs: Sequence[View | None],
        shape: Shape | None = None,
        **constants: Hashable,
    ) -> None:
        """`function(terms, *more, **constants)` gives an element for each output, even for None."""
        operands, given = (*terms, *more), tuple(filter(None, outputs))
        if not given:
            return
        written = {id(operand): at for at, operand in enumerate(operands)}
        results = tuple(view and Result(view.dtype, into=written.get(id(view))) for view in outputs)
        kinds = tuple(kind_of(operand, self.call.real) for operand in operands)
        stage = _stage(function, kinds, results, self.call.approximate, **constants)
        applied = Application(given, stage, operands, shape or self.form.shape)
        self.launches += stage_launches(applied, self.target, self.scratch)

    @property
    def channel_axes(self) -> Axes:
        """Of a group norm's values for each image and channel."""
        return tuple(sorted({*self.form.kept, *self.form.along}))

    @property
    def groups_cut_vectors(self) -> bool:
        """Whether groups are short runs of adjacent channels, best served a channel at a time."""
        form, x = self.form, self.call.terms.x
        if not form.is_grouped or x.size <= math.prod(form.only(self.channel_axes)):
            return False
        return bool(x.strides[form.along[1]] == 1 and min(x.shape[a] for a in form.along) > 1)

    def by_channel(self, terms: Terms, *more: View | None) -> tuple[Terms, list[Any]]:
        """Values for each group as values for each channel, where that makes loops longer."""
        if not self.groups_cut_vectors:
            return terms, list(more)
        copies = [view and self.new(self.channel_axes) for view in (terms.mean, terms.x, *more)]
        self.run(_copies, terms, more, copies, self.form.only(self.channel_axes))
        return terms._replace(mean=copies[0], inverse=copies[1]), copies[2:]


@functools.lru_cache(maxsize=1024)
def _stage(
    function: Callable[..., Sequence[Any]],
    kinds: tuple[Kind | None, ...],
    results: tuple[Result | None, ...],
    approximate: bool,
    **constants: Hashable,
) -> Stage:
    def wanted(elements: list[Any]) -> list[Any]:
        found = function(Terms(*elements[:_TERMS]), *elements[_TERMS:], **constants)
        return [each for each, result in zip(found, results, strict=True) if result]

    formula = record_function(wanted, kinds, function).formula
    return Stage(formula, tuple(filter(None, results)), approximate)


def _with_statistics(chain: _Chain, terms: Terms) -> Terms:
    """They go to the call's outputs if it has those, and otherwise to scratch."""
    call, form = chain.call, chain.form
    if form.along == form.reduced:  # they may change along the inner loop, so invert them now
        mean, spread = chain.new(form.kept) if form.centred else None, chain.new(form.kept)
        chain.run(_inverted, terms, [], [mean, spread], axes=form.reduced, centred=form.centred)
        return terms._replace(mean=mean, inverse=spread)
    found = [view or chain.new(form.kept) for view in (terms.mean, terms.variance, None)]
    bare = terms._replace(mean=None, variance=None)
    if chain.groups_cut_vectors:
        each = [chain.new(chain.channel_axes) for _ in range(2)]
        chain.run(_moments, bare, [], [*each, None], axes=form.besides(chain.channel_axes))
        chain.run(_merged_moments, bare, each, found, each[0].shape, axes=form.along[1:])
    elif call.running and call.updated:
        more = *call.running, call.momentum, form.count
        outputs = *found, *call.updated
        chain.run(_tracked, bare, more, outputs, axes=form.reduced, is_empty=not terms.x.size)
    else:
        chain.run(_moments, bare, [], found, axes=form.reduced)
    return terms._replace(mean=found[0], variance=found[1], inverse=found[2])


def _backward(chain: _Chain, terms: Terms) -> None:
    form, activation = chain.form, chain.call.activation
    assert chain.call.gradients is not None
    dx, dweight, dbias, dresidual = chain.call.gradients
    if form.frozen:
        outputs = dx, dweight, dbias, dresidual
        chain.run(_frozen_gradients, terms, [], outputs, activation=activation, axes=form.reduced)
        return
    slope = dx and chain.new(form.kept)
    offset = chain.new(form.kept) if dx and form.centred else None
    summed = form.besides(form.along)
    if summed == form.reduced:
        outputs = dweight, dbias, slope, offset
        chain.run(_channel_sums, terms, [form.count], outputs, activation=activation, axes=summed)
    else:
        # Group norm sums over pixels once, for both what follows.
        pixels = tuple(axis for axis in summed if axis in form.reduced)
        sums: list[Any] = [chain.new(chain.channel_axes) if pixels else None for _ in range(2)]
        chain.run(
            _pixel_sums, chain.by_channel(terms)[0], [], sums, activation=activation, axes=pixels
        )
        run = functools.partial(chain.run, shape=sums[0] and sums[0].shape, activation=activation)
        run(_parameter_gradients, terms, sums, [dweight, dbias], axes=summed)
        run(_constants, terms, [*sums, form.count], [slope, offset], axes=form.reduced)
    terms, constants = chain.by_channel(terms, slope, offset)
    chain.run(_element_gradients, terms, constants, [dx, dresidual], activation=activation)


# The stages' functions


def _zero(terms: Terms) -> list[Any]:
    return [0.0]


def _copies(terms: Terms, *values: Any) -> Sequence[Any]:
    return [terms.mean, inverse(terms), *values]


def _moments(terms: Terms, *, axes: Axes) -> list[Any]:
    variance = variance_over(terms.x, axes)
    return [mean_over(terms.x, axes), variance, kl.rsqrt(variance + terms.eps)]


def _merged_moments(terms: Terms, mean: Any, variance: Any, *, axes: Axes) -> list[Any]:
    merged = variance_over(mean, axes) + mean_over(variance, axes)
    return [mean_over(mean, axes), merged, kl.rsqrt(merged + terms.eps)]


def _inverted(terms: Terms, *, axes: Axes, centred: bool) -> list[Any]:
    x = terms.x
    mean, spread = _moments(terms, axes=axes)[:2] if centred else (None, mean_over(x * x, axes))
    return [mean, kl.rsqrt(spread + terms.eps)]


def _tracked(terms: Terms, *more: Any, axes: Axes, is_empty: bool) -> list[Any]:
    """As in PyTorch, the running variance is unbiased, and an empty batch is only counted."""
    old, (momentum, count) = Running(*more[:3]), more[3:]
    mean, variance, _ = statistics = _moments(terms, axes=axes)
    batches = None if old.batches is None else old.batches + 1
    if momentum is None and batches is not None:
        momentum = 1 / batches.to(mean.dtype)

    def moved(running: Any, batch: Any) -> Any:
        if running is None or is_empty:
            return running
        return kl.fma(running, 1 - momentum, batch * momentum)

    unbiased = variance * (count / (count - 1))
    return [*statistics, moved(old.mean, mean), moved(old.variance, unbiased), batches]


def _result(terms: Terms, *, activation: Formula | None) -> list[Any]:
    return [formulas.result(terms, activation)]


def _row_result(terms: Terms, *, activation: Formula | None, row: Row) -> list[Any]:
    z = row.before_activation(terms)
    return [z if activation is None else applied(activation, z)]


def _row_gradients(terms: Terms, *, activation: Formula | None, row: Row, axes: Axes) -> list[Any]:
    g = terms.dy
    if activation is not None:
        g = applied(formulas.slope_of(activation), row.before_activation(terms), g)
    moment = sum_over(g * row.normalised(terms)[0], axes)
    return [row.input_gradient(terms, g), moment, sum_over(g, axes), g]


def _pixel_sums(terms: Terms, *, activation: Formula | None, axes: Axes) -> list[Any]:
    g = pull(terms, activation)
    return [sum_over(g * deviation(terms), axes), sum_over(g, axes)]


def _channel_sums(terms: Terms, count: Any, *, activation: Formula | None, axes: Axes) -> list[Any]:
    moment, total = _pixel_sums(terms, activation=activation, axes=axes)
    weighted = times(moment, terms.weight), times(total, terms.weight)
    constants = formulas.slope_and_offset(terms, *weighted, 1 / count)
    return [moment * inverse(terms), total, *constants]


def _frozen_gradients(terms: Terms, *, activation: Formula | None, axes: Axes) -> list[Any]:
    moment, total = _pixel_sums(terms, activation=activation, axes=axes)
    dx, g = _element_gradients(terms, None, None, activation=activation)
    return [dx, moment * inverse(terms), total, g]


def _summands(terms: Terms, moment: Any, total: Any, activation: Formula | None) -> tuple[Any, Any]:
    """g d and g, or their sums over pixels if those are known."""
    if moment is not None:
        return moment, total
    g = pull(terms, activation)
    return g * deviation(terms), g


def _parameter_gradients(
    terms: Terms, moment: Any, total: Any, *, activation: Formula | None, axes: Axes
) -> list[Any]:
    moment, total = _summands(terms, moment, total, activation)
    return [sum_over(moment * inverse(terms), axes), sum_over(total, axes)]


def _constants(
    terms: Terms, moment: Any, total: Any, count: Any, *, activation: Formula | None, axes: Axes
) -> list[Any]:
    summands = _summands(terms, moment, total, activation)
    moment, total = (sum_over(times(each, terms.weight), axes) for each in summands)
    return formulas.slope_and_offset(terms, moment, total, 1 / count)


def _element_gradients(
    terms: Terms, slope: Any, offset: Any, *, activation: Formula | None
) -> list[Any]:
    g = pull(terms, activation)
    return [formulas.input_gradient(terms, g, slope, offset), g]
