"""Main kernels for any filter length and multiplier, and what they share with `edges`.

Arrays have their channels last: x is (N, T, C), y (N, T, M, C), and the weight (M, taps, C).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import common_factor
from polykern.core.targets import Target
from polykern.ops.depthwise.sequences.layer import Arithmetic, Arrays, Layer
from polykern.ops.depthwise.sequences.packing import Pieces, Reach

ByLag = Callable[[kl.Value], kl.Value]


def channels_last(layer: Layer) -> Arrays:
    y = layer.y.split(1, *layer.weight.shape[:2]).permute(0, 3, 2, 1)
    x, dx = (each and each.permute(0, 2, 1) for each in (layer.x, layer.dx))
    return Arrays(x, y, layer.weight.permute(1, 2, 0), layer.bias and layer.bias.permute(1, 0), dx)


def each_span(items: Any, channels: kl.Value, lanes: int) -> Iterator[tuple[kl.Value, kl.Span]]:
    """Each item with each vector of channels, across `Launch.over(span_count(...))`."""
    per_item = channels // lanes
    for index in kl.each(items * per_item):
        item, place = kl.divmod(index, per_item)
        yield item, kl.Span(place * lanes, lanes)


def span_count(items: int, channels: int, lanes: int) -> int:
    return items * (channels // lanes)


def span_lanes(channels: int, real: kl.DType, target: Target) -> int:
    """They divide the channels, since a masked access to a strided array is slow."""
    return common_factor(target.lanes(real), channels) if target.model == "simd" else 1


class Filters(NamedTuple):
    """Those of one vector of channels, read from memory as they are needed."""

    arrays: Arrays
    span: kl.Span
    arithmetic: Arithmetic

    def total(self, copy: kl.Value, input_at: ByLag) -> kl.Value:
        bias = self.arrays.bias
        start = self.arithmetic.parameter(bias.load(copy, self.span)) if bias else self.zeros()
        return self._weighted(start, copy, input_at)

    def spread(self, dz_at: Callable[[kl.Value, kl.Value], kl.Value]) -> kl.Value:
        """dx of a token, given dz of each copy some tokens later."""
        total = kl.var(self.zeros())
        for copy in kl.loop(self.arrays.weight.shape[0]):
            total.set(self._weighted(total.get(), copy, lambda lag: dz_at(copy, lag)))  # noqa: B023
        return total.get()

    def zeros(self) -> kl.Value:
        return kl.zeros(self.arithmetic.real, self.span.lanes)

    def store_sum(self, group: kl.Value, tap: kl.Value, copy: kl.Value, total: kl.Value) -> None:
        partials, (multiplier, _, channels) = self.arrays.partials, self.arrays.weight.shape
        by_copy = partials[group, tap].restride((multiplier, channels), (1, multiplier))
        by_copy.store(copy, self.span, total)

    def _weighted(self, start: kl.Value, copy: kl.Value, value_at: ByLag) -> kl.Value:
        weight, total = self.arrays.weight, kl.var(start)
        for tap in kl.loop(weight.shape[1]):
            factor = self.arithmetic.parameter(weight.load(copy, tap, self.span))
            total.set(kl.fma(value_at(weight.shape[1] - 1 - tap), factor, total.get()))
        return total.get()


def _inputs(filters: Filters, row: kl.Value, token: kl.Value, reach: kl.Value) -> ByLag:
    def input_at(lag: kl.Value) -> kl.Value:
        exists = (lag.to(kl.i32) <= reach) & (lag <= token)
        loaded = filters.arrays.x.load(row, token - lag, filters.span, mask=exists)
        return loaded.to(filters.arithmetic.real)  # type: ignore[no-any-return]

    return input_at


@kl.kernel
def causal_totals(
    arrays: Arrays, reach: Reach, dz: kl.Out | None, *, arithmetic: Arithmetic, lanes: int
) -> None:
    """Writes y, or else dz."""
    (rows, tokens, channels), (multiplier, taps, _) = arrays.x.shape, arrays.weight.shape
    for item, span in each_span(rows * tokens, channels, lanes):
        row, token = kl.divmod(item, tokens)
        filters, own = Filters(arrays, span, arithmetic), reach.at(row, token, taps)
        for copy in kl.loop(multiplier):
            total, place = (
                filters.total(copy, _inputs(filters, row, token, own)),
                (row, token, copy),
            )
            if dz:
                found = arithmetic.pull_back(total, arrays.y.load(*place, span).to(total.dtype))
            else:
                found = arithmetic.activate(total)
            out = dz or arrays.y
            out.store(*place, span, kl.where(own >= 0, found, 0).to(out.dtype))


@kl.kernel
def causal_grad_input(
    arrays: Arrays, reach: Reach, dz: kl.In, *, arithmetic: Arithmetic, lanes: int
) -> None:
    (rows, tokens, channels), taps = arrays.x.shape, arrays.weight.shape[1]

    def gather(row: kl.Value, token: kl.Value, span: kl.Span) -> None:
        def dz_at(copy: kl.Value, lag: kl.Value) -> kl.Value:
            exists = lag.to(kl.i32) <= reach.at(row, token + lag, taps)
            return dz.load(row, token + lag, copy, span, mask=exists).to(arithmetic.real)

        total = Filters(arrays, span, arithmetic).spread(dz_at)
        arrays.dx.store(row, token, span, total.to(arrays.dx.dtype))

    for item, span in each_span(rows * tokens, channels, lanes):
        gather(*kl.divmod(item, tokens), span)


@kl.kernel
def causal_grad_weight(
    arrays: Arrays, reach: Reach, dz: kl.In, pieces: Pieces, *, arithmetic: Arithmetic, lanes: int
) -> None:
    (_, tokens, channels), (multiplier, taps, _) = arrays.x.shape, arrays.weight.shape
    for item, span in each_span(pieces.groups * (taps + 1) * multiplier, channels, lanes):
        group, tap, copy = kl.unravel(item, pieces.groups, taps + 1, multiplier)
        filters = Filters(arrays, span, arithmetic)
        total = kl.var(filters.zeros())
        for row, start, end in pieces.of_group(group, tokens):
            for token in kl.loop(start, end):
                own = reach.at(row, token, taps)
                value = _inputs(filters, row, token, own)(kl.maximum(taps - 1 - tap, 0))
                factor = dz.load(row, token, copy, span, mask=own >= 0).to(arithmetic.real)
                total.set(kl.fma(factor, kl.where(tap < taps, value, 1), total.get()))
        filters.store_sum(group, tap, copy, total.get())
