"""The operator behind `filtered_probabilities`."""

from __future__ import annotations

import math
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import u8
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.elementwise.function import Elementwise
from polykern.ops.sampling import draws, short, tiles
from polykern.ops.sampling.arguments import declare_rows
from polykern.ops.sampling.rows import Row, Rows
from polykern.ops.sampling.tiles import Level
from polykern.ops.sampling.weighing import Weighing, register_planners
from polykern.runtime.operators import Backward, Call, operator
from polykern.runtime.plans import Plan


@operator(name="filtered_probabilities")
def spread(
    weights: View,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    *,
    logits: bool,
    check: bool,
    few_kept: bool = False,
) -> Call:
    """Gives the probabilities and, with `check`, whether each row is bad."""
    rows = declare_rows("filtered_probabilities", weights, logits, temperature, top_k, top_p, min_p)
    probabilities = View.dense("probabilities", rows.real, weights.shape)
    faults = View.dense("faults", u8, [rows.count]) if check else None
    flat = probabilities.restride([rows.count, rows.length], [rows.length, 1]).aligned(4)
    return Call((probabilities, faults), rows=rows, flat=flat, few_kept=few_kept)


@kl.kernel
def spread_tiles(
    rows: Rows, level: Level, whole: Level, cuts: kl.In | None, flat: kl.Out, faults: kl.Out | None
) -> None:
    lanes = tiles.CHUNK // tiles.squad_size()
    for number, tile, counts in tiles.each_tile(*level.peaks.shape):
        row, total = Row(rows, number, cuts), whole.sums.load(number, 0)
        rest = kl.where(total > 0, kl.zeros(rows.real), math.nan)
        shares = kl.var(kl.splat(rest, lanes * len(starts := tiles.chunk_starts(tile))))
        with kl.when((total > 0) & (level.sums.load(number, tile) > 0)):
            masses = row.masses(tiles.tile_values(row, tile), whole.peaks.load(number, 0))
            shares.set(masses / total)
        with kl.when(counts):
            for run, start in enumerate(starts):
                for span in kl.spans(kl.minimum(start + lanes, rows.length), lanes, start):
                    flat.store(number, span, shares.get()[run * lanes : (run + 1) * lanes])
        is_first = tiles.leads_squad() & counts & (tile == 0)
        draws.Results(None, faults).report(number, total > 0, is_first)


def _plan(call: Call, target: Target, by_bins: bool) -> Plan:
    rows, faults = call.rows, call.outputs[1]
    if rows.length <= short.LONGEST:
        kernel = short.spread_short(rows, call.flat, faults)
        return Plan([draws.launch_items(rows.count, kernel, target)])
    weighing = Weighing(rows, target, few_kept=call.few_kept, by_bins=by_bins)
    level, whole = weighing.levels[0]._replace(ends=None), weighing.levels[-1]
    kernel = spread_tiles(rows, level, whole, weighing.cuts, call.flat, faults)
    return weighing.followed_by([tiles.launch_tiles(kernel, level, target)])


register_planners(spread, _plan)


@Elementwise
def _product(a: Any, b: Any) -> Any:
    return a * b


@Elementwise
def _softmax_gradient(probability: Any, dy: Any, mean: Any) -> Any:
    return probability * (dy - mean), probability > 0


@Elementwise
def _exponent(weight: Any, temperature: Any, is_kept: Any, *, form: str) -> Any:
    level = weight if form == "logits" else kl.log(weight)
    return kl.where(is_kept & (temperature > 0), level / temperature, 0)


def gradients(dy: Any, found: Any, weights: Any, temperature: Any, logits: bool) -> tuple[Any, Any]:
    """Those of the weights and the temperature, from the probabilities that were found."""
    mean = _product.backward(dy, found, found[..., :1])[1]  # the sum of dy * found over each row
    of_exponents, is_kept = _softmax_gradient(found, dy, mean)
    column = 1.0 if temperature is None else temperature
    if 0 < getattr(temperature, "ndim", 0) < weights.ndim:
        column = temperature[..., None]
    form = "logits" if logits else "weights"
    dw, dt, *_ = _exponent.backward(of_exponents, weights, column, is_kept, form=form)
    return dw, None if dt is None else dt.reshape(temperature.shape)


@spread.gradient(saves=("weights", "temperature"), outputs=(0,), no_gradient=(1,))
def _spread_gradient(backward: Backward, dy: Any) -> tuple[Any, Any]:
    weights, temperature = backward.arguments[:2]
    return gradients(dy, backward.outputs[0], weights, temperature, backward.options["logits"])
