"""The native launcher, against a stand-in for the driver."""

import ctypes
import struct

import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cuda import launches
from polykern.core.targets import cuda_target
from polykern.runtime.backend import Step

OURS, KERNEL = 0x1000, 0x2000
Pointer, Slots = ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)


@pytest.mark.parametrize("current", [OURS, 0, 0x3000])
def test_a_launch_runs_in_its_own_context_and_restores_the_callers(current):
    stack, seen, failures = [current], [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, Slots)
    def get_context(out):
        out[0] = stack[-1]
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, Pointer, *[ctypes.c_uint] * 7, Pointer, Pointer, Slots)
    def launch_kernel(*arguments):
        *described, extra = arguments
        size = ctypes.cast(extra[3], Slots)[0]
        seen.extend([stack[-1], described, extra[0:5:2], ctypes.string_at(extra[1], size)])
        return 7

    push = ctypes.CFUNCTYPE(ctypes.c_int, Pointer)(lambda context: stack.append(context) or 0)
    pop = ctypes.CFUNCTYPE(ctypes.c_int, Slots)(lambda out: stack.pop() and 0)
    addresses = [ctypes.cast(f, Pointer).value for f in (get_context, push, pop, launch_kernel)]

    out = pk.View.dense("out", kl.f64, [5])
    launch = pk.Launch(kl.kernel(lambda out, value: out.store(0, value))(out, 2.5), 3, 64)
    step = Step.of(launch, cuda_target(90), [None, out], {"out": 1}, {1})
    launches.launcher(launches.Fixed(*addresses, OURS, KERNEL), step, failures.append)([0, 0x40], 9)

    described = [KERNEL, 3, 1, 1, 64, 1, 1, 0, 9, None]
    assert seen == [OURS, described, [1, 2, 0], struct.pack("qqqd", 0x40, 0, 5, 2.5)]
    assert (stack, failures) == ([current], [7])
