"""The launches that filter long rows and total them, level by level."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern.core.dtypes import i64
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.sampling import draws, shortlist
from polykern.ops.sampling.filters import apply_filters, filter_few
from polykern.ops.sampling.rows import TILE, Rows
from polykern.ops.sampling.tiles import Level, launch_tiles, weigh_tiles
from polykern.ops.scratch import Scratch
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan


class Weighing:
    def __init__(
        self,
        rows: Rows,
        target: Target,
        *,
        few_kept: bool,
        by_bins: bool,
        verdicts: View | None = None,
        results: draws.Results | None = None,
    ) -> None:
        """Given `results`, the last launch also draws."""
        self.scratch, count = Scratch(), rows.count
        take, sizes = self.scratch.take, [ceil_div(rows.length, TILE)]
        while len(sizes) == 1 or sizes[-1] > 1:
            sizes.append(ceil_div(sizes[-1], draws.SECTION))
        self.levels = levels = [
            Level(take(rows.real, count, n), take(rows.real, count, n), take(i64, count, n))
            for n in sizes[:-1]
        ]
        levels.append(Level(take(rows.real, count, 1), take(rows.real, count, 1), None))
        # So that every kind of seed shares the kernels that draw nothing. The host checks a number.
        offset = rows.offset if isinstance(rows.offset, View) else None
        unseeded = rows._replace(seed=None, period=None, offset=offset)
        tiles, self.cuts = levels[0]._replace(ends=None), None
        self._launches = [launch_tiles(weigh_tiles(unseeded, tiles, verdicts), tiles, target)]
        if rows.is_filtered:
            self.cuts = cuts = take(i64, count, 3 if rows.min_p is None else 4)
            if few_kept and shortlist.serves(count, sizes[0], target):
                ends = results is not None and len(levels) == 2
                self._launches.append(filter_few(rows, levels, cuts, results if ends else None))
                if ends:
                    return
            else:
                self._launches += apply_filters(unseeded, levels, cuts, take, target, by_bins)
        rows = unseeded if results is None else rows
        self._launches += draws.total_levels(rows, levels, self.cuts, results, target)

    def followed_by(self, launches: Sequence[Launch]) -> Plan:
        return Plan([*self._launches, *launches], [self.scratch.whole()])


def register_planners(op: Operator, plan: Callable[[Call, Target, bool], Plan]) -> None:
    """`plan` is told whether top_p may use bins, whose 64-bit atomics some devices refuse."""

    @op.planner("simd", "simt")
    def by_tiles(call: Call, target: Target) -> Plan:
        return plan(call, target, True)

    @op.planner("simt")
    def by_radix_selection(call: Call, target: Target) -> Plan:
        return plan(call, target, False)
