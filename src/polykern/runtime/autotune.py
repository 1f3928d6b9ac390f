"""Opt-in timing of the plans that a planner offers besides its own choice."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.core.dtypes import u8
from polykern.core.integers import clamp
from polykern.core.targets import Target
from polykern.core.views import ALIGNMENT, Scalar, View
from polykern.runtime import backend, cache, calls, hooks
from polykern.runtime.plans import Plan

_SECONDS_A_TRIAL = 1e-3
_MOST_RUNS_A_TRIAL = 100
_TRIALS = 5
# The planner's own choice stays unless another wins by more than timings wander.
_MARGIN = 0.97

_chosen: bool | None = None


def set_autotune(enabled: bool | None) -> None:
    """Whether a first call times the plans on offer and keeps the fastest, here and on disk.

    None, the default, follows POLYKERN_AUTOTUNE=1. Another plan may add in another order, so this
    can change the last bits of a sum such as a weight gradient.
    """
    global _chosen
    if enabled is not None and not isinstance(enabled, bool):
        raise TypeError(f"set_autotune: enabled must be True, False or None, got {enabled!r}")
    _chosen = enabled
    calls.forget_calls()


def is_enabled() -> bool:
    if _chosen is not None:
        return _chosen
    return os.environ.get("POLYKERN_AUTOTUNE", "") not in ("", "0")


def fastest(plan: Plan) -> Plan:
    """`plan`, or the best of its alternatives if autotuning is on and a call is being prepared."""
    site = hooks.PREPARING.get()
    if plan.alternatives is None or site is None or not is_enabled():
        return plan
    front, engine, like = site
    offers = (other.unless_refused(engine.target) for other in plan.alternatives())
    plans = [plan, *(other for other in offers if isinstance(other, Plan))]
    key = cache.key("autotune", engine.description, *map(_describe, plans))
    if (stored := cache.read(key)) is not None:
        return plans[int(stored)]
    stream = front.trial_stream(like)
    if stream is None or len(plans) == 1:
        return plan
    times = _time(plans, site, stream)
    times[0] *= _MARGIN
    best = times.index(min(times))
    cache.write(key, str(best).encode())
    return plans[best]


def _describe(plan: Plan) -> str:
    """Without tracing, so that a stored choice costs nothing for the plans that lost."""
    launches = ((launch, launch.kernel) for launch in plan.launches)
    return repr(
        [(k.kernel.name, k.arguments, k.constants, n.tasks, n.threads) for n, k in launches]
    )


def _stand_ins(plans: Sequence[Plan], target: Target) -> dict[str, View | Scalar]:
    """For each buffer that any plan uses, the bytes that they reach, or its scalar."""
    found: dict[str, View | Scalar] = {}
    reach: dict[str, tuple[int, int]] = {}
    for launch in (launch for plan in plans for launch in plan.launches):
        for operand in launch.trace(target).operands:
            name = operand.buffer
            found[name] = operand
            if isinstance(operand, View):
                edges = [operand.byte_offset + n * operand.dtype.itemsize for n in operand.extent]
                edges += reach.get(name, (0, 1))
                low, high = reach[name] = min(edges) // ALIGNMENT * ALIGNMENT, max(edges)
                found[name] = View(name, u8, (high - low,), (1,), low)
    return found


def _time(plans: Sequence[Plan], site: hooks.Site, stream: int) -> list[float]:
    """Seconds for each plan, on arrays of zeros: the caller's might be written in place."""
    front, engine, like = site
    stand_ins = _stand_ins(plans, engine.target)
    buffers, places = list(stand_ins.values()), {name: at for at, name in enumerate(stand_ins)}
    zeros = {
        name: front.from_host(np.full(view.shape, 0, np.uint8), like)
        for name, view in stand_ins.items()
        if isinstance(view, View)
    }
    last = front.from_host(np.zeros(1, np.uint8), like)

    def seconds(plan: Plan) -> float:
        arrays = zeros | {
            view.buffer: front.from_host(np.array(data, view.dtype.numpy, order="C"), like)
            for view, data in plan.tables.items()
        }
        values: list[Any] = [
            front.address(arrays[name]) - view.byte_offset if isinstance(view, View) else 0
            for name, view in stand_ins.items()
        ]
        steps = [
            backend.Step.of(launch, engine.target, buffers, places, set(places.values()))
            for launch in plan.launches
            if launch.tasks > 0
        ]
        run = engine.bind(steps, backend.Memory(buffers, len(buffers), 0, 0))

        def trial(runs: int) -> float:
            front.read_bytes(last)
            start = time.perf_counter()
            for _ in range(runs):
                run(values, stream)
            front.read_bytes(last)
            return (time.perf_counter() - start) / runs

        once = min(trial(1), trial(1))
        runs = clamp(int(_SECONDS_A_TRIAL / max(once, 1e-9)), 1, _MOST_RUNS_A_TRIAL)
        return min(trial(runs) for _ in range(_TRIALS))

    return [seconds(plan) for plan in plans]
