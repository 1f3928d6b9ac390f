"""The operator behind `categorical`: the checks that need no data, and the plans.

Draws depend on which of the two methods serves a call, so that depends on its shapes alone.
"""

from __future__ import annotations

import math
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import INTEGERS, f32, i64, u8, u16
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.sampling import draw_vectors, draws, short
from polykern.ops.sampling.arguments import (
    declare_rows,
    row_option,
    row_seeds_operand,
    seed_operand,
)
from polykern.ops.sampling.race import draw_by_race
from polykern.ops.sampling.rows import TILE, Row, Rows
from polykern.ops.sampling.tiles import Level
from polykern.ops.sampling.weighing import Weighing, register_planners
from polykern.runtime.operators import Call, operator
from polykern.runtime.plans import Decline, Plan
from polykern.runtime.reports import QUICK_BYTES, ReportingCall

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
    min_p: Any = None,
    row_seeds: View | None = None,
    offset: Any = None,
    *,
    samples: int,
    replacement: bool,
    logits: bool,
    check: bool,
    few_kept: bool = False,
    logprobs: bool = False,
    period: int | None = None,
) -> Call:
    """Gives the indices and, with `check`, a verdict on each row. `logprobs` adds a third result.

    Few rows get a verdict on each tile instead, which the first launch can give.
    `few_kept` promises that top_k is a number from 1 to `shortlist.MOST`. Each run of `period` rows
    draws as a call on those rows alone would. With `row_seeds` that is by default each row.
    """
    caller = "categorical"
    rows = declare_rows(caller, weights, logits, temperature, top_k, top_p, min_p)
    batch, length = weights.shape[:-1], weights.shape[-1]
    if samples > length and not replacement:
        raise ValueError(
            f"{caller}: without replacement, num_samples must be at most the {length} categories, "
            f"got {samples}"
        )
    rows = rows._replace(offset=row_option(caller, "offset", offset, weights, INTEGERS))
    if row_seeds is None:
        rows = rows._replace(seed=seed_operand(caller, seed), period=period)
    else:
        rows = rows._replace(seed=row_seeds_operand(caller, row_seeds, batch), period=period or 1)
    indices, count = View.dense("indices", i64, [*batch, samples]), math.prod(batch)
    race, tiles = samples > 1 and not replacement, ceil_div(length, TILE)
    of_rows = of_tiles = None
    if check and samples:
        if length > short.LONGEST and not race and count * tiles <= QUICK_BYTES:
            of_tiles = View.dense("faults", u8, [count, tiles])
        else:
            of_rows = View.dense("faults", u8, [count])
    scores = View.dense("logprobs", f32, indices.shape) if logprobs else None
    return ReportingCall(
        (indices, of_rows or of_tiles, *[scores] * logprobs),
        logprobs=scores and scores.restride([count, samples], [samples, 1]),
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
    rows, batches = call.rows, 1 if call.race else ceil_div(samples, short.DRAWS_PER_THREAD)
    alike = count if rows.period is None else rows.period
    if batches > 1 and (alike <= _MANY_TABLES or length >= _SHORTEST_FOR_MANY_TABLES):
        return Decline("so many draws repay tables")
    method = (
        short.draw_short_without_replacement if call.race else short.draw_short_with_replacement
    )
    items = count * batches if target.model == "simt" else count if samples else 0
    launches = [draws.launch_items(items, method(rows, call.results), target)]
    if call.logprobs is not None:
        kernel = short.score_short(rows, call.results.indices, call.logprobs)
        launches.append(draws.launch_items(count, kernel, target))
    return Plan(launches)


@kl.kernel
def score(rows: Rows, whole: Level, indices: kl.In, logprobs: kl.Out) -> None:
    for item in draws.each_item(math.prod(indices.shape)):
        number, sample = kl.divmod(item, indices.shape[1])
        peak, total = whole.peaks.load(number, 0), whole.sums.load(number, 0)
        found = Row(rows, number).logprob(indices.load(number, sample), peak, total)
        logprobs.store(number, sample, found)


def _by_tiles(call: Call, target: Target, by_bins: bool) -> Plan:
    rows, results, (count, samples) = call.rows, call.results, call.results.indices.shape
    in_vectors = target.model != "simt" and draw_vectors.repays(rows.length, samples)
    few = not (call.race or in_vectors) and (
        samples <= draws.FEW_DRAWS
        or (not call.few_kept and draws.may_tabulate(rows.length, samples, target))
    )
    weighing = Weighing(
        rows,
        target,
        few_kept=call.few_kept,
        by_bins=by_bins,
        verdicts=call.verdicts,
        results=results._replace(logprobs=call.logprobs) if few else None,
    )
    levels, cuts, take, launches = weighing.levels, weighing.cuts, weighing.scratch.take, []
    if call.race:
        launches += draw_by_race(rows, levels, cuts, results, take, target)
    elif in_vectors:
        launches.append(draw_vectors.launch(rows, levels, cuts, results))
    elif not few:
        shortcuts, tiles = None, levels[0].peaks.shape[1]
        if samples >= _DRAWS_PER_TILE_FOR_SHORTCUTS * tiles:
            groups = take(rows.real, count, tiles, draws.GROUPS).aligned(draws.GROUPS)
            shortcuts = draws.Shortcuts(groups, take(u16, count, tiles))
            kernel = draws.make_shortcuts(rows, levels[0], cuts, shortcuts)
            launches.append(draws.launch_items(count * tiles, kernel, target))
        kernel = draws.draw_samples(rows, levels, cuts, shortcuts, results)
        launches.append(draws.launch_items(count * samples, kernel, target))
    if call.logprobs is not None and not few:
        kernel = score(rows, levels[-1], results.indices, call.logprobs)
        launches.append(draws.launch_items(count * samples, kernel, target))
    return weighing.followed_by(launches)


register_planners(draw, _by_tiles)
