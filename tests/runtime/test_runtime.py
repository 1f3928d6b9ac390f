"""Prepared calls, the thread count, the verifier, and what importing polykern loads."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import machines
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ir.nodes import walk
from polykern.ir.verifier import verify
from tests.support.processes import in_new_process

X, W = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4), np.full((2, 1, 1, 1), 2, np.float32)


def test_bfloat16_constants_round_once():
    values = np.random.default_rng(0).integers(0, 0x7F800001, 2000, np.uint32).view(np.float32)
    for value in (*values, *-values[:9], -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 2.0**-134, 3.4e38, np.inf):
        expected = np.float32(value).astype(kl.bf16.numpy).view(np.uint16)
        assert kl.bf16.bit_pattern(float(value)) == expected
    assert kl.bf16.bit_pattern(1 + 2**-8 + 2**-40) == 0x3F81


def test_import_loads_no_framework_and_no_compiler():
    loaded = in_new_process(
        "import sys; from polykern import *; print(*sys.modules)"
    ).stdout.split()
    heavy = {"torch", "llvmlite", "cuda", "ml_dtypes", "PIL", "typer", "rich"}
    assert not heavy & {name.partition(".")[0] for name in loaded}


def test_the_thread_count_follows_pytorch_unless_set():
    import torch

    assert pk.get_num_threads() == torch.get_num_threads()
    for bad, error in ((0, ValueError), (2.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="set_num_threads"):
            pk.set_num_threads(bad)


def test_an_unknown_cpu_level_is_refused(monkeypatch):
    monkeypatch.setenv("POLYKERN_CPU", "mmx")
    with pytest.raises(pk.DeviceError, match="POLYKERN_CPU is 'mmx'"):
        machines.host_target()


def traced(target):
    @kl.kernel
    def halve(x):
        for i in kl.loop(x.shape[0]):
            x.store(i, (x.load(i).to(kl.f32) / 2).to(kl.f16))

    function = pk.Launch(halve(pk.View.dense("x", kl.f16, [4])), 1).trace(target).function
    return function, {node.op: node for node in walk(function.body)}


def test_the_verifier_refuses_what_would_crash_llvm():
    avx2 = CPU_TARGETS["avx2"]
    function, nodes = traced(avx2)
    verify(function, avx2)
    with pytest.raises(pk.KernelError, match=r"test_runtime.py:\d+: sse2 has no instruction"):
        verify(function, CPU_TARGETS["sse2"])
    with pytest.raises(pk.KernelError, match="sm_90 runs simt kernels"):
        verify(function, cuda_target(90))
    nodes["div"].args = nodes["div"].args[0], nodes["load"]
    with pytest.raises(pk.KernelError, match="operands of one type"):
        verify(function, avx2)

    function, nodes = traced(avx2)
    function.body.append(nodes["store"])
    with pytest.raises(pk.KernelError, match="outside the block"):
        verify(function, avx2)


def test_a_repeated_call_takes_each_new_scalar():
    import torch

    add, x = pk.elementwise(lambda a, b: a + b), torch.arange(4)
    for scalar in (1, 2, -(2**63), 2.5, -0.5, True, False, 2**62) * 2:
        torch.testing.assert_close(add(x, scalar), x + scalar)


def scaling(output_name):
    def declare(x, *, by):
        return pk.Call(pk.View.dense(output_name, np.float64, x.shape), x=x, by=by[0][0])

    op = pk.Operator(declare, listed=False)
    kernel = kl.kernel(lambda x, y, by: y.store(0, x.load(0) * by))
    op.planner()(lambda call, _: pk.Plan([pk.Launch(kernel(call.x, call.outputs, call.by), 1)]))
    return op


def test_options_that_are_equal_but_differ_are_planned_apart():
    op = scaling("y")
    assert [str(op(np.ones(1), by=((zero,),))[0]) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]


def test_a_new_output_may_not_take_the_name_of_an_argument():
    with pytest.raises(pk.KernelError, match="two buffers named 'x'"):
        scaling("x")(np.ones(1), by=((2.0,),))
