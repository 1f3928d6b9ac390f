"""Seeded random calls of every operator, and awkward ones, beside the obvious peer. Worst first."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator

from polykern.bench.cliffs import awkward, crews, trials
from polykern.bench.cliffs.kinds import KINDS
from polykern.bench.cliffs.trials import Row, Ticket
from polykern.bench.tables import BadSettingError, Settings, Table

CALLS, _QUICK_CALLS, _ROWS_SHOWN = 300, 4, 25
AWKWARD = "awkward"
_MOST_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_SMALL_US, _LEAST_SPEED_UP, _MOST_EXTRA_US, _MOST_OVER_WARM = 50, 0.8, 25, 4


def run(settings: Settings) -> Iterator[Table]:
    wanted = tickets(settings, _QUICK_CALLS if settings.quick else CALLS)
    rows: dict[int, Row] = {}
    try:
        for at, row in crews.rows(wanted, settings.progress):
            rows[at] = row
    finally:  # what was measured is worth having, even after Ctrl-C
        if drawn := [row for at, row in rows.items() if wanted[at].is_random]:
            yield _worst(drawn, settings.seed)
            yield _summary(drawn)
        if chosen := [row for at, row in rows.items() if not wanted[at].is_random]:
            yield Table("Awkward calls", chosen)


def tickets(settings: Settings, count: int) -> list[Ticket]:
    """The awkward calls, and then `count` random ones."""
    only, device = settings.only or "", settings.device
    kinds = [at for at, kind in enumerate(KINDS) if only in kind.__name__]
    if not kinds and only != AWKWARD:
        names = ", ".join(kind.__name__ for kind in KINDS)
        raise BadSettingError(f"--only must be one of {names}, or {AWKWARD}, got {only!r}")
    seeds, most = random.Random(settings.seed), _MOST_ELEMENTS[device] >> 10 * settings.quick
    chosen = [
        Ticket(False, at, 0, device, most)
        for at, call in enumerate(awkward.CALLS)
        if only == AWKWARD or not (only or settings.quick)
        if call.runs_on(device)
    ]
    return chosen + [
        Ticket(True, kinds[number % len(kinds)], seeds.getrandbits(62), device, most)
        for number in range(count if kinds else 0)
    ]


def meets_target(row: Row) -> bool:
    over_warm = row["new over warm"]
    if over_warm is not None and over_warm > _MOST_OVER_WARM:
        return False
    if row["peer us"] > _SMALL_US:
        return bool(row["speed-up"] >= _LEAST_SPEED_UP)
    return over_warm is not None or bool(row["polykern us"] <= row["peer us"] + _MOST_EXTRA_US)


def _worst(rows: list[Row], seed: int) -> Table:
    rows = sorted(rows, key=lambda row: (meets_target(row), row["speed-up"]))
    note = (
        'Host clock. A row with "new over warm" is the median over sizes never seen, after '
        f"{trials.WARM_UP_SIZES} others. Calls that miss a target come first: {_LEAST_SPEED_UP}x "
        f"where the peer takes over {_SMALL_US} us, at most {_MOST_EXTRA_US} us more than the peer "
        f"for a smaller warm call, and at most {_MOST_OVER_WARM} warm calls for a new size."
    )
    return Table(f"The worst of {len(rows)} random calls, seed {seed}", rows[:_ROWS_SHOWN], [note])


def _summary(rows: list[Row]) -> Table:
    summary = Table("Random calls, by kind")
    for kind in dict.fromkeys(sorted(row["kind"] for row in rows)):
        own = [row for row in rows if row["kind"] == kind]
        ratios = [row["speed-up"] for row in own]
        counts = {"calls": str(len(own)), "misses": str(sum(not meets_target(r) for r in own))}
        middle = {"least speed-up": min(ratios), "median speed-up": statistics.median(ratios)}
        summary.rows.append({"kind": kind, **counts, **middle})
    return summary
