"""Layer and RMS norm on a GPU. A team of threads holds a whole row in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, common_factor
from polykern.core.targets import WARP, Target
from polykern.lang.scheduling import Lookahead, keep_resident
from polykern.ops.elementwise.access import read
from polykern.ops.normalization.forms import Norm
from polykern.ops.normalization.rows import (
    Count,
    Maths,
    Rows,
    as_rows,
    input_gradient,
    parameter_sums,
    row_count,
)
from polykern.ops.stages.blocks import channel_totals
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.loops import pinned
from polykern.runtime.plans import Decline, Launch, Plan

# Chosen with `polykern bench norms` on an H200.
_THREADS = 256
_FORWARD_ELEMENTS, _BACKWARD_ELEMENTS = 32, 16  # for each thread, in float32
_LARGEST_TEAM = 512
_SPARE_REGISTERS = 28


class Team(NamedTuple):
    threads: int
    vectors: int
    """For each thread."""
    lanes: int
    is_full: bool
    """Whether every thread's last vector lies inside the row."""
    resident: int = 1

    def spans(self, columns: kl.Value, inside: kl.Value) -> list[tuple[kl.Span, kl.Value]]:
        """The thread's vectors, each with its mask."""
        member = kl.thread_id() % self.threads
        starts = [(member + step * self.threads) * self.lanes for step in range(self.vectors)]
        masks = [inside] * self.vectors
        masks[-1] = inside if self.is_full else inside & (starts[-1] < columns)
        return [(kl.Span(at, self.lanes), mask) for at, mask in zip(starts, masks, strict=True)]

    def total(self, *groups: Sequence[kl.Value]) -> kl.Value:
        """A lane for each group of vectors: its sum over the row. The whole block takes part."""
        value = kl.vector([kl.sum(kl.concat(group)) for group in groups])
        warp, lane = kl.divmod(kl.thread_id(), WARP)
        for step in range(min(self.threads, WARP).bit_length() - 1):
            value += kl.exchange(value, lane ^ 1 << step)
        if self.threads <= WARP:
            return value
        warps, shared = self.threads // WARP, kl.local(value.dtype, kl.thread_count() // WARP, 2)
        shared.store(warp, 0, value, mask=lane == 0)
        kl.barrier()
        first = warp - warp % warps
        parts = [shared.load(first + other, 0, lanes=value.lanes) for other in range(warps)]
        return sum(parts[1:], parts[0])


def rows_in_registers(call: Norm, target: Target) -> Plan | Decline:
    words = call.real.itemsize // 4
    elements = (_BACKWARD_ELEMENTS if call.gradients else _FORWARD_ELEMENTS) // words
    rows = as_rows(call, min(_LARGEST_TEAM, target.threads) * elements)
    if isinstance(rows, Decline):
        return rows
    if target.threads < _THREADS:
        return Decline(f"it needs blocks of {_THREADS} threads")
    maths, count, team = Maths.of(call), row_count(rows), _team(rows, elements, target)
    threads, arrays = max(_THREADS, team.threads), Rows(*pinned(rows, team.lanes))
    words_held = words * (2 + (len(maths.sums) if call.gradients else 1))
    ahead = sum(view.dtype.itemsize for view in _streamed(rows))
    registers = _SPARE_REGISTERS + team.vectors * team.lanes * (4 * words_held + ahead) // 4
    resident = clamp(target.resident_blocks(threads, min(registers, 255)), 1, 1024 // threads)
    turns = ceil_div(count, threads // team.threads)
    blocks = ceil_div(turns, ceil_div(turns, target.processors * resident))
    partials, rest, scratch = parameter_sums(call, maths, blocks, target)
    kernel = norm_rows_backward_simt if call.gradients else norm_rows_simt
    sums = [partials] if call.gradients else []
    constants = {"maths": maths, "team": team._replace(resident=resident)}
    bound = kernel(arrays, count, blocks, call.terms.eps, *sums, **constants)
    return Plan([Launch(bound, blocks, threads), *rest], scratch)


def _streamed(rows: Rows) -> list[Any]:
    """The arrays that are loaded a turn ahead."""
    return [rows.x, rows.dy] if rows.dy else [rows.x]


def _team(rows: Rows, elements: int, target: Target) -> Team:
    """The one that leaves the fewest lanes idle, and then has the widest accesses."""
    columns = rows.x.shape[-1]
    streamed = [x for x in (rows.x, *rows[3:]) if x and x.strides[-1]]
    widest = min([8, *(target.lanes(view.dtype) for view in streamed)])
    widest = common_factor(widest, columns, *(view.alignment() for view in streamed))
    teams = []
    for lanes in (widest, 4) if widest == 8 else (widest,):
        threads = 1
        while ceil_div(columns, threads * lanes) * lanes > elements:
            threads *= 2
        # Neighbouring threads should read at least a whole sector together.
        while threads * lanes < min(16, columns):
            threads *= 2
        vectors = ceil_div(columns, threads * lanes)
        teams.append(Team(threads, vectors, lanes, threads * vectors * lanes == columns))
    return min(teams, key=lambda team: math.prod(team[:3]))


def _normalised(
    x: list[kl.Value], last: kl.Value, count: Count, eps: kl.Value, maths: Maths, team: Team
) -> tuple[list[kl.Value], kl.Value]:
    """And 1 / deviation. `last` is the mask of the last vector."""
    if maths.centred:
        mean = count.mean(team.total(x))
        x = [each - mean for each in x]
        x[-1] = x[-1] if team.is_full else kl.where(last, x[-1], 0)
    sums = team.total([_dot(x, x)], *[x] * maths.corrected)
    correction, inverse = maths.statistics([sums[at] for at in range(sums.lanes)], count, eps)
    return [(each - correction if maths.corrected else each) * inverse for each in x], inverse


def _dot(left: Sequence[kl.Value], right: Sequence[kl.Value]) -> kl.Value:
    total = left[0] * right[0]
    for first, second in zip(left[1:], right[1:], strict=True):
        total = kl.fma(first, second, total)
    return total


def _turns(
    arrays: Rows, rows: kl.Value, blocks: kl.Value, maths: Maths, team: Team
) -> Iterator[tuple[Rows, list[tuple[kl.Span, kl.Value]], list[list[kl.Value]]]]:
    """A block takes every so many rows. Gives this team's, its spans, and x and perhaps dy."""
    keep_resident(team.resident)
    teams, columns = kl.thread_count() // team.threads, arrays.x.shape[-1]
    own, step = kl.thread_id() // team.threads, blocks * teams

    def load(number: kl.Value) -> list[list[kl.Value]]:
        spans = team.spans(columns, number < rows)
        return [[read(array, 0, *each) for each in spans] for array in _streamed(arrays.at(number))]

    coming = Lookahead(load(kl.task_id() * teams + own))
    for first in kl.loop(kl.task_id() * teams, rows, step):
        number = first + own
        loaded = coming.swap(load(number + step))
        wide = [[kl.splat(x.to(maths.real), team.lanes) for x in each] for each in loaded]
        yield arrays.at(number), team.spans(columns, number < rows), wide


@kl.kernel
def norm_rows_simt(
    arrays: Rows, rows: kl.Value, blocks: kl.Value, eps: kl.Value, *, maths: Maths, team: Team
) -> None:
    columns, first = arrays.x.shape[-1], arrays.at(kl.task_id() * 0)
    count, everywhere = Count.of(columns, maths), kl.constant(True, kl.boolean)
    held = [maths.parameters(first, *each) for each in team.spans(columns, everywhere)]
    for row, spans, (x,) in _turns(arrays, rows, blocks, maths, team):
        normal, _ = _normalised(x, spans[-1][1], count, eps, maths, team)
        for (span, mask), each, parameters in zip(spans, normal, held, strict=True):
            y = maths.activate(row, span, mask, each, parameters=parameters)
            row.result.store(0, span, y.to(row.result.dtype), mask=mask)
        if team.threads > WARP and not maths.centred:
            kl.barrier()  # before the one `total` writes its shared memory again


@kl.kernel
def norm_rows_backward_simt(
    arrays: Rows,
    rows: kl.Value,
    blocks: kl.Value,
    eps: kl.Value,
    partials: Sequence[kl.Out],
    *,
    maths: Maths,
    team: Team,
) -> None:
    """A block keeps its sums for the parameters in registers."""
    teams, columns = kl.thread_count() // team.threads, arrays.x.shape[-1]
    own, member = kl.divmod(kl.thread_id(), team.threads)
    count, zeros = Count.of(columns, maths), kl.zeros(maths.real, team.lanes)
    sums = [{name: kl.var(zeros) for name in maths.sums} for _ in range(team.vectors)]
    for row, spans, (x, dy) in _turns(arrays, rows, blocks, maths, team):
        normal, inverse = _normalised(x, spans[-1][1], count, eps, maths, team)
        pulls: list[Any] = []
        for (span, mask), each, upstream, totals in zip(spans, normal, dy, sums, strict=True):
            pull = kl.var(zeros)
            with kl.when(mask):
                g = maths.activate(row, span, True, each, upstream)
                for name, total in totals.items():
                    total.set(kl.fma(g, each, total.get()) if name == "weight" else total.get() + g)
                if row.dresidual:
                    row.dresidual.store(0, span, g.to(row.dresidual.dtype))
                pull.set(maths.weighted(row, span, True, g))
            pulls.append(pull.get())
        # This second barrier in the loop also lets each `total` write its shared memory again.
        means = count.mean(team.total([_dot(pulls, normal)], *[pulls] * maths.centred))
        for (span, mask), pull, each in zip(spans, pulls, normal, strict=True):
            if row.result:
                dx = input_gradient(pull, each, means, inverse)
                row.result.store(0, span, dx.to(row.result.dtype), mask=mask)

    width = team.threads * team.lanes
    for step, totals in enumerate(sums if maths.sums else ()):
        partial = [total.get() for total in totals.values()]
        found: Any = [(member * team.lanes, partial)]
        if teams > 1:
            found = channel_totals(maths.totals, partial, own, teams, member * team.lanes, width)
        for column, total in found:
            with kl.when(step * width + column < columns):
                store_partial(partials, kl.task_id(), step * width + column, total)
