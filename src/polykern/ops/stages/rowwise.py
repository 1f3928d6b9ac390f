"""Stages with means or maxima along each row, such as layer norm and softmax, on a GPU.

A team of threads holds a whole row in registers, so the steps after a mean need no second pass.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, common_factor
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.lang.scheduling import Lookahead, keep_resident
from polykern.ops.elementwise.access import read
from polykern.ops.elementwise.op import memory_order
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.scratch import Scratch
from polykern.ops.stages.blocks import channel_totals, shared_bytes
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays, store_partial
from polykern.ops.stages.loops import pinned
from polykern.ops.stages.passes import Pass, kept_shape, only_read
from polykern.ops.stages.stage import ROW_MAX, ROW_STEPS, Total
from polykern.ops.stages.totals import Accumulator, mean_of, plus
from polykern.runtime.plans import Launch

# Chosen with `polykern bench norms` on an H200.
_THREADS, _LARGEST_TEAM = 256, 512
_SPARE_REGISTERS = 28
_MOST_REGISTERS = 128
_MOST_ELEMENTS = 32  # for each thread


def longest_row(real: kl.DType, target: Target, sums: bool) -> int:
    """In elements. It is 0 on a device that lacks the threads."""
    if target.model != "simt" or target.threads < _LARGEST_TEAM:
        return 0
    return _LARGEST_TEAM * (64 if sums else 128) // real.itemsize


class Team(NamedTuple):
    threads: int
    vectors: int
    """For each thread."""
    lanes: int
    is_full: bool
    """Whether every thread's last vector lies inside the row."""
    resident: int = 0
    """How many blocks are to fit an SM."""

    def spans(self, columns: kl.Value, inside: kl.Condition) -> list[tuple[kl.Span, Any]]:
        """The thread's vectors, each with its mask."""
        member = kl.thread_id() % self.threads
        starts = [(member + step * self.threads) * self.lanes for step in range(self.vectors)]
        masks = [inside] * self.vectors
        masks[-1] = inside if self.is_full else (starts[-1] < columns) & inside
        return [(kl.Span(at, self.lanes), mask) for at, mask in zip(starts, masks, strict=True)]

    def total(self, value: kl.Value, join: Callable[..., kl.Value]) -> kl.Value:
        """Each lane joined over the team. The whole block takes part."""
        warp, lane = kl.divmod(kl.thread_id(), WARP)
        for step in range(min(self.threads, WARP).bit_length() - 1):
            value = join(value, kl.exchange(value, lane ^ 1 << step))
        if self.threads <= WARP:
            return value
        warps = self.threads // WARP
        shared = kl.local(value.dtype, kl.thread_count() // WARP, value.lanes)
        shared.store(warp, 0, value, mask=lane == 0)
        kl.barrier()
        first = warp - warp % warps
        parts = [shared.load(first + other, 0, lanes=value.lanes) for other in range(warps)]
        return functools.reduce(join, parts)


class Phases(NamedTuple):
    """A formula cut at its means. Each part reads those before it as the inputs -1, -2, ..."""

    terms: tuple[tuple[str, Formula], ...]
    """Each gives the terms of the steps of one kind that can be taken together."""
    last: Formula


@functools.lru_cache(maxsize=1024)
def _phases(formula: Formula) -> Phases:
    pending = [place for place, step in enumerate(formula.steps) if step.op in ROW_STEPS]
    known, terms = list[int](), []
    while pending:
        blocked = formula.following(pending)
        ready = [at for at in pending if formula.steps[at].operands[0] not in blocked]
        kind = formula.steps[ready[0]].op
        ready = [at for at in ready if formula.steps[at].op == kind]
        terms.append((kind, formula.giving([formula.steps[at].operands[0] for at in ready], known)))
        known, pending = known + ready, [at for at in pending if at not in ready]
    return Phases(tuple(terms), formula.giving(formula.results, known))


def launches(work: Pass, target: Target, scratch: Scratch) -> list[Launch]:
    """The rows' axes must merge into one, and any reduction must be over all the others."""
    inputs = [
        replace(x, dtype=kl.u8) if isinstance(x, View) and x.dtype is kl.boolean else x
        for x in only_read(work.operands, work.body)
    ]
    arrays = _as_rows([*inputs, *work.stored], work)
    views = [x for x in arrays if isinstance(x, View)]
    (*outer, columns), reduction = views[0].shape, work.reduction
    totals, rows = reduction.totals if reduction else (), math.prod(outer)
    formula = work.body.approximated if work.approximate else work.body

    # The bytes of registers for each of a thread's elements: loads, sums and what is at work.
    real = max(step.dtype.itemsize for step in formula.steps if step.op in ROW_STEPS)
    moving = [x for x in arrays[: len(inputs)] if isinstance(x, View) and x.strides[-1]]
    held = sum(x.dtype.itemsize if any(x.strides[:-1]) else real for x in moving)
    held += real * (len(totals) + (2 if totals else 1))
    elements = clamp((_MOST_REGISTERS - _SPARE_REGISTERS) * 4 // held, 8, _MOST_ELEMENTS)
    team = _team(views, max(elements, ceil_div(columns, _LARGEST_TEAM)), target)
    threads, room = max(_THREADS, team.threads), max(target.local_bytes, target.most_local_bytes)
    own_bytes = shared_bytes(totals, 1, team.vectors * team.lanes)
    while threads > max(team.threads, WARP) and threads * own_bytes >= room:
        threads //= 2  # the teams of a block add up their sums in shared memory
    turns = ceil_div(rows, threads // team.threads)
    registers = min(_SPARE_REGISTERS + team.vectors * team.lanes * held // 4, 255)
    resident = clamp(target.resident_blocks(threads, registers), 1, 1024 // threads)
    team = team._replace(resident=resident)
    blocks = ceil_div(turns, ceil_div(turns, target.processors * resident))

    partials, rest = partial_arrays(scratch, totals, blocks, columns), []
    if reduction:
        kept = kept_shape(work.shape, work.axes)
        results = Finish.of(reduction, work.operands, work.finished, kept, work.row_axes, rows)
        rest = [finishing_launch(reduction, partials, results, target)]
    given = pinned(arrays, team.lanes)
    kernel = stage_rows_simt(
        given[: len(inputs)],
        given[len(inputs) :],
        partials,
        (*outer, columns),
        rows,
        blocks,
        phases=_phases(formula),
        streamed=tuple(at for at, x in enumerate(arrays[: len(inputs)]) if _moves_down(x)),
        totals=totals,
        team=team,
    )
    return [Launch(kernel, blocks, threads), *rest]


def _moves_down(operand: Any) -> bool:
    return isinstance(operand, View) and any(operand.strides[:-1])


def _as_rows(operands: Sequence[Any], work: Pass) -> list[Any]:
    """With each array as (..., rows, columns)."""
    views = {at: x.broadcast_to(work.shape) for at, x in enumerate(operands) if isinstance(x, View)}
    each = list(views.values())
    others = [axis for axis in memory_order(each, work.shape) if axis not in work.row_axes]
    (sizes, down), ((_, columns), along) = (merged_axes(each, it) for it in (others, work.row_axes))
    first, arrays = int(sizes[0] == 1), list(operands)
    for (at, view), steps, (_, step) in zip(views.items(), down, along, strict=True):
        arrays[at] = view.restride((*sizes[first:], columns), (*steps[first:], step))
    return arrays


def _team(views: Sequence[View], elements: int, target: Target) -> Team:
    """The one that leaves the fewest lanes idle, and then has the widest accesses."""
    columns = views[0].shape[-1]
    streamed = [view for view in views if view.strides[-1] and _moves_down(view)]
    widest = min([8, *(target.lanes(view.dtype) for view in streamed)])
    widest = common_factor(widest, columns, *(view.alignment() for view in streamed))
    teams = []
    for lanes in (widest, 4) if widest == 8 else (widest,):
        threads = 1
        while ceil_div(columns, threads * lanes) * lanes > elements and threads < _LARGEST_TEAM:
            threads *= 2
        # Neighbouring threads should read at least a whole sector together.
        while threads * lanes < min(16, columns):
            threads *= 2
        vectors = ceil_div(columns, threads * lanes)
        teams.append(Team(threads, vectors, lanes, threads * vectors * lanes == columns))
    return min(teams, key=lambda team: math.prod(team[:3]))


def _row_steps(
    phases: Phases, known: Sequence[dict[int, kl.Value]], columns: kl.Value, team: Team
) -> dict[int, kl.Value]:
    """`known` has the operands of each of the thread's vectors."""
    found: dict[int, kl.Value] = {}
    is_inside = team.is_full or team.spans(columns, True)[-1][1]
    for kind, formula in phases.terms:
        is_max, own = kind == ROW_MAX, []
        join: Any = kl.maximum if is_max else operator.add
        for terms in zip(*(formula.evaluate(each | found) for each in known), strict=True):
            *vectors, last = (kl.splat(term, team.lanes) for term in terms)
            vectors.append(kl.where(is_inside, last, -math.inf if is_max else 0))
            own.append(kl.reduce(functools.reduce(join if is_max else plus, vectors), join))
        totals = team.total(kl.vector(own), join)
        for at, each in enumerate(own):
            total = totals[at].to(each.dtype)
            found[-1 - len(found)] = total if is_max else mean_of(total, columns.to(each.dtype))
    return found


@kl.kernel
def stage_rows_simt(
    inputs: Sequence[Any],
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    shape: Sequence[kl.Value],
    rows: kl.Value,
    blocks: kl.Value,
    *,
    phases: Phases,
    streamed: tuple[int, ...],
    totals: tuple[Total, ...],
    team: Team,
) -> None:
    """A block takes every so many rows, and keeps its sums down the columns in registers."""
    teams, columns = kl.thread_count() // team.threads, shape[-1]
    own, member = kl.divmod(kl.thread_id(), team.threads)

    def row_of(array: Any, number: kl.Value) -> Any:
        if not isinstance(array, kl.Array):
            return array
        *outer, last = kl.unravel(number, *shape[:-1])
        return array[tuple(outer)].at(last, 0)

    def load(which: Sequence[int], number: kl.Value, exists: Any) -> list[dict[int, kl.Value]]:
        arrays = {at: row_of(inputs[at], number) for at in which}
        spans = team.spans(columns, exists)
        return [{at: read(array, 0, *span) for at, array in arrays.items()} for span in spans]

    def finish_row(number: kl.Value, loaded: Sequence[dict[int, kl.Value]]) -> None:
        known = [same | new for same, new in zip(constants, loaded, strict=True)]
        steps = _row_steps(phases, known, columns, team)
        spans = team.spans(columns, number < rows)
        for (span, mask), each, accumulator in zip(spans, known, sums, strict=True):
            results = phases.last.evaluate(each | steps)
            for array, result in zip(stored, results, strict=False):
                row_of(array, number).store(0, span, result.to(array.dtype), mask=mask)
            accumulator.add(results[len(stored) :], mask)

    first, step = kl.task_id() * teams, blocks * teams
    coming = Lookahead(load(streamed, first + own, first + own < rows))
    fixed = [at for at, x in enumerate(inputs) if x is not None and at not in streamed]
    constants = load(fixed, own * 0, True)
    sums = [Accumulator(totals, team.lanes) for _ in range(team.vectors)]
    keep_resident(team.resident)
    for start in kl.loop(first, rows, step):
        following = start + own + step
        finish_row(start + own, coming.swap(load(streamed, following, following < rows)))
        if team.threads > WARP and len(phases.terms) == 1:
            kl.barrier()  # before the one `total` writes its shared memory again

    width = team.threads * team.lanes
    for vector, accumulator in enumerate(sums if totals else ()):
        found: Any = [(member * team.lanes, accumulator.get())]
        if teams > 1:
            found = channel_totals(totals, found[0][1], own, teams, member * team.lanes, width)
        for column, total in found:
            with kl.when(vector * width + column < columns):
                store_partial(partials, kl.task_id(), vector * width + column, total)
