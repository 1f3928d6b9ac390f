"""The operator behind `categorical`: the checks that need no data, and the plans.

Draws depend on which of the two methods serves a call, so that depends on its shapes alone.
"""

from __future__ import annotations

import math
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, INTEGERS, DType, i64, u8, u16
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.sampling import draws, short, shortlist
from polykern.ops.sampling.arguments import per_row, seed_operand
from polykern.ops.sampling.filters import apply_filters, filter_few
from polykern.ops.sampling.race import draw_by_race
from polykern.ops.sampling.rows import TILE, LogitRows, Rows
from polykern.ops.sampling.tiles import Level, weigh
from polykern.ops.scratch import Scratch
from polykern.runtime.operators import Call, operator
from polykern.runtime.plans import Decline, Plan
from polykern.runtime.reports import QUICK_BYTES, ReportingCall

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
    """Gives the indices and, with `check`, a verdict on each row.

    Few rows get a verdict on each tile instead, which the first launch can give.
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
    race, tiles = samples > 1 and not replacement, ceil_div(length, TILE)
    of_rows = of_tiles = None
    if check and samples:
        if length > short.LONGEST and not race and count * tiles <= QUICK_BYTES:
            of_tiles = View.dense("faults", u8, [count, tiles])
        else:
            of_rows = View.dense("faults", u8, [count])
    return ReportingCall(
        (indices, of_rows or of_tiles),
        report=of_rows or of_tiles,
        rows=rows,
        results=draws.Results(indices.restride([count, samples], [samples, 1]), of_rows),
        verdicts=of_tiles,
        race=race,
        few_kept=few_kept,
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


@draw.planner("simd", "simt")
def by_tiles(call: Call, target: Target) -> Plan:
    rows, results, scratch = call.rows, call.results, Scratch()
    (count, samples), take = results.indices.shape, scratch.take
    sizes = [ceil_div(rows.length, TILE)]
    while len(sizes) == 1 or sizes[-1] > 1:
        sizes.append(ceil_div(sizes[-1], draws.SECTION))
    levels = [
        Level(take(rows.real, count, n), take(rows.real, count, n), take(i64, count, n))
        for n in sizes[:-1]
    ]
    levels.append(Level(take(rows.real, count, 1), take(rows.real, count, 1), None))

    launches, cuts = [weigh(rows, levels[0], None, target, call.verdicts)], None
    few = samples <= _FEW_DRAWS and not call.race
    if call.few_kept and shortlist.serves(count, sizes[0], target):
        cuts, ends = take(i64, count, 3), few and len(levels) == 2
        launches.append(filter_few(rows, levels, cuts, results if ends else None))
        if ends:
            return Plan(launches, [scratch.whole()])
    elif rows.top_k is not None or rows.top_p is not None:
        cuts = take(i64, count, 3)
        launches += apply_filters(rows, levels, cuts, take, target)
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
