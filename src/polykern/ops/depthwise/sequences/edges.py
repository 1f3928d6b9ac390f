"""The tokens that touch a state: the first few of a sequence, and the last few.

Places count from a sequence's first token, and negative ones lie in its initial state. One work
item does all of a sequence's reading before it writes the final state, which may be the same array.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.depthwise.sequences.general import Filters, each_span
from polykern.ops.depthwise.sequences.layer import Arithmetic, Arrays, Layer
from polykern.ops.depthwise.sequences.packing import offset_at, run_length


class States(NamedTuple):
    """A kernel's argument. The first three are (sequences, length, channels)."""

    initial: Any
    final: Any
    """Its gradient, going backward."""
    dinitial: Any
    ids: Any
    offsets: Any
    slots: Any
    positions: Any
    count: Any

    @classmethod
    def of(cls, layer: Layer) -> States:
        arrays = [
            each and each.permute(0, 2, 1) for each in (layer.state, layer.final, layer.dstate)
        ]
        places = layer.ids, layer.offsets, layer.slots, layer.positions
        return cls._make((*arrays, *places, layer.sequences))

    @property
    def length(self) -> Any:
        return (self.initial or self.final).shape[1]


class _Sequence(NamedTuple):
    x: kl.In
    states: States
    span: kl.Span
    slot: kl.Value
    row: kl.Index
    start: kl.Value
    length: kl.Value
    has_initial: kl.Condition = True
    has_final: kl.Condition = True
    turn: kl.Value | None = None
    """Where a ring holds place 0."""

    def input(self, place: kl.Value, dtype: kl.DType) -> kl.Value:
        token = self.x.load(self.row, self.start + place, self.span, mask=place >= 0).to(dtype)
        if self.states.initial is None:
            return token
        is_old = (place < 0) & self.has_initial
        old = self.states.initial.load(self.slot, self.in_state(place), self.span, mask=is_old)
        return kl.where(place < 0, old.to(dtype), token)

    def in_state(self, place: kl.Value) -> kl.Value:
        length = self.states.length
        return length + place if self.turn is None else (self.turn + place) % length  # type: ignore[no-any-return]

    def total(self, filters: Filters, copy: kl.Value, place: kl.Value) -> kl.Value:
        return filters.total(copy, lambda lag: self.input(place - lag, filters.arithmetic.real))

    def dz(self, filters: Filters, copy: kl.Value, place: kl.Value) -> kl.Value:
        found = kl.var(filters.zeros())
        with kl.when(kl.within(place, self.length)):
            dy = filters.arrays.y.load(self.row, self.start + place, copy, self.span)
            total = self.total(filters, copy, place) if filters.arithmetic.activation else dy
            found.set(filters.arithmetic.pull_back(total, dy.to(filters.arithmetic.real)))
        return found.get()

    def gradient(self, filters: Filters, place: kl.Value) -> kl.Value:
        """Of the input at a place, through y and through the final state."""
        total = filters.spread(lambda copy, lag: self.dz(filters, copy, place + lag))
        if (dfinal := self.states.final) is not None:
            at = place - self.length + dfinal.shape[1]
            kept = dfinal.load(self.slot, at, self.span, mask=(at >= 0) & self.has_final)
            total += kept.to(total.dtype)
        return total


def _ends(
    x: kl.In, states: States, index: kl.Value, span: kl.Span, taps: kl.Index
) -> tuple[_Sequence, _Sequence]:
    """The sequence that takes an initial state, and the one that leaves a final state."""
    zero = kl.zeros(index.dtype)
    tokens = x.shape[1] + zero
    whole = _Sequence(x, states, span, index, index, zero, tokens)
    if states.offsets is not None:
        start, end = (offset_at(states.offsets, index + at, tokens) for at in (0, 1))
        whole = whole._replace(row=0, start=start, length=kl.maximum(end - start, 0))
    if states.ids is None:
        return whole, whole
    # A row's first and last sequences, each followed only as far as its state matters.
    ids, most, stop = states.ids[index], 2 * taps + states.length, kl.var(tokens)
    for _ in kl.loop_while(lambda: ids.load(stop.get() - 1, mask=stop.get() > 0) < 0):
        stop.add(-1)
    length = run_length(ids, stop.get() - 1, -1, most)
    is_one = length == stop.get()
    first = whole._replace(length=run_length(ids, zero, 1, most), has_final=is_one)
    return first, whole._replace(start=stop.get() - length, length=length, has_initial=is_one)


def _keep_last_inputs(last: _Sequence) -> None:
    final, size = last.states.final, last.states.length
    if last.turn is None:
        for at in kl.loop(size):
            final.store(last.slot, at, last.span, last.input(last.length - size + at, final.dtype))
        return
    for place in kl.loop(kl.maximum(last.length - size, 0), last.length):
        final.store(last.slot, last.in_state(place), last.span, last.input(place, final.dtype))


@kl.kernel
def causal_edges(
    arrays: Arrays, states: States, heads: kl.Value, *, arithmetic: Arithmetic, lanes: int
) -> None:
    """Writes y for the first `heads` tokens of each sequence, and the final states."""
    x, y, (multiplier, taps, channels) = arrays.x, arrays.y, arrays.weight.shape
    for index, span in each_span(states.count, channels, lanes):
        first, last = _ends(x, states, index, span, taps)
        filters, exists = Filters(arrays, span, arithmetic), kl.constant(True, kl.boolean)
        if states.slots is not None:
            slot = states.slots.load(index).to(kl.i64)
            exists = (slot >= 0) & (slot < states.initial.shape[0].to(kl.i64))
            first = last = first._replace(slot=slot.to(index.dtype))
            with kl.when(~exists):  # padding gives zeros, and an unchecked mistake shows itself
                filler = kl.where(slot < 0, filters.zeros(), math.nan).to(y.dtype)
                for item in kl.loop(first.length * multiplier):
                    y.store(index, *kl.divmod(item, multiplier), span, filler)
        if states.positions is not None:
            turn = states.positions.load(index).to(kl.i64) % states.length.to(kl.i64)
            first = last = first._replace(turn=turn.to(index.dtype))
        with kl.when(exists):
            for place in kl.loop(kl.minimum(first.length, heads)):
                for copy in kl.loop(multiplier):
                    found = arithmetic.activate(first.total(filters, copy, place))
                    y.store(first.row, first.start + place, copy, span, found.to(y.dtype))
            if states.final is not None:
                _keep_last_inputs(last)


@kl.kernel
def last_inputs(x: kl.In, states: States, *, lanes: int) -> None:
    for index, span in each_span(states.count, x.shape[2], lanes):
        _keep_last_inputs(_ends(x, states, index, span, 0)[1])


@kl.kernel
def causal_edge_inputs(
    arrays: Arrays, states: States, heads: kl.Value, *, arithmetic: Arithmetic, lanes: int
) -> None:
    """Writes the initial states' gradient, and dx anew wherever a state has a part in it."""
    dx, dinitial, (_, taps, channels) = arrays.dx, states.dinitial, arrays.weight.shape

    def write(sequence: _Sequence, start: kl.Index, stop: kl.Value) -> None:
        for place in kl.loop(start, stop):
            found, span = sequence.gradient(filters, place), sequence.span
            dx.store(
                sequence.row, sequence.start + place, span, found.to(dx.dtype), mask=place >= 0
            )
            if dinitial is not None:
                at = sequence.slot, sequence.in_state(place), span
                dinitial.store(*at, found.to(dinitial.dtype), mask=place < 0)

    for index, span in each_span(states.count, channels, lanes):
        first, last = _ends(arrays.x, states, index, span, taps)
        filters = Filters(arrays, span, arithmetic)
        if dinitial is not None:
            write(first, -states.length, kl.minimum(first.length, heads))
        if states.final is not None:
            write(last, kl.maximum(last.length - states.length, 0), last.length)


@kl.kernel
def causal_edge_weights(
    arrays: Arrays, states: States, heads: kl.Value, *, arithmetic: Arithmetic, lanes: int
) -> None:
    """The sums of dw and db over the tokens that the main kernel passed over."""
    groups, (multiplier, taps, channels) = arrays.partials.shape[0], arrays.weight.shape
    for item, span in each_span(groups * (taps + 1) * multiplier, channels, lanes):
        group, tap, copy = kl.unravel(item, groups, taps + 1, multiplier)
        filters = Filters(arrays, span, arithmetic)
        total = kl.var(filters.zeros())
        for index in kl.loop(group, states.count, groups):
            first, _ = _ends(arrays.x, states, index, span, taps)
            for place in kl.loop(kl.minimum(first.length, heads)):
                value = first.input(place - kl.maximum(taps - 1 - tap, 0), arithmetic.real)
                dz = first.dz(filters, copy, place)
                total.set(kl.fma(dz, kl.where(tap < taps, value, 1), total.get()))
        filters.store_sum(group, tap, copy, total.get())
