"""Launching one kernel, with no operator of its own."""

import numpy as np

from polykern import lang as kl
from polykern.core.views import View
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan


def run_kernel(kernel, *arrays, out, tasks=1, threads=1, **constants):
    """Launch `kernel(*arrays, result)`, where the result has the (dtype, shape) `out`."""

    def declare(*views):
        return Call(View.dense("result", *out), views=views)

    op = Operator(declare, listed=False)

    @op.planner()
    def plan(call, target):
        views = [v.aligned(16) if isinstance(v, View) else v for v in (*call.views, call.outputs)]
        on_gpu = target.model == "simt"
        return Plan([Launch(kernel(*views, **constants), tasks, threads if on_gpu else 1)])

    return op(*arrays)


@kl.kernel
def uneven_warps(values, result):
    """Warps exchange in different branches, and in loops of different lengths."""
    item = kl.task_id() * kl.thread_count() + kl.thread_id()
    warp, lane = kl.divmod(item, 32)
    value = kl.var(values.load(item))
    with kl.when(warp % 3 == 0):
        value.add(kl.exchange(value.get(), lane ^ 1))
    with kl.otherwise():
        for turn in kl.loop(warp):
            value.add(kl.exchange(value.get(), (lane + turn) % 32))
            for _ in kl.loop(lane % 3):
                value.add(1)
    # Lanes leave this loop at different turns, after exchanging together in the first.
    turn = kl.var(0)
    for _ in kl.loop_while(lambda: turn.get() <= lane % 4):
        with kl.when((turn.get() == 0) & (warp != 1)):
            value.add(kl.exchange(value.get(), 31 - lane))
        turn.add(1)
    with kl.when(kl.task_id() == 1):
        value.add(kl.block_reduce(value.get()))
    result.store(item, value.get())


def run_uneven_warps(engine):
    values = np.random.default_rng(0).integers(0, 1000, 192, np.int32)
    return engine(run_kernel, uneven_warps, values, out=(kl.i32, [192]), tasks=2, threads=96)
