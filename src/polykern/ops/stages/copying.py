"""Copying or converting many small arrays, such as a network's weights, in one launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from polykern import lang as kl
from polykern.core.dtypes import KERNEL_DTYPES, DType
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.scratch import Scratch
from polykern.ops.stages.passes import Pass
from polykern.ops.stages.plans import pass_launches
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Launch, Plan

MOST_COPIES = 32
"""For one call. More would not fit a kernel's parameters."""
_THREADS, _LOADS_IN_FLIGHT = 256, 8


@dataclass(frozen=True)
class Copies:
    outputs: tuple[View, ...]
    sources: tuple[View, ...]


def _declare(*sources: View, dtypes: tuple[DType, ...]) -> Copies:
    """Gives each of some arrays of one axis, in the dtype that is listed for it."""
    if len(sources) > MOST_COPIES or any(source.ndim != 1 for source in sources):
        raise ValueError(f"copies: takes up to {MOST_COPIES} arrays of one axis")
    pairs = enumerate(zip(sources, dtypes, strict=True))
    outputs = (View.dense(f"copy {at}", dtype, source.shape) for at, (source, dtype) in pairs)
    return Copies(tuple(outputs), sources)


copies = Operator(_declare, name="copies", dtypes=KERNEL_DTYPES, listed=False)


@copies.planner("simt")
def together(call: Copies, target: Target) -> Plan:
    threads = min(_THREADS, target.threads)
    blocks = (ceil_div(source.size, threads * _LOADS_IN_FLIGHT) for source in call.sources)
    edges = 0, *itertools.accumulate(blocks)
    return Plan([Launch(copies_simt(call.sources, call.outputs, edges), edges[-1], threads)])


@copies.planner("simd")
def one_by_one(call: Copies, target: Target) -> Plan:
    pairs = zip(call.sources, call.outputs, strict=True)
    passes = (Pass(Formula.identity(x.dtype), (x,), (copy,), x.shape) for x, copy in pairs)
    return Plan([launch for work in passes for launch in pass_launches(work, target, Scratch())])


@kl.kernel
def copies_simt(
    sources: Sequence[kl.In], outputs: Sequence[kl.Out], edges: Sequence[kl.Value]
) -> None:
    """The blocks between two `edges` share one array."""
    block, threads = kl.task_id(), kl.thread_count()
    for source, output, first, last in zip(sources, outputs, edges, edges[1:], strict=False):
        with kl.when((first <= block) & (block < last)):
            start = (block - first) * (threads * _LOADS_IN_FLIGHT) + kl.thread_id()
            places = [start + threads * step for step in range(_LOADS_IN_FLIGHT)]
            loaded = [source.load(at, mask=at < source.shape[0]) for at in places]
            for at, value in zip(places, loaded, strict=True):
                output.store(at, value.to(output.dtype), mask=at < source.shape[0])
