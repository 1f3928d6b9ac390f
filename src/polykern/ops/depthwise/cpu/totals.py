"""The last step of a weight gradient on a CPU: adding up its partial sums, in float64."""

from __future__ import annotations

from collections.abc import Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div, round_up
from polykern.core.views import View
from polykern.ops.depthwise.cpu.loops import each_tap
from polykern.ops.depthwise.geometry import Convolution
from polykern.runtime.plans import Launch

_SUMS_PER_TASK = 1 << 15
_FEATURES_AT_ONCE = 8


def total_on_cpu(conv: Convolution, partials: View) -> Launch:
    chunks, rows, features = partials.shape
    per_task = round_up(ceil_div(_SUMS_PER_TASK, chunks * rows), _FEATURES_AT_ONCE)
    kernel = add_partial_sums(partials, conv.weight, conv.bias, per_task)
    return Launch(kernel, ceil_div(features, per_task))


@kl.kernel
def add_partial_sums(partials: kl.In, dw: kl.Out, db: kl.Out | None, per_task: kl.Value) -> None:
    _, rows, features = partials.shape
    first = kl.task_id() * per_task
    for start in kl.loop(first, kl.minimum(first + per_task, features), _FEATURES_AT_ONCE):
        span = kl.Span(start, _FEATURES_AT_ONCE, features - start)
        places = [kl.divmod(start + lane, dw.shape[1]) for lane in range(span.lanes)]
        for row, tap in each_tap(dw.shape[2:]):
            _store_total(partials.at(0, row), span, dw.at(0, 0, *tap), places)
        if db is not None:
            _store_total(partials.at(0, rows - 1), span, db, places)


def _store_total(
    partials: kl.In, span: kl.Span, out: kl.Out, places: Sequence[tuple[kl.Value, kl.Value]]
) -> None:
    """Each lane goes to the (channel, copy) that `places` gives it."""
    total = kl.var(kl.zeros(kl.f64, span.lanes))
    for chunk in kl.loop(partials.shape[0]):
        total.add(partials.load(chunk, 0, span).to(kl.f64))
    result = total.get().to(out.dtype)
    for lane, place in enumerate(places):
        present = span.length is None or lane < span.length
        out.store(*place, *[0] * (out.ndim - 2), result[lane], mask=present)
