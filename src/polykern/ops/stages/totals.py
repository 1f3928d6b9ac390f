"""Sums and moments inside a kernel: accumulating them, and merging partial ones.

Moments are a count, a mean, and the sum of squared deviations from that mean. They are merged by
Chan's rule, so neither a large mean nor an outlier cancels any digits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from polykern import lang as kl
from polykern.ops.stages.stage import Total

Partial: TypeAlias = list[kl.Value]
"""The totals of some elements: a slot for each sum, and (count, mean, deviations) for moments.
All zeros stand for no elements. A count may be a scalar beside vectors."""


def slot_dtypes(totals: Sequence[Total]) -> list[kl.DType]:
    return [total.dtype for total in totals for _ in range(3 if total.moments else 1)]


def widened(totals: Sequence[Total]) -> tuple[Total, ...]:
    """In float64, which keeps a long chain of merges accurate, and is cheap on a CPU."""
    return tuple(Total(kl.f64, each.moments) if each.dtype.is_float else each for each in totals)


def by_total(totals: Sequence[Total], partial: Partial) -> list[Partial]:
    slots = iter(partial)
    return [[next(slots) for _ in range(3 if total.moments else 1)] for total in totals]


def merge(totals: Sequence[Total], first: Partial, second: Partial) -> Partial:
    """In the dtypes of `first`."""
    second = [slot.to(like.dtype) for slot, like in zip(second, first, strict=True)]
    merged: Partial = []
    for left, right in zip(by_total(totals, first), by_total(totals, second), strict=True):
        merged += [left[0] + right[0]] if len(left) == 1 else _merge_moments(left, right)
    return merged


def _merge_moments(left: Partial, right: Partial) -> Partial:
    count, step = left[0] + right[0], right[1] - left[1]
    share = kl.where(left[0] == 0, 1, right[0] * _inverse(count))
    deviations = kl.fma(step * (left[0] * share), step, left[2] + right[2])
    return [count, kl.fma(step, share, left[1]), deviations]


def _inverse(count: kl.Value) -> kl.Value:
    count = kl.where(count == 0, 1, count)
    return kl.approximate_reciprocal(count) if count.dtype is kl.f32 else 1 / count


def merge_all(totals: Sequence[Total], partials: Sequence[Partial]) -> Partial:
    """Pairwise, in a fixed order."""
    if len(partials) == 1:
        return partials[0]
    half = len(partials) // 2
    return merge(totals, merge_all(totals, partials[:half]), merge_all(totals, partials[half:]))


def merge_lanes(totals: Sequence[Total], partial: Partial) -> Partial:
    """One scalar for each slot. The first lane must have elements if any has."""
    merged: Partial = []
    for counts, *moments in by_total(totals, partial):
        merged.append(count := kl.sum(counts))
        if moments:
            means, deviations = moments
            offsets = kl.where(counts == 0, 0, means - means[0])
            step = kl.sum(counts * offsets) * _inverse(count)
            apart = offsets - step
            merged += [means[0] + step, kl.sum(kl.fma(counts * apart, apart, deviations))]
    return merged


class Running:
    """A partial that a loop merges others into."""

    def __init__(self, totals: Sequence[Total], lanes: int = 1) -> None:
        self._totals = totals
        self._slots = [kl.var(kl.zeros(dtype, lanes)) for dtype in slot_dtypes(totals)]

    def get(self) -> Partial:
        return [slot.get() for slot in self._slots]

    def clear(self) -> None:
        for slot in self._slots:
            slot.set(0)

    def merge(self, partial: Partial) -> None:
        for slot, value in zip(self._slots, merge(self._totals, self.get(), partial), strict=True):
            slot.set(value)


class Accumulator:
    """Takes elements, a vector at a time, and keeps separate totals for each lane.

    Moments are sums of differences from a centre, which starts as the first element. Call
    `recentre` every few dozen elements, so that it follows the mean. With `ragged`, masks may
    differ between lanes. If they are `merged`, all the lanes share their totals, which saves
    registers.
    """

    def __init__(
        self, totals: Sequence[Total], lanes: int, ragged: bool = False, merged: bool = False
    ) -> None:
        self._lanes, held = lanes, 1 if merged else lanes
        self._parts = [
            _Moments(total.dtype, held, ragged) if total.moments else _Sum(total.dtype, held)
            for total in totals
        ]

    def add(
        self, values: Sequence[kl.Value], mask: kl.Condition = True, may_be_first: bool = True
    ) -> None:
        """One value for each total. Lanes where `mask` is false do not count."""
        for part, value in zip(self._parts, values, strict=True):
            part.add(kl.splat(value, self._lanes), mask, may_be_first)

    def clear(self) -> None:
        for part in self._parts:
            for variable in vars(part).values():
                variable.set(0)

    def recentre(self) -> None:
        for part in self._parts:
            if isinstance(part, _Moments):
                part.recentre()

    def get(self) -> Partial:
        return [slot for part in self._parts for slot in part.get()]


def mean_of(total: kl.Value, count: kl.Value) -> kl.Value:
    """As exact as a division, so that equal elements leave no deviation, and much shorter."""
    inverse = 1 / count
    rough = total * inverse
    return kl.where(kl.isinf(rough), rough, kl.fma(kl.fma(-rough, count, total), inverse, rough))


def plus(total: kl.Value, term: kl.Value) -> kl.Value:
    """In one instruction, even if the term is a product."""
    if term.node.op == "mul" and term.dtype.is_float:
        left, right = map(kl.Value, term.node.args)
        return kl.fma(left, right, total)
    return total + term


def _add_where(mask: kl.Condition, variable: kl.Variable, term: kl.Value) -> None:
    """A GPU masks a multiply-add for nothing, but needs a further instruction to mask a sum."""
    total = variable.get()
    term = kl.sum(term) if total.lanes == 1 else term
    if mask is not True and term.dtype is kl.f32 and term.node.op != "mul":
        variable.set(kl.where(mask, kl.fma(term, 1.0, total), total))
    else:
        variable.set(kl.where(mask, plus(total, term), total))


class _Sum:
    def __init__(self, dtype: kl.DType, lanes: int) -> None:
        self.sum = kl.var(kl.zeros(dtype, lanes))

    def add(self, value: kl.Value, mask: kl.Condition, first: bool) -> None:
        _add_where(mask, self.sum, value)

    def get(self) -> Partial:
        return [self.sum.get()]


class _Moments(_Sum):
    def __init__(self, dtype: kl.DType, lanes: int, ragged: bool) -> None:
        super().__init__(dtype, lanes)
        self.count = kl.var(kl.zeros(dtype, lanes if ragged else 1))
        self.centre, self.squares = (kl.var(kl.zeros(dtype, lanes)) for _ in range(2))

    def add(self, value: kl.Value, mask: kl.Condition, first: bool) -> None:
        lanes = self.centre.get().lanes
        if first:
            is_first = (self.count.get() == 0) & mask
            self.centre.set(kl.where(is_first, value[:lanes], self.centre.get()))
        difference = value - self.centre.get()
        each = kl.constant(value.lanes // lanes, value.dtype, self.count.get().lanes)
        _add_where(mask, self.count, each)
        _add_where(mask, self.sum, difference)
        _add_where(mask, self.squares, difference * difference)

    def recentre(self) -> None:
        """What rounding leaves of the mean stays in the sum, so nothing drifts."""
        count, old, total = self.count.get(), self.centre.get(), self.sum.get()
        new = kl.fma(total, _inverse(count), old)
        left = kl.fma(old - new, count, total)
        self.squares.set(kl.fma(old - new, total + left, self.squares.get()))
        self.centre.set(new)
        self.sum.set(left)

    def get(self) -> Partial:
        count, total = self.count.get(), self.sum.get()
        offset = total * _inverse(count)
        return [count, self.centre.get() + offset, kl.fma(-offset, total, self.squares.get())]
