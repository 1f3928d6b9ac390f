"""How fast a device multiplies and adds, measured with a kernel that does nothing else."""

from __future__ import annotations

import functools

import torch

from polykern import lang as kl
from polykern.bench.timing import graph_time, race
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.runtime.explanation import explain
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan

_CHAINS = 12
_ROUNDS = 4096
_UNROLL = 8


@kl.kernel
def _multiply_add(seeds: kl.In, out: kl.Out, *, lanes: int) -> None:
    factor = seeds.load(0, lanes=lanes)
    chains = [kl.var(seeds.load(chain, lanes=lanes)) for chain in range(_CHAINS)]
    for _ in kl.loop(0, _ROUNDS, _UNROLL):
        for chain in chains * _UNROLL:
            chain.set(kl.fma(chain.get(), factor, factor))
    thread = kl.thread_id() if kl.thread_count() > 1 else 0
    out.store(kl.task_id(), thread, kl.sum(kl.concat([chain.get() for chain in chains])))


def _declare(seeds: View, *, tasks: int, threads: int) -> Call:
    return Call(View.dense("out", seeds.dtype, (tasks, threads)), seeds=seeds)


_peak = Operator(_declare, name="multiply_add", listed=False)


def _lanes(target: Target) -> int:
    return target.lanes(kl.f32) if target.model == "simd" else 1


@_peak.planner()
def _plan(call: Call, target: Target) -> Plan:
    kernel = _multiply_add(call.seeds, call.outputs, lanes=_lanes(target))
    return Plan([Launch(kernel, *call.outputs.shape)])


@functools.cache
def _per_microsecond(device: str, cpu_threads: int) -> float:
    tasks, threads = (8192, 256) if device == "cuda" else (32 * cpu_threads, 1)
    job = functools.partial(_peak, torch.rand(64, device=device), tasks=tasks, threads=threads)
    lanes = _lanes(explain(job).choices[0].target)
    taken = graph_time([job]) if device == "cuda" else race({"peak": job})["peak"]
    return tasks * threads * lanes * _CHAINS * _ROUNDS / taken


def arithmetic_floor(products: int, device: str) -> float:
    """Microseconds for this many float32 multiply-adds, without tensor cores."""
    return products / _per_microsecond(device, torch.get_num_threads())
