"""top_k and top_p: cuts in the order of the weights, with ties going to the lower index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling.draws import total_levels
from polykern.ops.sampling.rows import Row, Rows, load_runs
from polykern.ops.sampling.tiles import Level, weigh
from polykern.runtime.plans import Launch


class ByWeight(NamedTuple):
    """A ranking. `whole` is the last level, if masses matter, and `unit` the mass of its peak."""

    rows: Rows
    peaks: Any
    whole: Level | None
    unit: Any

    @property
    def key_bits(self) -> int:
        return self.rows.key_bits

    @property
    def length(self) -> Any:
        return self.rows.length

    @property
    def tiles(self) -> Any:
        return self.peaks.shape[1]

    def row(self, number: kl.Value) -> _RankedRow:
        return _RankedRow(self, number)


class _RankedRow:
    def __init__(self, ranking: ByWeight, number: kl.Value) -> None:
        self._row = row = Row(ranking.rows, number)
        self._peaks, self._unit = ranking.peaks[number], ranking.unit
        if ranking.whole is None:
            self.good, self.count = row.options_valid(), row.most_kept()
        else:
            self.good, self.fraction = ranking.whole.sums.load(number, 0) > 0, row.top_p.to(f64)
            self._peak = ranking.whole.peaks.load(number, 0)

    def tile_keys(self, start: kl.Value, lanes: int) -> kl.Value:
        row = self._row
        return row.keys(load_runs(self._peaks, [start], lanes, row.empty, row.rows.real))

    def items(self, start: kl.Value, lanes: int) -> tuple[kl.Value, Callable[[], kl.Value]]:
        values = self._row.values([start], lanes)

        def masses() -> kl.Value:
            scaled = self._row.masses(values, self._peak) * self._unit.to(values.dtype)
            return kl.maximum(scaled.to(i64, saturate=False), 1)

        return self._row.keys(values), masses


def apply_filters(
    rows: Rows, levels: Sequence[Level], cuts: View, take: Callable[..., View], target: Target
) -> list[Launch]:
    """Find the cuts, and then weigh the tiles again without what they drop."""
    launches, tiles = [], levels[0]
    if rows.top_k is not None:
        ranking = ByWeight(rows, tiles.peaks, None, None)
        for goal in "tiles", "count":
            launches += selection.select(ranking, cuts, goal, take, target)
    if rows.top_p is not None:
        ranking = ByWeight(rows, tiles.peaks, levels[-1], 2.0 ** (62 - rows.length.bit_length()))
        launches += total_levels(rows, levels, None, None, target)
        goal = "mass" if rows.top_k is None else "further mass"
        launches += selection.select(ranking, cuts, goal, take, target)
    return [*launches, weigh(rows, tiles, cuts, target)]
