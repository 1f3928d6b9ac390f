"""What the CPU kernels of both memory orders share: their limits and their inner loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.lang.scheduling import settle
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.stencils import Link
from polykern.runtime.plans import Decline

MOST_TILES_IN_A_SUM = 2048
"""Longer runs of additions are cut into chunks, to keep rounding errors small."""

_PRODUCTS_PER_TASK = 1 << 18
_MOST_TASKS = 64
_MOST_TAPS = 64


def refusal(conv: Convolution) -> Decline | None:
    """What no tuned CPU kernel takes, because it unrolls an axis of the filter."""
    if any(axis.taps > _MOST_TAPS for axis in conv.axes):
        return Decline(f"takes up to {_MOST_TAPS} taps an axis")
    return beyond_tuning(conv, ranks=(2,), activations=False)


def task_count(conv: Convolution) -> int:
    return clamp(conv.features.size * conv.taps // _PRODUCTS_PER_TASK, 1, _MOST_TASKS)


def add_to(sums: kl.Array, tap: kl.Index, value: kl.Value) -> None:
    sums.store(tap, 0, sums.load(tap, 0, lanes=value.lanes) + value)


def _by_source(links: Iterable[Link], taps_at_once: int) -> Iterable[dict[int, list[Link]]]:
    """Batches of as many taps as fit in registers, each grouped so that a pixel is loaded once."""
    ordered = sorted(links, key=lambda link: link.source)
    taps = sorted({link.tap for link in ordered})
    size = ceil_div(len(taps), ceil_div(len(taps), max(taps_at_once, 1))) if taps else 1
    for first in range(0, len(taps), size):
        batch: dict[int, list[Link]] = {}
        for link in ordered:
            if link.tap in taps[first : first + size]:
                batch.setdefault(link.source, []).append(link)
        yield batch


def multiply_into(
    sums: Sequence[kl.Variable],
    links: Iterable[Link],
    pixel_at: Callable[[int], kl.Value],
    weight_at: Callable[[int], kl.Value],
    taps_at_once: int,
) -> None:
    """sums[dest] += pixel_at(source) * weight_at(tap), for every link."""
    totals = [total.get() for total in sums]
    for batch in _by_source(links, taps_at_once):
        weight = functools.cache(weight_at)
        for source, group in batch.items():
            pixel = pixel_at(source)
            for link in group:
                totals[link.dest] = settle(kl.fma(pixel, weight(link.tap), totals[link.dest]))
    for total, value in zip(sums, totals, strict=True):
        total.set(value)


def correlate(
    gradients: Sequence[kl.Value],
    links: Iterable[Link],
    pixel_at: Callable[[int], kl.Value],
    taps_at_once: int,
) -> Iterable[tuple[int, kl.Value]]:
    """Each tap, with the sum over its links of pixel_at(source) * gradients[dest]."""
    for batch in _by_source(links, taps_at_once):
        totals: dict[int, kl.Value] = {}
        for source, group in batch.items():
            pixel = pixel_at(source)
            for dest, _, tap in group:
                factors = pixel, gradients[dest]
                total = kl.fma(*factors, totals[tap]) if tap in totals else pixel * factors[1]
                totals[tap] = settle(total)
        yield from totals.items()
