"""What every kernel of `categorical` knows of a row: its weights, its options and its seed.

A row's masses are never held whole, and are always relative to some peak value, so that neither
huge nor subnormal weights lose anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import bf16, f64, i64, u32, u64
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import exact

TILE = 128
"""A row is summarised in tiles of this many weights. Like all that shapes a sum, it is the same
on every device."""

_ANY_INDEX = 1 << 62

TOP_P_SLACK = 1 - 2.0**-23
"""So that three of ten equal weights reach a top_p of 0.3, however that was rounded."""

NO_DRAW = -1
"""What a bad row gives."""

_OFFSET_STEP = 0x9E3779B97F4A7C15
"""Odd, so that no two offsets share a stream, and far from every small multiple of itself."""


class Cut(NamedTuple):
    """A place in the order of falling keys and then rising indices. Key 0 is never kept."""

    key: kl.Value
    last: kl.Value
    """The highest index that is kept among those with exactly that key."""

    @classmethod
    def of_all(cls) -> Cut:
        return cls(kl.constant(1, u64), kl.constant(_ANY_INDEX, i64))

    @classmethod
    def load(cls, cuts: kl.In, row: kl.Value) -> Cut:
        return cls(cuts.load(row, 0).bitcast(u64), cuts.load(row, 1))

    def store(self, cuts: kl.Out, row: kl.Value) -> None:
        """By a task's first thread. A third field starts at zero, for counting what is kept."""
        with kl.when(prefix.thread() == 0):
            for field, value in enumerate((self.key.bitcast(i64), self.last, 0)):
                cuts.store(row, field, value)

    def over_items(self) -> Cut:
        """A cut among tiles, as one among their items."""
        return Cut(self.key, kl.minimum(self.last, _ANY_INDEX // TILE) * TILE + TILE - 1)

    def keeps(self, keys: kl.Value, first: kl.Value) -> kl.Value:
        """Whether items that are numbered from `first` come at or before this place."""
        key = self.key.to(keys.dtype)
        tied = kl.minimum(kl.maximum(self.last - first.to(i64), -1), keys.lanes).to(kl.i32)
        return (keys > key) | ((keys == key) & (kl.iota(kl.i32, keys.lanes) <= tied))


def seed_value(seed: Any, *row: kl.Value) -> kl.Value:
    """64 bits from a number, from an array of one integer, or from two words, high one first."""
    if isinstance(seed, kl.Value):
        return seed
    if seed.shape[-1] == 1:
        return seed.load(*row, 0).to(i64)  # type: ignore[no-any-return]
    high, low = (seed.load(*row, word).to(u32).to(i64) for word in range(2))
    return high << 32 | low  # type: ignore[no-any-return]


def load_runs(
    array: kl.In, starts: Sequence[kl.Value], lanes: int, fill: float, dtype: kl.DType
) -> kl.Value:
    """Runs of a 1-D array from rising `starts`, end to end, with `fill` past the array's end."""
    size, loaded = array.shape[0], kl.var(kl.zeros(dtype, len(starts) * lanes))
    with kl.when(starts[-1] + lanes <= size):
        loaded.set(kl.concat([array.load(start, lanes=lanes).to(dtype) for start in starts]))
    with kl.otherwise():
        spans = [kl.Span(start, lanes, size - start) for start in starts]
        loaded.set(kl.concat([array.load(span, fill=fill).to(dtype) for span in spans]))
    return loaded.get()


class Rows(NamedTuple):
    """Views in a planner, and arrays in a kernel. An option is None, a number, or one a row."""

    weights: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any = None
    seed: Any = None
    """A number, or an array whose last axis has one integer or two words, for all rows or each."""
    period: Any = None
    """If given, a row's random stream is its number modulo this."""
    offset: Any = None

    @property
    def logits(self) -> bool:
        return False

    @property
    def count(self) -> Any:
        return math.prod(self.weights.shape[:-1])

    @property
    def length(self) -> Any:
        return self.weights.shape[-1]

    @property
    def real(self) -> kl.DType:
        return kl.compute_dtype(self.weights.dtype)

    @property
    def has_floor(self) -> bool:
        """Whether a row may be cut before top_p applies. A number for temperature is never 0."""
        return self.top_k is not None or isinstance(self.temperature, View | kl.Array)

    @property
    def is_filtered(self) -> bool:
        return self.has_floor or self.top_p is not None or self.min_p is not None

    @property
    def key_bits(self) -> int:
        return 16 if self.weights.dtype is bf16 else self.real.bits


class LogitRows(Rows):
    """A kernel is specialised on the type of a tuple."""

    @property
    def logits(self) -> bool:
        return True


class Row:
    """One of the `Rows`, inside a kernel. With `cuts`, the weights that it drops read as zero.

    A row of `cuts` has a `Cut`, a count, and with min_p the bits of `least` as a float64.
    """

    def __init__(self, rows: Rows, number: kl.Value, cuts: kl.In | None = None) -> None:
        self._place = place = tuple(kl.unravel(number, *rows.weights.shape[:-1]))
        self.rows, self.number = rows, number
        self.weights = self._find_weights()
        self.empty = -math.inf if rows.logits else 0.0
        self.temperature, self.top_k, self.top_p, self.min_p, self.offset = (
            option.load(*place) if isinstance(option, kl.Array) else option
            for option in (rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.offset)
        )
        self.cut = None if cuts is None else Cut.load(cuts, number)
        self.least: kl.Value | None = None
        """The least value that min_p keeps."""
        if cuts is not None and rows.min_p is not None:
            self.least = cuts.load(number, 3).bitcast(f64).to(rows.real)

    def _find_weights(self) -> kl.In:
        return self.rows.weights[self._place]  # type: ignore[no-any-return]

    def options_valid(self) -> kl.Value:
        valid = kl.constant(True, kl.boolean)
        if self.temperature is not None:
            valid &= (self.temperature.to(f64) >= 0) & (self.temperature.to(f64) < math.inf)
        if self.top_k is not None:
            valid &= self.top_k.to(f64) >= -1
        if self.top_p is not None:
            valid &= (self.top_p.to(f64) > 0) & (self.top_p.to(f64) <= 1)
        if self.min_p is not None:
            valid &= (self.min_p.to(f64) >= 0) & (self.min_p.to(f64) <= 1)
        if self.offset is not None:
            valid &= self.offset.to(i64) >= 0
        return valid

    def is_greedy(self) -> kl.Value:
        if isinstance(self.rows.temperature, kl.Array):
            return self.temperature.to(f64) == 0
        return kl.constant(False, kl.boolean)

    def most_kept(self) -> kl.Value:
        """By top_k and a temperature of 0. As uint64, -1 is more than any row has."""
        most = kl.constant(i64.limits[1], i64)
        if self.top_k is not None:
            given = kl.minimum(self.top_k.to(u64), i64.limits[1]).to(i64)
            most = kl.where(given == 0, most, given)
        return kl.where(self.is_greedy(), 1, most)

    def least_kept(self, peak: kl.Value) -> kl.Value:
        """By min_p, with the slack that top_p has."""
        fraction, real, wide = self.min_p.to(f64), self.rows.real, peak.to(f64)
        fraction = kl.where(fraction < 1, fraction * TOP_P_SLACK, fraction)
        depth = exact.log2(fraction)
        if self.temperature is not None:
            depth *= self.temperature.to(f64)
        if self.rows.logits:
            edge = wide + depth * exact.LN2
        else:
            edge = wide * (fraction if self.temperature is None else exact.exp2(depth))
        return kl.where(fraction > 0, exact.rounded_up(edge, real), self.empty)

    def store_least(self, cuts: kl.Out, peak: kl.Value) -> None:
        if self.min_p is not None:
            with kl.when(prefix.thread() == 0):
                cuts.store(self.number, 3, self.least_kept(peak).to(f64).bitcast(i64))

    def keeps(self, values: kl.Value, start: kl.Value) -> kl.Value:
        """Whether the filters keep values that are numbered from `start`."""
        kept = values > self.empty if self.cut is None else self.cut.keeps(self.keys(values), start)
        return kept if self.least is None else kept & (values >= self.least)

    def values(self, starts: Sequence[kl.Value], lanes: int) -> kl.Value:
        loaded = load_runs(self.weights, starts, lanes, self.empty, self.rows.real)
        if self.cut is None:
            return loaded
        runs = [loaded[run * lanes : (run + 1) * lanes] for run in range(len(starts))]
        return kl.concat(
            [
                kl.where(self.keeps(run, start), run, self.empty)
                for run, start in zip(runs, starts, strict=True)
            ]
        )

    def keys(self, values: kl.Value) -> kl.Value:
        """Integers that order as the values do, with 0 for those that cannot be drawn."""
        keys = exact.ordered_bits(values) >> self.rows.real.bits - self.rows.key_bits
        return kl.where(values > self.empty, keys, 0)

    def log_masses(self, values: kl.Value, peak: kl.Value) -> kl.Value:
        """log2 of `masses`, in the values' own type."""
        real, base = values.dtype, 1 / exact.LN2 if self.rows.logits else 1.0
        rate: kl.Value | float = base
        shrink: kl.Value | None = None
        if self.temperature is not None:
            temperature = self.temperature.to(f64)
            if self.rows.logits:  # a huge temperature brings back differences that would overflow
                shrink = kl.where(temperature > 2.0**64, kl.constant(2.0**-64, real), 1.0)
                temperature *= shrink.to(f64)
            # A finite, normal rate never meets a zero or an infinity to make NaN.
            most = 2.0 ** (exact.FORMATS[real].bias - 1)
            rate = kl.minimum(kl.maximum(base / temperature, 1 / most), most).to(real)
        peak = kl.where(peak > self.empty, peak, 1.0)
        if shrink is not None:
            return (values * shrink - peak * shrink) * rate
        if self.rows.logits:
            return (values - peak) * rate
        (whole, rest), (peak_whole, peak_rest) = exact.log2_parts(values), exact.log2_parts(peak)
        return kl.minimum((whole - peak_whole) + (rest - peak_rest), 0.0) * rate

    def masses(self, values: kl.Value, peak: kl.Value) -> kl.Value:
        """The probabilities of values up to `peak`, on the scale where that has about 1."""
        if self.rows.logits or self.temperature is not None:
            return exact.exp2(self.log_masses(values, peak))
        # The reciprocal of the peak itself could overflow, so a power of two goes first.
        word, fraction_bits, bias, _, _ = exact.FORMATS[peak.dtype]
        exponent = kl.minimum(peak.bitcast(word) >> fraction_bits, 2 * bias - 1)
        scale = (2 * bias - exponent << fraction_bits).bitcast(peak.dtype)
        return values * scale * (1 / kl.where(peak > 0, peak * scale, 1.0))

    def whole_masses(self, values: kl.Value, peak: kl.Value, unit: kl.Value) -> kl.Value:
        """As integers of at least 1, where the peak has `unit`. Their sums are exact."""
        scaled = self.masses(values, peak) * unit.to(values.dtype)
        return kl.maximum(scaled.to(i64, saturate=False), 1)

    def logprob(self, index: kl.Value, peak: kl.Value, total: kl.Value) -> kl.Value:
        """Of a draw, given the total of the masses that are kept. NaN if there was no draw."""
        value = self.weights.load(index.to(self.number.dtype), mask=index >= 0).to(f64)
        bits = self.log_masses(value, peak.to(f64)) - exact.log2(total.to(f64))
        return kl.where(index >= 0, lesser(bits * exact.LN2, 0.0), math.nan).to(kl.f32)

    def uniforms(self, index: kl.Value) -> list[kl.Value]:
        """Two float64 numbers between 0 and 1, for each index of each row."""
        seed, stream, period = self.rows.seed, self.number, self.rows.period
        row = self._place if isinstance(seed, kl.Array) and seed.ndim > 1 else ()
        if period is not None:
            stream = kl.divmod(stream, period)[1]
        if self.offset is not None:
            stream = stream.to(u64) + self.offset.to(u64) * _OFFSET_STEP
        bits = kl.random_bits(seed_value(seed, *row), index, stream)
        return [kl.uniform(each, f64) for each in bits]


def greater(left: kl.Value, right: kl.Value | float) -> kl.Value:
    """The maximum in one instruction, where NaN is found by other means."""
    return kl.where(left > right, left, right)


def lesser(left: kl.Value, right: kl.Value | float) -> kl.Value:
    return kl.where(left < right, left, right)
