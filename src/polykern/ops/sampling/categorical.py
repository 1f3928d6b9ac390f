"""The operator behind `categorical`: the checks that need no data, and the plans.

Draws depend on which of the two methods serves a call, so that depends on its shapes alone.
"""

from __future__ import annotations

import math
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, INTEGERS, DType, i64, u8, u16
from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import Target
from polykern.core.views import ALIGNMENT, View
from polykern.ops.sampling import draws, short
from polykern.ops.sampling.arguments import per_row, seed_operand
from polykern.ops.sampling.filters import apply_filters
from polykern.ops.sampling.race import draw_by_race
from polykern.ops.sampling.rows import TILE, LogitRows, Rows
from polykern.ops.sampling.tiles import Level, weigh
from polykern.runtime.operators import Call, operator
from polykern.runtime.plans import Decline, Plan
from polykern.runtime.reports import ReportingCall

_FEW_DRAWS = 32
"""The task that finishes a row's sums takes up to this many draws itself, which saves a launch."""
_DRAWS_PER_TILE_FOR_SHORTCUTS = 4
_SHORTEST_FOR_MANY_TABLES, _MANY_TABLES = 32, 4096
"""Shorter rows would have tables larger than themselves."""


@operator(name="categorical")
def draw(
    weights: View,
    seed: Any,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    *,
    samples: int,
    replacement: bool,
    logits: bool,
    check: bool,
    few_kept: bool = False,
) -> Call:
    """Gives the indices and, with `check`, whether each row is bad.

    `few_kept` promises that top_k is a number from 1 to `shortlist.MOST`.
    """
    caller = "categorical"
    options.dtype(caller, "the dtype of weights", weights.dtype, FLOATS)
    if weights.ndim == 0 or weights.shape[-1] == 0:
        raise ValueError(f"{caller}: weights need at least one category, got shape {weights.shape}")
    batch, length = weights.shape[:-1], weights.shape[-1]
    if samples > length and not replacement:
        raise ValueError(
            f"{caller}: without replacement, num_samples must be at most the {length} categories, "
            f"got {samples}"
        )

    def option(name: str, value: Any, dtypes: tuple[DType, ...]) -> Any:
        if isinstance(value, View) and value.shape == (*batch, 1):
            value = value.restride(batch, value.strides[:-1])
        return per_row(caller, name, value, batch, dtypes)

    rows = (LogitRows if logits else Rows)(
        weights.aligned(TILE),
        option("temperature", temperature, (*FLOATS, *INTEGERS)),
        option("top_k", top_k, INTEGERS),
        option("top_p", top_p, (*FLOATS, *INTEGERS)),
        seed_operand(caller, seed),
    )
    indices, count = View.dense("indices", i64, [*batch, samples]), math.prod(batch)
    faults = View.dense("faults", u8, [count]) if check and samples else None
    results = draws.Results(indices.restride([count, samples], [samples, 1]), faults)
    race = samples > 1 and not replacement
    return ReportingCall(
        (indices, faults), rows=rows, results=results, race=race, few_kept=few_kept, report=faults
    )


@draw.planner("simd", "simt")
def short_rows(call: Call, target: Target) -> Plan | Decline:
    (count, samples), length = call.results.indices.shape, call.rows.length
    if length > short.LONGEST:
        return Decline(f"takes rows of up to {short.LONGEST} weights")
    if call.race:
        kernel = short.draw_short_without_replacement(call.rows, call.results)
        return Plan([draws.launch_items(count, kernel, target)])
    batches = ceil_div(samples, short.DRAWS_PER_THREAD)
    if batches > 1 and (count <= _MANY_TABLES or length >= _SHORTEST_FOR_MANY_TABLES):
        return Decline("so many draws repay tables")
    kernel = short.draw_short_with_replacement(call.rows, call.results)
    return Plan([draws.launch_items(count * batches, kernel, target)])


class _Scratch:
    """Many arrays in one allocation, since each takes the host as long as half a launch."""

    def __init__(self) -> None:
        self._bytes = 0

    def take(self, dtype: DType, *shape: int) -> View:
        dense = View.dense("scratch", dtype, shape)
        view = dense.restride(dense.shape, dense.strides, self._bytes // dtype.itemsize)
        self._bytes += round_up(view.nbytes, ALIGNMENT)
        return view

    def whole(self) -> View:
        return View.dense("scratch", i64, [self._bytes // 8])


@draw.planner("simd", "simt")
def by_tiles(call: Call, target: Target) -> Plan:
    rows, results, scratch = call.rows, call.results, _Scratch()
    (count, samples), take = results.indices.shape, scratch.take
    sizes = [ceil_div(rows.length, TILE)]
    while len(sizes) == 1 or sizes[-1] > 1:
        sizes.append(ceil_div(sizes[-1], draws.SECTION))
    levels = [
        Level(take(rows.real, count, n), take(rows.real, count, n), take(i64, count, n))
        for n in sizes[:-1]
    ]
    levels.append(Level(take(rows.real, count, 1), take(rows.real, count, 1), None))

    launches, cuts = [weigh(rows, levels[0], None, target)], None
    if rows.top_k is not None or rows.top_p is not None:
        cuts = take(i64, count, 3)
        launches += apply_filters(rows, levels, cuts, call.few_kept, take, target)
    few = samples <= _FEW_DRAWS and not call.race
    launches += draws.total_levels(rows, levels, cuts, results if few else None, target)
    if call.race:
        launches += draw_by_race(rows, levels, cuts, results, take, target)
    elif not few:
        shortcuts = None
        if samples >= _DRAWS_PER_TILE_FOR_SHORTCUTS * sizes[0]:
            groups = take(rows.real, count, sizes[0], draws.GROUPS).aligned(draws.GROUPS)
            shortcuts = draws.Shortcuts(groups, take(u16, count, sizes[0]))
            kernel = draws.make_shortcuts(rows, levels[0], cuts, shortcuts)
            launches.append(draws.launch_items(count * sizes[0], kernel, target))
        kernel = draws.draw_samples(rows, levels, cuts, shortcuts, results)
        launches.append(draws.launch_items(count * samples, kernel, target))
    return Plan(launches, [scratch.whole()])
