"""The kernel language means the same on every back end, and what NumPy says it should."""

import re

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import CpuBackend, machines
from polykern.backends.cpu.emitter import CpuEmitter
from polykern.backends.cuda.emitter import CudaEmitter
from polykern.backends.interpreter.arithmetic import PURE
from polykern.backends.interpreter.machine import Machine
from polykern.backends.llvm.emitter import INSTRUCTIONS, INTRINSICS
from polykern.core.dtypes import FLOATS, INTEGERS, KERNEL_DTYPES, as_dtype
from polykern.core.integers import ceil_div
from polykern.core.targets import CPU_TARGETS
from polykern.ir.operations import OPERATIONS
from tests.conftest import GPU, get_engine
from tests.support.kernel_calls import run_kernel

ENGINES = [
    *(f"cpu:{level}" for level in machines.host_levels()),
    *(f"interpreter:{name}" for name in ("sse2", "sm_75", "sm_90")),
    GPU,
]
LANES = 8


@pytest.fixture(params=ENGINES)
def anywhere(request):
    return get_engine(request.param)


@kl.kernel
def map_lanes(*arrays, formula):
    *inputs, result = arrays
    first = kl.task_id() * 64
    for span in kl.spans(kl.minimum(first + 64, result.shape[0]), LANES, first):
        result.store(span, formula(*(array.load(span) for array in inputs)))


def mapped(engine, formula, dtype, *arrays):
    size = len(arrays[0])
    out, tasks = (as_dtype(dtype), [size]), ceil_div(size, 64)
    return engine(run_kernel, map_lanes, *arrays, out=out, tasks=tasks, formula=formula)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    if as_dtype(actual.dtype).is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])
    np.testing.assert_array_equal(actual, expected)


def edge_integers(dtype):
    low, high = dtype.limits
    values = {
        low,
        low + 1,
        high - 1,
        high,
        *(n for n in (-70, -7, -1, 0, 1, 2, 7, 8, 63, 64) if n >= low),
    }
    return np.array(sorted(values), dtype.numpy)


def test_every_back_end_covers_the_table_of_operations():
    for name, operation in OPERATIONS.items():
        if name == "param":
            continue
        assert name in PURE or hasattr(Machine, f"run_{name}"), name
        for emitter, model in ((CpuEmitter, "simd"), (CudaEmitter, "simt")):
            emitted = name in INSTRUCTIONS or name in INTRINSICS or hasattr(emitter, f"emit_{name}")
            assert emitted == (operation.model in (None, model)), (name, model)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("half", [kl.f16, kl.bf16])
def test_16_bit_floats_convert_exactly(anywhere, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half.numpy)
    singles = every.astype(np.float32)
    assert_same(mapped(anywhere, lambda v: v.to(kl.f32), kl.f32, every), singles)
    # Each value, each tie between neighbours, and the floats on either side of the tie.
    tie = singles.view(np.uint32) + (1 << (15 if half is kl.bf16 else 12))
    subnormal_ties = (np.arange(2048, dtype=np.float32) * 2**-25).view(np.uint32)
    ties = np.concatenate([tie, subnormal_ties])
    probes = np.concatenate([singles.view(np.uint32), ties - 1, ties, ties + 1]).view(np.float32)
    assert_same(mapped(anywhere, lambda v: v.to(half), half, probes), probes.astype(half.numpy))


def test_wide_values_round_once_to_16_bits(anywhere):
    doubles = np.array([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 1e300, -1e-300, np.nan])
    expected = np.array([1 + 2**-7, 1 + 2**-7, np.inf, -0.0, np.nan], ml_dtypes.bfloat16)
    assert_same(mapped(anywhere, lambda v: v.to(kl.bf16), kl.bf16, doubles), expected)
    integers = np.array([2**62 + 2**54 + 1, -(2**62 + 2**54 + 1), 2**62 + 2**54, 257, -(2**63)])
    expected = np.array([2**62 + 2**55, -(2**62 + 2**55), 2**62, 256, -(2.0**63)]).astype(
        expected.dtype
    )
    assert_same(mapped(anywhere, lambda v: v.to(kl.bf16), kl.bf16, integers), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_saturate_as_integers(anywhere, dtype):
    low, high = dtype.limits
    floats = np.array(
        [np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -0.9, 100.5, high + 1.0], np.float32
    )
    expected = np.array([0, high, low, high, low, 2, 0, 100, high], dtype.numpy)
    assert_same(mapped(anywhere, lambda v: v.to(dtype), dtype, floats), expected)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:overflow")
@pytest.mark.parametrize("dtype", [kl.i8, kl.u16, kl.i32, kl.i64, kl.u64])
def test_integer_operators_follow_numpy(anywhere, dtype):
    left, right = (grid.ravel() for grid in np.meshgrid(*[edge_integers(dtype)] * 2))
    for formula in (
        lambda a, b: (a // b) ^ (a % b) * 3,
        lambda a, b: a // 7 + a % 7 * (b // 4) - b % 4,
        lambda a, b: (a << b) + (a >> b) * 5 + (abs(a) | ~b),
    ):
        assert_same(mapped(anywhere, formula, dtype, left, right), formula(left, right))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_partial_vectors_touch_only_their_lanes(anywhere, dtype):
    def unchanged(vector):
        return vector

    for size in range(1, 2 * LANES):
        data = (np.arange(size + 1) % 3).astype(dtype.numpy)[1:]
        assert_same(mapped(anywhere, unchanged, dtype, data), data)


def test_minimum_and_maximum_keep_nan(anywhere):
    left, right = np.array([[1, np.nan, 3, -np.inf], [2, 0, np.nan, 4]], np.float32)
    assert_same(mapped(anywhere, kl.minimum, kl.f32, left, right), np.minimum(left, right))
    assert_same(mapped(anywhere, kl.maximum, kl.f32, left, right), np.maximum(left, right))


@kl.kernel
def collatz_steps(starts, steps):
    for item in kl.each(starts.shape[0]):
        value, count = kl.var(starts.load(item)), kl.var(kl.zeros(kl.i32))
        for _ in kl.loop_while(lambda value=value: value.get() != 1):
            with kl.when(value.get() % 2 == 0):
                value.set(value.get() // 2)
            with kl.otherwise():
                value.set(3 * value.get() + 1)
            count.add(1)
        steps.store(item, count.get())


def test_loops_and_branches_diverge(anywhere):
    starts = np.array([1, 2, 3, 6, 7, 27])
    steps = anywhere(run_kernel, collatz_steps, starts, out=(kl.i32, [6]), threads=32)
    assert steps.tolist() == [0, 1, 7, 8, 16, 111]


@kl.kernel
def gather_scaled(table, indices, scale: kl.f32, negate, result):
    values = table.load(indices.load(0, lanes=4)) * scale
    result.store(0, kl.interleave([values, kl.where(negate, -values, values)]))


def test_gathers_and_run_time_scalars(anywhere):
    table, indices = np.arange(10, dtype=np.float32), np.array([7, 0, 3, 3])
    result = anywhere(run_kernel, gather_scaled, table, indices, 0.5, True, out=(kl.f32, [8]))
    assert result.tolist() == [3.5, -3.5, 0, 0, 1.5, -1.5, 1.5, -1.5]


@kl.kernel
def histogram_and_total(values, result):
    counts, thread = kl.local(kl.i32, 4), kl.thread_id()
    counts.store(thread, 0, mask=thread < 4)
    kl.barrier()
    value = values.load(thread)
    counts.atomic("add", value & 3, 1)
    total = kl.block_reduce(value)
    result.store(thread, counts.load(thread, mask=thread < 4).to(kl.i64), mask=thread < 4)
    result.store(4, total, mask=thread == 95)


@pytest.mark.parametrize("name", ["interpreter:sm_90", GPU])
def test_threads_of_a_block_cooperate(name):
    values = np.random.default_rng(0).integers(0, 1 << 40, 96)
    result = get_engine(name)(
        run_kernel, histogram_and_total, values, out=(kl.i64, [5]), threads=96
    )
    assert result.tolist() == [*np.bincount(values & 3), values.sum()]


@kl.kernel
def read_by_address(address, result):
    result.store(0, kl.array_at(address, kl.f32, [2, 3], [3, 1]).load(1, 0, lanes=3))


@pytest.mark.parametrize("name", ["cpu", "interpreter:sm_90"])
def test_an_array_can_be_named_by_its_address(name):
    data = np.arange(6, dtype=np.float32)
    kernel = kl.kernel(lambda table, result: read_by_address.__wrapped__(table.load(0), result))
    result = get_engine(name)(run_kernel, kernel, np.array([data.ctypes.data]), out=(kl.f32, [3]))
    assert result.tolist() == [3, 4, 5]


def _conversions(target_name):
    interpreter = get_engine(f"interpreter:{target_name}")
    interpreter.stand_in.functions.clear()  # of those that earlier tests ran
    for source in FLOATS:
        for wanted in (*FLOATS, kl.u8, kl.i64, kl.boolean):
            mapped(interpreter, lambda v, to=wanted: v.to(to), wanted, np.ones(9, source.numpy))
    return interpreter.stand_in


@pytest.mark.parametrize("level", CPU_TARGETS)
def test_no_cpu_level_needs_a_helper_function(level):
    compiler = CpuBackend(CPU_TARGETS[level])
    for function in _conversions(level).functions:
        called = re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", compiler.assembly(function), re.M)
        assert called == [".Lwork"]


@pytest.mark.parametrize("name", ["sm_75", "sm_90"])
def test_ptxas_takes_every_conversion(assemble, name):
    interpreter = _conversions(name)
    for function in interpreter.functions:
        assert "registers" in assemble(function, interpreter.target)


def _branch_in_python(x, result):
    if x.load(0) > 0:
        result.store(0, 1.0)


def _leak_from_loop(x, result):
    for i in kl.loop(4):
        last = x.load(i)
    result.store(0, last)


def _break_out(x, result):
    for _ in kl.loop(4):
        break


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (_branch_in_python, "kl.when"),
        (_leak_from_loop, "kl.var"),
        (_break_out, "kl.loop_while"),
        (lambda x, result: result.store(0, x.load(0) + x.shape[0]), r"float32 meets int64.*\.to"),
        (lambda x, result: result.store(0, x.load(0).to(kl.bf16) * 2), "compute in float32"),
        (lambda x, result: result.store(0, x.load(0).to(kl.f64)), "array.dtype"),
        (lambda x, result: result.store(0, x.load(0, 0)), "1 axes, but got 2"),
        (lambda x, result: result.store(kl.thread_id(), 0.0), "only in simt"),
        (lambda x, result: [None for _ in range(x.shape[0])], r"kl.loop\(n\)"),
    ],
)
def test_tracing_errors_name_the_line_and_the_remedy(body, advice):
    with pytest.raises(pk.KernelError, match=rf"test_language.py:\d+: .*{advice}"):
        run_kernel(kl.kernel(body), np.ones(4, np.float32), out=(kl.f32, [1]))


def test_a_kernel_may_not_write_its_input():
    with pytest.raises(pk.KernelError, match="not an output"):
        run_kernel(kl.kernel(lambda x, result: x.store(0, 1.0)), np.ones(4), out=(kl.f32, [1]))


def _missing_barrier(x, result):
    shared, thread = kl.local(kl.f32, 32), kl.thread_id()
    shared.store(thread, x.load(thread))
    result.store(thread, shared.load(31 - thread))


def _overwrite_while_read(x, result):
    shared, thread = kl.local(kl.f32, 32), kl.thread_id()
    shared.store(thread, x.load(thread))
    kl.barrier()
    result.store(thread, shared.load(0))
    shared.store(thread, 0.0)


def _partial_barrier(x, result):
    with kl.when(kl.thread_id() < 5):
        kl.barrier()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (
            lambda x, result: result.store(kl.thread_id(), x.load(kl.thread_id() + 1)),
            "out of bounds",
        ),
        (
            lambda x, result: result.store(kl.thread_id(), kl.local(kl.f32, 2).load(1)),
            "uninitialised",
        ),
        (lambda x, result: result.store(0, 1.0), "two writes"),
        (lambda x, result: result.store(kl.thread_id(), x.load(1, lanes=2)[0]), "misaligned"),
        (lambda x, result: result.store(0, 1.0, mask=kl.thread_id() == 0), "never written"),
        (_missing_barrier, "read after write"),
        (_overwrite_while_read, "write after read"),
        (_partial_barrier, "only some"),
    ],
)
def test_the_interpreter_catches_planted_faults(body, fault):
    interpret = get_engine("interpreter:sm_90")
    with pytest.raises(pk.KernelError, match=fault):
        interpret(
            run_kernel, kl.kernel(body), np.ones(32, np.float32), out=(kl.f32, [32]), threads=32
        )
