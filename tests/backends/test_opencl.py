"""Operators on OpenCL, and the language's rules there. POLYKERN_TEST_OPENCL picks the device."""

import itertools

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.core.dtypes import INTEGERS
from polykern.ir.operations import OPERATIONS
from polykern.runtime import backend, frontend
from polykern.testing.catalogue import CATALOGUE
from polykern.testing.samples import rehearse
from tests.support.catalogue_checks import EXAMPLES, conforms
from tests.support.kernel_calls import run_kernel, run_uneven_warps
from tests.support.processes import LONG

INTERPRETER = testing.Engine("interpreter:sm_90")


@pytest.mark.parametrize(
    ("turn", "example"), [*enumerate(EXAMPLES)], ids=[e.name for e in EXAMPLES]
)
def test_conformance(opencl, turn, example):
    """PoCL takes up to a second for a kernel, so the examples take turns at dtypes and layouts."""
    # A broadcast array of counts would not have the total that the case names.
    layouts = [
        name for name in testing.LAYOUTS if "repeat" not in example.name or "broad" not in name
    ]
    dtypes = example.dtypes
    if not LONG:
        family = len(example.name.partition("_")[0])  # its members share kernels
        dtypes = [dtypes[family % len(dtypes)]]
        layouts = [layouts[turn // 9 % len(layouts)]] * (turn % 9 == 0)
    least = 3 if example.name == "categorical" else 1  # one example draws three, all different
    for dtype in dtypes:
        assert conforms(
            opencl, example, dtype, sizes=[least, 12, 17] if LONG else [12], layouts=layouts
        )


def test_the_emitter_has_every_operation_that_needs_no_feature(opencl):
    from polykern.backends.opencl import expressions
    from polykern.backends.opencl.lockstep import LockstepEmitter

    known = {name.removeprefix("emit_") for name in dir(LockstepEmitter)} | expressions.LANEWISE
    wanted = {name for name, op in OPERATIONS.items() if op.model != "simd" and not op.feature}
    assert wanted - known == {"param"}


@kl.kernel
def each_formula(*arrays, formulas):
    """A row of bits for each formula."""
    *inputs, result = arrays
    for item in kl.each(result.shape[1]):
        for row, formula in enumerate(formulas):
            value = formula(*(array.load(item) for array in inputs))
            if value.dtype.is_float:
                bits = value.bitcast({2: kl.u16, 4: kl.u32, 8: kl.u64}[value.dtype.itemsize])
                value = kl.where(kl.isnan(value), 0, bits)
            result.store(row, item, value.to(kl.u64))


def assert_same_bits(engine, formulas, *arrays):
    """The interpreter is NumPy, and the language's tests hold it to independent references."""
    size = len(arrays[0])
    launch = {"out": (kl.u64, [len(formulas), size]), "tasks": -(-size // 64), "threads": 64}
    got, wanted = (
        each(run_kernel, each_formula, *arrays, formulas=tuple(formulas), **launch)
        for each in (engine, INTERPRETER)
    )
    np.testing.assert_array_equal(got, wanted)


def test_integers_wrap_divide_shift_and_convert_as_everywhere(opencl):
    edges = [0, 1, -1, 7, 31, 33, 64, 127, 128, 0x7FFF, 0x8000, 0xFFFF, 2**31 - 1, 2**31]
    edges += [2**53 + 1, 2**63 - 1, -(2**63)]
    left, right = np.array(list(itertools.product(edges, edges))).T.copy()
    operations = [
        *(getattr(kl.Value, f"__{name}__") for name in ("add", "mul", "floordiv", "mod", "lt")),
        *(kl.Value.__lshift__, kl.Value.__rshift__, kl.minimum),
        lambda a, b: a + 1 > a,
        lambda a, b: a.to(kl.f32),
    ]
    formulas = [
        lambda a, b, dtype=dtype, operation=operation: operation(a.to(dtype), b.to(dtype))
        for dtype, operation in itertools.product(INTEGERS, operations)
    ]
    assert_same_bits(opencl, formulas, left, right)


def stepped(half, step):
    """The float32 that is so many steps further from zero."""
    single = half.to(kl.f32)
    return kl.where(kl.isnan(single), single, (single.bitcast(kl.u32) + step).bitcast(kl.f32))


def test_16_bit_floats_convert_exactly(opencl):
    """Every value, and floats on and to either side of each point where rounding turns."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    formulas = []
    for dtype, tie in ((kl.f16, 1 << 12), (kl.bf16, 1 << 15)):
        formulas.append(lambda bits, dtype=dtype: bits.bitcast(dtype).to(kl.f32))
        formulas += [
            lambda bits, dtype=dtype, step=step: stepped(bits.bitcast(dtype), step).to(dtype)
            for step in (tie - 1, tie, tie + 1)
        ]
    assert_same_bits(opencl, formulas, patterns)


def test_floats_are_fused_only_when_asked_and_round_correctly(opencl):
    a, b = np.random.default_rng(0).uniform(0.5, 2, (2, 500))
    a[:100] *= 1e-39
    operations = [
        lambda a, b: a * b - b,
        lambda a, b: b * b + a,
        lambda a, b: kl.fma(b, b, -(b * b)) != 0,
        lambda a, b: a / b,
        lambda a, b: kl.sqrt(a),
        lambda a, b: (b * 1e9).to(kl.i32),
    ]
    formulas = [
        lambda a, b, dtype=dtype, operation=operation: operation(a.to(dtype), b.to(dtype))
        for dtype, operation in itertools.product((kl.f32, kl.f64), operations)
    ]
    assert_same_bits(opencl, formulas, a, b)


def test_warps_exchange_when_only_some_of_a_block_take_part(opencl):
    np.testing.assert_array_equal(run_uneven_warps(opencl), run_uneven_warps(INTERPRETER))


@kl.kernel
def extremes(values, result):
    shared, thread = kl.local(values.dtype, 3), kl.thread_id()
    shared.store(thread, 0, mask=thread < 3)
    kl.barrier()
    for place, kind in enumerate(("add", "min", "max")):
        shared.atomic(kind, place, values.load(thread))
    kl.barrier()
    result.store(thread, shared.load(thread, mask=thread < 3), mask=thread < 3)


@pytest.mark.parametrize("dtype", [kl.u32, kl.i64])
def test_atomics(opencl, dtype):
    values = np.random.default_rng(0).integers(*dtype.limits, 64, dtype.numpy)
    result = opencl(run_kernel, extremes, values, out=(dtype, [3]), threads=64)
    assert result.tolist() == [values.sum(dtype=dtype.numpy), min(values.min(), 0), values.max()]


@pytest.fixture
def limited(opencl, monkeypatch):
    """Makes the device claim other limits."""
    from polykern.backends.opencl import device

    def limit(**limits):
        number = int(opencl.name.partition(":")[2] or 0)
        found = device.numbered(number)
        smaller = device.OpenCLBackend(found, device.Limits.of(found)._replace(**limits))
        monkeypatch.setitem(backend._opened, ("opencl", number), smaller)
        frontend.forget_calls()
        return smaller

    yield limit
    frontend.forget_calls()


def test_without_float64_python_floats_work_and_float64_arrays_are_declined(opencl, limited):
    assert "lacks float64" in limited(extensions=frozenset()).description
    scaled, x = pk.elementwise(lambda x, by: x * by), np.arange(1, 5, dtype=np.float32)
    np.testing.assert_array_equal(opencl(scaled, x, 0.1), x * np.float32(0.1))
    assert np.isposinf(opencl(scaled, x, 1e300)).all()
    with pytest.raises(pk.NoKernelError, match=r"declined .*the device has no float64"):
        opencl(scaled, x.astype(np.float64), 0.1)


def test_every_example_has_a_plan_for_256_threads_and_32_kib(limited):
    """Those are the limits of many GPUs."""
    target = limited(threads=256, local_bytes=32 << 10).target
    for example in CATALOGUE:
        (case,) = example.cases(example.dtypes[-1])
        assert rehearse(example.function, case, target, gradients=False)


@kl.kernel
def count_up(y):
    for item in kl.each(y.shape[0]):
        y.store(item, item.to(y.dtype))


def test_a_device_with_small_blocks_gets_the_next_planner(opencl, limited):
    limited(threads=64)
    op = pk.Operator(lambda x: pk.Call(pk.View.dense("y", x.dtype, x.shape)), listed=False)
    op.planner("opencl")(lambda call, _: pk.Plan([pk.Launch(count_up(call.outputs), 1, 128)]))
    op.planner()(lambda call, at: pk.Plan([pk.Launch.over(100, count_up(call.outputs), at)]))
    assert opencl(op, np.zeros(100)).tolist() == [*range(100)]
    report = str(pk.explain(opencl, op, np.zeros(100)))
    assert "2 tasks of 64 threads" in report
    assert "it needs 128 threads, and the device allows 64" in report


def test_a_kernel_s_own_limit_on_threads_declines_it(opencl, limited, monkeypatch):
    monkeypatch.setattr(limited(), "_most_threads", lambda function: 32)
    with pytest.raises(pk.NoKernelError, match="64 threads, and its registers leave room for 32"):
        opencl(run_kernel, extremes, np.zeros(64, np.int64), out=(kl.i64, [3]), threads=64)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"local_bytes": 2070}, "bytes of local memory"),
        ({"parameter_bytes": 32}, "bytes of parameters"),
        ({"extensions": frozenset({"cl_khr_int64_base_atomics"})}, "no 64-bit atomic min and max"),
    ],
)
def test_a_kernel_beyond_the_device_is_declined(opencl, limited, limits, reason):
    limited(**limits)
    with pytest.raises(pk.NoKernelError, match=reason):
        opencl(run_kernel, extremes, np.zeros(64, np.int64), out=(kl.i64, [3]), threads=64)
