"""polykern.testing passes a right operator, and catches each kind of wrong one."""

import itertools

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.backends.cuda import ptx
from polykern.testing.cases import arranged

CALLS = itertools.count()


@kl.kernel
def halve_rows(x, y, *, fault):
    rows, columns = x.shape
    for row in kl.each(rows):
        for column in kl.loop(columns - (fault == "short")):
            value = x.load(row, column + (fault == "overrun")).to(kl.compute_dtype(x.dtype))
            if fault == "narrow":
                value = value.to(kl.f32).to(value.dtype)
            if fault == "hides NaN":
                value = kl.where(kl.isnan(value), 0, value)
            y.store(row, column, (value / 2).to(y.dtype))


def halving(fault=None, device="simd"):
    def halve(x):
        return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x)

    def plan(call, target):
        x = call.x
        if fault == "assumes dense" and min(x.strides) > 0:
            x = x.restride(x.shape, call.outputs.strides)
        kernel = halve_rows(x, call.outputs, fault=fault)
        return pk.Plan([pk.Launch.over(x.shape[0], kernel, target)])

    op = pk.Operator(halve, listed=False)
    op.planner(device)(plan)
    op.gradient()(lambda backward, dy: dy / (2.001 if fault == "gradient" else 2))
    return op


def check(function, **options):
    options = {"engines": "interpreter:avx2", "dtypes": ["float64"], "sizes": [0, 5], **options}
    return testing.check(function, lambda x: x / 2, lambda draw, size: draw(3, size), **options)


def test_by_default_it_runs_every_engine_dtype_layout_and_size():
    seen = []

    def watched(x):
        seen.append((str(x.dtype), x.shape[1]))
        return x / 2

    counts = testing.check(watched, lambda x: x / 2, lambda draw, size: draw(3, size))
    assert {"cpu", "torch", "interpreter:avx512", "interpreter:sm_90"} <= set(counts)
    assert set(counts.values()) == {4 * (len(testing.EDGE_SIZES) + 2 * len(testing.LAYOUTS))}
    names = ("float16", "bfloat16", "float32", "float64")
    assert set(itertools.product(names, testing.EDGE_SIZES)) <= set(seen)


def test_a_gpu_only_operator_is_interpreted_compiled_and_refused_by_the_cpu(monkeypatch):
    compiled, compile_to_ptx = [], ptx.ptx
    monkeypatch.setattr(ptx, "ptx", lambda *given: compiled.append(compile_to_ptx(*given)))
    engines = ["cpu", "interpreter:sm_75"]
    counts = check(halving(device="cuda"), engines=engines, nonfinite=True, gradients=True)
    assert counts["cpu"] == 0 < counts["interpreter:sm_75"]
    assert ".target sm_75" in compiled[0]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("short", pk.KernelError, "never written"),
        ("overrun", pk.KernelError, "out of bounds"),
        (
            "narrow",
            AssertionError,
            r"halve\(float64\[3, 5\].*interpreter:avx2: the result is wrong",
        ),
        ("assumes dense", AssertionError, r"with strides \[1, 3\]"),
        ("hides NaN", AssertionError, "it is 0.0, and the reference nan"),
        ("gradient", AssertionError, "the gradient of argument 0 is wrong"),
    ],
)
def test_a_faulty_kernel_is_caught(fault, error, message):
    with pytest.raises(error, match=message):
        check(halving(fault), nonfinite=True, gradients=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x / 2)[:2], r"is float64\[2, 0\], and its reference float64\[3, 0\]"),
        (lambda x: (x / 2).astype(int), "is int64"),
        (lambda x: (x / 2).astype(np.float32), "float32, which is narrower than every float"),
        (lambda x: (x / 2, x), "there are 2 results"),
        (lambda x: x / 2 * (1 + next(CALLS) % 2 * 2e-16), "a second call gave other bits"),
        (lambda x: np.divide(x.base, 2, out=x.base).copy(), "it changed an input"),
    ],
)
def test_a_faulty_result_is_caught(function, message):
    with pytest.raises(AssertionError, match=message):
        check(function, engines="cpu", sizes=[0, 5] if "3, 0" in message else [5], layouts=[])


def test_rounding_twice_is_caught():
    def third(x):
        return (x * x.dtype.type(1 / 3)).astype(x.dtype)

    with pytest.raises(AssertionError, match="is wrong in"):
        testing.check(third, lambda x: x / 3, lambda draw, n: draw(n), engines="cpu")


def test_checking_nothing_fails():
    with pytest.raises(AssertionError, match="nothing was checked"):
        check(halving(device="cuda"), engines="cpu")
    with pytest.raises(ValueError, match="an engine is cpu, torch, gpu"):
        check(halving(), engines="tpu")


@pytest.mark.parametrize("layout", testing.LAYOUTS)
def test_each_layout_changes_the_strides_or_the_address(layout):
    x = np.arange(24.0).reshape(2, 3, 4)
    moved = arranged(x, layout)
    assert moved.strides != x.strides or moved.ctypes.data % 8
    assert layout.startswith("broadcast") or (moved == x).all()
