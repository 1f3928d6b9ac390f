"""No CPU kernel touches a byte outside its arrays. One that does ends its process."""

import faulthandler
import functools
import signal

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import machines
from tests.support.every_kernel import covering, run_and_judge
from tests.support.guard_pages import SIDES, GuardedEngine
from tests.support.processes import LONG, run_apart, seeds
from tests.support.random_calls import FUNCTIONS


def run_guarded(level, calls, expected=()):
    engine = GuardedEngine(level)
    for engine.stand_in.side in SIDES:
        launched = [run_and_judge(engine, *call) for call in calls]
        assert not set(expected).difference(*launched), engine.stand_in.side


@pytest.mark.parametrize("level", machines.host_levels() if LONG else [machines.host_target().name])
def test_every_kernel(level):
    calls, _ = covering(level)
    assert run_apart(run_guarded, level, list(calls), set().union(*calls.values())) == 0


@pytest.mark.parametrize("name", FUNCTIONS if LONG else ["logical_xor"])
def test_random_calls(name):
    calls = [(name, seed) for seed in seeds(3, 30)]
    assert run_apart(run_guarded, machines.host_target().name, calls) == 0


@kl.kernel
def copy_with_a_slip(x, table, scratch, y, slips):
    for i in kl.loop(x.shape[0]):
        scratch.store(i + slips[2], x.load(i + slips[0]) + table.load(i + slips[1]))
        y.store(i + slips[3], scratch.load(i + slips[2]))


@functools.partial(pk.Operator, listed=False)
def slipping(x, *, slips):
    return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x, slips=slips)


@slipping.planner()
def _plan(call, target):
    table, scratch = (pk.View.dense(name, kl.u8, call.x.shape) for name in ("table", "scratch"))
    kernel = copy_with_a_slip(call.x, table, scratch, call.outputs, call.slips)
    return pk.Plan([pk.Launch(kernel, 1)], [scratch], {table: np.ones(table.shape)})


def slip(side, slips):
    faulthandler.disable()
    engine = GuardedEngine(machines.host_target().name)
    engine.stand_in.side = side
    assert engine(slipping, np.full(37, 2, np.uint8), slips=slips).tolist() == [3] * 37


@pytest.mark.parametrize(("side", "step"), [("start", -1), ("end", 1)])
def test_a_slip_of_one_byte_in_any_kind_of_array_is_caught(side, step):
    assert run_apart(slip, side, (0, 0, 0, 0)) == 0
    for slips in (step * np.eye(4, dtype=int)).tolist():
        assert run_apart(slip, side, tuple(slips)) == -signal.SIGSEGV
