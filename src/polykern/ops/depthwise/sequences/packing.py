"""A token's reach: how many of the tokens before it belong to its sequence, up to taps - 1.

It is -1 for a token that the main kernel must pass over. That is padding, or the head of a
sequence that has a state, which `edges` serves. Kernels mask with it, and never multiply by zero,
so that a NaN stays in its own sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import Target
from polykern.ops.depthwise.sequences.layer import Layer
from polykern.ops.scratch import Scratch
from polykern.runtime.plans import Launch

_ROW_MULTIPLE = 8
_MOST_TAPS_IN_A_BYTE = 128
_WORDS = {1: kl.i8, 2: kl.i16, 4: kl.i32, 8: kl.i64}

Masks = tuple[kl.Value, Callable[[], list[kl.Value]]]
"""Whether a tile needs no masks, and a way to get its reaches if it does."""


class Reach(NamedTuple):
    """A kernel's argument."""

    table: Any
    """(rows, tokens rounded up), or None if each row is one sequence."""
    heads: Any
    tokens: Any

    def at(self, row: kl.Index, token: kl.Value, taps: Any) -> kl.Value:
        """Of any token from 0 on. Before a row's start the inputs read as zeros."""
        if self.table is not None:
            found: kl.Value = self.table.load(row, token, mask=token < self.tokens, fill=-1)
            return found.to(kl.i32)
        inside = (token >= self.heads) & (token < self.tokens)
        return kl.where(inside, taps - 1 + kl.zeros(token.dtype), -1).to(kl.i32)

    def of_tile(self, row: kl.Index, first: kl.Value, count: int, taps: int) -> Masks:
        """For 1, 2, 4 or 8 tokens that start at a multiple of their count."""
        if self.table is None:
            is_whole = (first >= self.heads) & (first + count <= self.tokens)
            return is_whole, lambda: [self.at(row, first + at, taps) for at in range(count)]
        found = self.table.load(row, first, lanes=count, mask=first < self.tokens, fill=-1)
        whole = int.from_bytes(bytes([taps - 1] * count))
        is_whole = found.bitcast(_WORDS[count]) == whole
        return is_whole, lambda: [found[at].to(kl.i32) for at in range(count)]


def measure(layer: Layer, target: Target, scratch: Scratch) -> tuple[Reach, list[Launch]]:
    rows, _, tokens = layer.x.shape
    if not layer.is_packed:
        return Reach(None, layer.heads, tokens), []
    dtype = kl.i8 if layer.taps <= _MOST_TAPS_IN_A_BYTE else kl.i32
    table = scratch.take(dtype, rows, round_up(tokens, _ROW_MULTIPLE))
    kernel = measure_reach(layer.ids, layer.offsets, table, tokens, layer.taps, layer.heads)
    launch = Launch.over(table.size, kernel, target)
    return Reach(table.aligned(_ROW_MULTIPLE), layer.heads, tokens), [launch]


@kl.kernel
def measure_reach(
    ids: kl.In | None,
    offsets: Any,
    table: kl.Out,
    tokens: kl.Value,
    taps: kl.Value,
    heads: kl.Value,
) -> None:
    for item in kl.each(table.shape[0] * table.shape[1]):
        row, token = kl.divmod(item, table.shape[1])
        reach = kl.var(kl.constant(-1, token.dtype))
        with kl.when(token < tokens):
            if ids is not None:
                before = run_length(ids[row], token, -1, taps) - 1
                is_head = (before == token) & (token < heads)
            else:
                before = _place_in_sequence(offsets, token, tokens)
                is_head = before < heads
            before = kl.where(before == token, taps, before)  # a row has zeros before it
            reach.set(kl.where(is_head, -1, kl.minimum(before, taps - 1)))
        table.store(row, token, reach.get().to(table.dtype))


def run_length(ids: kl.In, first: kl.Value, step: int, most: kl.Value) -> kl.Value:
    """How many tokens from `first` on, in the direction of `step`, share its id. 0 for padding."""

    def id_at(count: kl.Index) -> kl.Value:
        token = first + step * count
        return ids.load(token, mask=kl.within(token, ids.shape[0]), fill=-1)

    own, count = id_at(0), kl.var(kl.zeros(first.dtype))
    for _ in kl.loop_while(lambda: (count.get() < most) & (own >= 0) & (id_at(count.get()) == own)):
        count.add(1)
    return count.get()


def offset_at(offsets: kl.In, index: kl.Index, tokens: kl.Value) -> kl.Value:
    """Within the row, whatever an unchecked array holds."""
    return kl.clamp(offsets.load(index).to(kl.i64), 0, tokens.to(kl.i64)).to(tokens.dtype)


def _place_in_sequence(offsets: kl.In, token: kl.Value, tokens: kl.Value) -> kl.Value:
    """Or -1 outside every sequence. It finds the last offset that is not past the token."""
    low, high = kl.var(kl.zeros(token.dtype)), kl.var(offsets.shape[0] + kl.zeros(token.dtype))
    for _ in kl.loop_while(lambda: high.get() - low.get() > 1):
        middle = (low.get() + high.get()) >> 1
        is_before = offset_at(offsets, middle, tokens) <= token
        low.set(kl.where(is_before, middle, low.get()))
        high.set(kl.where(is_before, high.get(), middle))
    place = token - offset_at(offsets, low.get(), tokens)
    return kl.where((place >= 0) & (high.get() < offsets.shape[0]), place, -1)


class Pieces(NamedTuple):
    """Rows cut into pieces, and consecutive pieces in groups. A group shares its sums of dw."""

    length: Any
    per_row: Any
    per_group: Any
    count: Any

    @classmethod
    def of(cls, layer: Layer, length: int, per_group: int) -> Pieces:
        rows, _, tokens = layer.x.shape
        per_row = ceil_div(tokens, length)
        return cls(length, per_row, per_group, rows * per_row)

    @property
    def groups(self) -> Any:
        return ceil_div(self.count, self.per_group)

    def of_group(self, group: kl.Value, tokens: kl.Value) -> Iterator[tuple[kl.Value, ...]]:
        """The row, the first token and the end of each."""
        start = group * self.per_group
        for piece in kl.loop(start, kl.minimum(start + self.per_group, self.count)):
            row, place = kl.divmod(piece, self.per_row)
            yield row, place * self.length, kl.minimum((place + 1) * self.length, tokens)
