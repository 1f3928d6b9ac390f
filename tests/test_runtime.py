"""The kernel cache, threads, the verifier, and what importing polykern loads."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import CpuBackend, machines
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ir.nodes import walk
from polykern.ir.verifier import verify
from polykern.runtime import cache, frontend, hooks

X, W = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4), np.full((2, 1, 1, 1), 2, np.float32)


def in_new_process(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiles_as_if_new():
    """How many kernels a back end with nothing loaded has to compile for one right call."""
    compiled, fresh = [], CpuBackend(machines.host_target())
    with hooks.use_backend(fresh), hooks.observe_compiles(compiled.append):
        np.testing.assert_array_equal(pk.depthwise_conv(X, W, stride=9), 2 * X[..., :1, :1])
    return len(compiled)


def test_a_kernel_is_compiled_once_into_a_private_directory(cache_dir):
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]
    assert cache_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: cache._wrap("0" * 64, b"another kernel's code"),
    ],
)
def test_a_damaged_or_foreign_entry_is_rebuilt(cache_dir, damage):
    compiles_as_if_new()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]


def test_an_unusable_cache_only_costs_a_compile(cache_dir):
    cache_dir.write_text("a file in the directory's place")
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 1]


def test_a_cache_that_others_can_write_is_not_trusted(cache_dir):
    compiles_as_if_new()
    cache_dir.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert compiles_as_if_new() == 1


def test_trimming_keeps_the_newest_and_spares_other_files(cache_dir):
    for age in range(3):
        cache.write(f"{age + 1:064x}", bytes(1000))
        os.utime(cache_dir / f"{age + 1:064x}.kernel", (1000 - age, 1000 - age))
    (cache_dir / "notes.txt").write_text("not ours")
    assert cache.trim(2500) == 1
    assert cache.read(f"{3:064x}") is None
    assert cache.clear() == 2
    assert [path.name for path in cache_dir.iterdir()] == ["notes.txt"]


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(frontend, "_MOST_PREPARED", 5)
    for width in range(1, 20):
        pk.depthwise_conv(np.ones((1, 2, 1, width), np.float32), W, stride=9)
        assert len(frontend.PREPARED) <= 5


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


@pytest.mark.parametrize("prelude", ["", "import torch"])
def test_threads_then_a_fork(prelude):
    in_new_process(f"""
        {prelude}
        import os, sys, threading, numpy as np, polykern as pk
        x, w = np.ones((8, 8, 128, 128), "f4"), np.ones((8, 1, 3, 3), "f4")
        pk.set_num_threads(3)
        assert all((pk.depthwise_conv(x, w) == 9).all() for _ in range(50))
        assert threading.active_count() == (1 if "torch" in sys.modules else 3)
        child = os.fork()
        if child == 0:
            right = (pk.depthwise_conv(x, w[:, :, :2]) == 6).all()
            os._exit(not (right and pk.get_num_threads() == 1))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_fork_before_the_first_call_does_not_join_a_dead_team():
    in_new_process("""
        import os, signal, numpy as np, torch, polykern as pk
        torch.set_num_threads(2)
        torch.randn(1000, 1000).exp()
        child = os.fork()
        if child == 0:
            signal.alarm(60)
            y = pk.depthwise_conv(np.ones((8, 8, 128, 128), "f4"), np.ones((8, 1, 3, 3), "f4"))
            os._exit(not (y == 9).all())
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_thread_count_follows_pytorch_unless_set():
    import torch

    assert pk.get_num_threads() == torch.get_num_threads()
    for bad, error in ((0, ValueError), (2.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="set_num_threads"):
            pk.set_num_threads(bad)


def test_the_dump_switch_prints_each_form(monkeypatch, capsys):
    monkeypatch.setenv("POLYKERN_DUMP", "IR, llvm,asm")
    compiles_as_if_new()
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("simd kernel", "define i32", "polykern_kernel:"))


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
