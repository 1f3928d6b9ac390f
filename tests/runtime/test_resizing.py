"""Calls whose sizes keep changing, which replay a tape in place of planning."""

import math

import numpy as np
import pytest
import torch

import polykern as pk
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.frontends.numpy import FRONTEND
from polykern.ops.repeat import op
from polykern.ops.repeat.counts import summary_view
from polykern.runtime import backend, frontend, hooks, resizing
from polykern.runtime.tapes import Tape


@pytest.fixture(autouse=True)
def _afresh():
    frontend.forget_calls()
    yield
    frontend.forget_calls()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: max(1, min(-(-a // 4), b)) * 1 + 0,
        lambda a, b: (0 - a, 1 // (abs(b) + 1), -7 % (a or 3), a - -2 * b),
        lambda a, b: [math.gcd(4, a % 4), b, 1 << (a + 20).bit_length()],
        lambda a, b: ({0: "none"}.get(a % 2), b * 1.5, b != None, a * (b > 2)),  # noqa: E711
    ],
)
def test_a_replay_agrees_or_declines(function):
    grid = [(a, b) for a in range(-9, 9) for b in range(-4, 6)]
    for inputs in grid[::13]:
        tape = Tape(inputs, [True, True])
        replay = tape.replay(function(*tape.inputs))
        served = [other for other in grid if replay(other) is not None]
        assert inputs in served and len(served) > 1
        assert [replay(other) for other in served] == [function(*other) for other in served]


class _Listing(backend.Backend):
    """Its runner is the steps themselves."""

    def __init__(self, target):
        self.target = target

    def bind(self, steps, memory):
        return steps


def _calls(length, size, columns):
    """One call of each operator, on arrays that take no memory until they are touched."""
    counts = np.empty(length, np.int64)
    summary = np.empty(summary_view(length).shape, np.int64)
    x, dy = (np.empty((2, n, *columns), np.float32) for n in (length, size))
    yield op.add_counts, (counts,), {"caller": "test"}
    yield op.to_index, (counts, None), {"size": size}
    yield op.forward, (x, counts, summary), {"axis": 1, "size": size}
    yield op.gradient, (dy, counts, summary), {"axis": 1, "length": length, "shape": None}


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], cuda_target(90)], ids=["cpu", "gpu"])
def test_a_replayed_plan_is_the_planners_own(monkeypatch, target):
    monkeypatch.setattr(backend, "get", lambda *_: _Listing(target))
    rng, replayed = np.random.default_rng(0), 0
    for _ in range(60):
        length = int(rng.integers(1500, 5000))
        size = int(length * rng.uniform(2, 4))
        for operator, arguments, options in _calls(length, size, [8 * int(rng.integers(9, 12))]):
            quick = operator.resizer(FRONTEND, object(), arguments, options)
            full = FRONTEND.prepare(object(), operator, arguments, options)
            assert (quick.run, quick.allocations) == (full.run, full.allocations)
            replayed += not quick.may_recur
    assert replayed > 160


def test_changing_counts_are_seldom_planned(device):
    rng, planned = np.random.default_rng(0), []
    with hooks.observe_planning(lambda *call: planned.append(call)):
        for _ in range(100):
            counts = torch.tensor(rng.integers(0, 8, rng.integers(300, 400)), device=device)
            x = torch.rand(len(counts), device=device, requires_grad=True)
            y = pk.repeat_interleave(x, counts)
            assert torch.equal(y, x.repeat_interleave(counts))
            assert y.untyped_storage().nbytes() == y.nbytes
            assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0], counts.float())
            assert torch.equal(pk.repeats_to_index(counts), torch.repeat_interleave(counts))
    assert len(planned) < 50


def test_a_replay_keeps_the_checks():
    for total in range(20, 30):
        assert (
            len(pk.repeats_to_index(np.int32([total, 1]), output_size=total, check=False)) == total
        )
    assert pk.repeats_to_index(np.int32([0, 0]), output_size=0, check=False).shape == (0,)
    with pytest.raises(ValueError, match="an int32 index holds at most"):
        pk.repeats_to_index(np.int32([1, 1]), output_size=1 << 31, check=False)


def test_changing_counts_do_not_crowd_out_other_calls(monkeypatch):
    monkeypatch.setattr(resizing, "_MOST_KEPT", 10)
    monkeypatch.setattr(resizing, "_kept", type(resizing._kept)())
    for total in range(100, 200):
        pk.repeats_to_index(torch.tensor([total, 1]))
    assert len(frontend.PREPARED) < 40
