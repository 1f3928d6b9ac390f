"""What call sites remember is bounded, and keeps nothing of the user's alive."""

import gc
import itertools
import resource
import sys
import weakref

import numpy as np
import torch

import polykern as pk
from polykern.backends.cpu import CpuBackend
from polykern.runtime import calls
from tests.support.processes import LONG
from tests.support.torch_calls import scale_rows


def made():
    def declare(x, weight, *, owner=None):
        return scale_rows.declare(x, weight)

    op = pk.operator(declare)
    op.planner()(scale_rows._planners[0].plan)
    return op


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(calls.CALLS, "entries", 5)
    monkeypatch.setattr(calls.PLANS, "entries", 5)
    op = made()
    for name in "abcdefghijkl":
        op(np.ones((2, 2)), np.ones(2), owner=name)
        assert len(op.calls) <= 5 >= len(op.families)


def test_neither_an_operator_nor_an_option_is_kept_alive():
    lasting, passing, owner = made(), made(), torch.nn.Identity()
    for rows, ones in itertools.product((2, 3, 4, 5, 5, 5), (np.ones, torch.ones)):
        passing(ones((rows, 2)), ones(2))
        lasting(ones((rows, 2)), ones(2), owner=(1, owner))
    references = weakref.ref(passing), weakref.ref(owner)
    del passing, owner
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_memory_is_flat_while_shapes_change(monkeypatch):
    """One call in `run` has a shape never seen before. The long mode makes a million calls."""
    shapes, run = (100_000, 10) if LONG else (400, 3)
    for budget in () if LONG else (calls.CALLS, calls.PLANS):
        monkeypatch.setattr(budget, "entries", 64)
    double, marks, kernels = pk.elementwise(lambda x: x * 2), [], set()
    operators = [
        lambda x: pk.depthwise_conv(x, x[:2, :1, :3, :3], padding=1),
        lambda x: pk.repeat_interleave(x, 2, axis=1),
        lambda x: pk.resize(x, (3, 3), data_format="channels_first"),
        lambda x: pk.categorical(x, seed=0),
        double,
    ]
    order = np.random.default_rng(0).permutation(32 * 64 * 64)[:shapes].tolist()

    def go_through(numbers):
        for turn, number in enumerate(numbers):
            shape = number % 32 + 2, 2, number // 32 % 64 + 8, number // 2048 + 8
            x = torch.ones(shape) if turn % 2 else np.ones(shape, "f4")
            for _ in range(run):
                operators[turn % len(operators)](x)
        calls.forget_calls()
        gc.collect()
        peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        marks.append((sys.getallocatedblocks(), len(kernels), peak_kilobytes))

    entry = CpuBackend.entry
    monkeypatch.setattr(CpuBackend, "entry", lambda *both: kernels.add(both[1]) or entry(*both))
    go_through(order[::2])
    go_through(order[1::2])
    blocks, new_kernels, kilobytes = np.subtract(*marks[::-1])
    assert new_kernels <= 3 and blocks < 500 + 20_000 * new_kernels, marks
    assert kilobytes < 8000 * (1 + new_kernels), marks
