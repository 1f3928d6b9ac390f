"""Repeating, against NumPy and the results of Paddle 3.3.1."""

import itertools
import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern import testing
from polykern.core.targets import cuda_target
from polykern.testing import Engine
from tests.support import paths

DATA = paths.DATA / "repeat"
CASES = json.loads((DATA / "cases.json").read_text())
BF16 = ml_dtypes.bfloat16


def summed(dy, repeats, axis=None):
    dy, axis = (dy.reshape(-1), 0) if axis is None else (dy, axis)
    dy = np.moveaxis(dy.astype(np.float64), axis, 0)
    repeats = np.ravel(repeats)
    repeats = np.repeat(repeats, len(dy) // repeats[0]) if len(repeats) == 1 else repeats
    dx = np.zeros((len(repeats), *dy.shape[1:]))
    np.add.at(dx, np.repeat(np.arange(len(repeats)), repeats), dy)
    return np.moveaxis(dx, 0, axis)


def assert_both_passes(engine, shape, repeats, axis, dtype=np.float32):
    """Small integers make every sum exact, so that one lost or doubled term shows."""
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, shape).astype(dtype)
    expected = np.repeat(x, repeats, axis)
    np.testing.assert_array_equal(engine(pk.repeat_interleave, x, repeats, axis), expected)
    dy = rng.integers(1, 4, expected.shape).astype(dtype)
    dx = engine(pk.repeat_interleave_grad, dy, repeats, axis)
    np.testing.assert_array_equal(dx, summed(dy, repeats, axis).astype(dtype), strict=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_paddle(device, case):
    arrays = np.load(DATA / "repeat_interleave.npz")
    dtype = getattr(torch, case["dtype"])
    given = {role: torch.tensor(arrays[key], device=device) for role, key in case["inputs"].items()}
    x, axis = given["x"].to(dtype), case["params"]["axis"]
    repeats = given.get("repeats", case["params"].get("repeats"))
    if case.get("error_kind") == "invalid":
        with pytest.raises((ValueError, TypeError), match="repeat_interleave: "):
            pk.repeat_interleave(x, repeats, axis)
        return
    y = pk.repeat_interleave(x, repeats, axis)
    if "error" in case:  # Paddle declines these, though they have a meaning
        assert torch.equal(y, torch.repeat_interleave(x, repeats, axis))
        return
    assert torch.equal(y.cpu(), torch.tensor(arrays[case["expected"]["y"]]).to(dtype))
    if dtype.is_floating_point:
        dx = pk.repeat_interleave_grad(given["dy"].to(dtype), repeats, axis).reshape(x.shape)
        bound = {"float64": 1e-14, "float32": 1e-6, "bfloat16": 2e-2}[case["dtype"]]
        expected = arrays[case["expected"]["dx"]]
        bound *= max(1, np.abs(expected).max(initial=0))
        np.testing.assert_allclose(dx.double().cpu(), expected, rtol=0, atol=bound)


def _sample(draw, size):
    shape, axis = [((size, 3), 0), ((2, size), 1), ((2, 3, size), 1), ((size, 2), None)][size % 4]
    length = int(np.prod(shape)) if axis is None else shape[axis]
    return shape, draw.rng.integers(0 if length > 1 else 1, 4, length), axis


@pytest.mark.parametrize("dtype", ["float32"])
def test_repeat_interleave_conforms(engine, dtype):
    def sample(draw, size):
        shape, repeats, axis = _sample(draw, size)
        return testing.Case(draw(*shape), repeats, axis)

    testing.check(
        pk.repeat_interleave, np.repeat, sample, engines=engine, dtypes=[dtype], gradients=True
    )


@pytest.mark.parametrize("dtype", ["bfloat16"])
def test_gradient_conforms(engine, dtype):
    def sample(draw, size):
        shape, repeats, axis = _sample(draw, size)
        dy = draw(*np.repeat(np.empty(shape), repeats, axis).shape)
        return testing.Case(dy, repeats.tolist(), axis)

    def reference(dy, repeats, axis):
        return summed(dy, np.array(repeats, int), axis)

    testing.check(
        pk.repeat_interleave_grad,
        reference,
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=(0, 1, 2, 7, 33, 64, 258),
        nonfinite=True,
    )


def test_index_conforms(engine):
    testing.check(
        pk.repeats_to_index,
        lambda repeats: np.repeat(np.arange(len(repeats), dtype=repeats.dtype), repeats),
        lambda draw, size: testing.Case(draw.rng.integers(0, 5, size).astype(draw.dtype)),
        engines=engine,
        dtypes=["int32"],
    )


def _counts(kind):
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 8, 9000 if kind == "small" else 2500)
    if kind == "skewed":
        counts[[0, 700, 2047, 2048]] = 255, 40_000, 254, 1100
    elif kind == "sparse":
        counts = np.zeros(7000, np.int64)
        counts[[5, 6500]] = 3, 300
    elif kind == "mixed":
        counts = (rng.pareto(0.7, 200) * 10).clip(0, 5000).astype(np.int64)
    return counts


@pytest.mark.parametrize("kind", ["small", "skewed", "sparse", "mixed"])
@pytest.mark.parametrize(("before", "after"), [((), ()), ((2,), ()), ((), (3,)), ((), (8,))])
def test_any_spread_of_counts(engine, kind, before, after):
    counts = _counts(kind)
    assert_both_passes(engine, (*before, len(counts), *after), counts, len(before))


@pytest.mark.parametrize(
    ("shape", "repeats", "axis"),
    [
        ((5, 1001), 2, 1),
        ((3000,), 11, 0),
        ((2,), 70_000, 0),
        ((2, 3, 4400), 4, 1),
        ((300, 3), [2, 0, 5], 1),
        ((3, 260), [1, 2100, 40], 0),
    ],
)
def test_shapes(engine, shape, repeats, axis):
    assert_both_passes(engine, shape, repeats, axis)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
def test_other_floats(engine, dtype):
    assert_both_passes(engine, (40,), np.arange(40) % 9 * 5, 0, dtype)
    assert_both_passes(engine, (4, 24), np.array([3, 0, 70, 1]), 0, dtype)


def test_each_cpu_level(cpu_level):
    assert_both_passes(cpu_level, (2500,), _counts("skewed"), 0)
    assert_both_passes(cpu_level, (5, 37), 3, 1, BF16)


def test_many_tasks(device):
    counts = torch.randint(0, 8, (300_000,), generator=torch.Generator().manual_seed(0))
    counts[123_456] = 1 << 21
    index = torch.repeat_interleave(counts)
    assert torch.equal(pk.repeats_to_index(counts.to(device)).cpu(), index)
    dx = pk.repeat_interleave_grad(torch.ones(len(index), device=device), counts.to(device))
    assert torch.equal(dx.cpu(), counts.float())


@settings(max_examples=40)
@given(st.data())
def test_any_strides(data):
    shape = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
    steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    x = x[tuple(slice(None, None, step) for step in steps)]
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1))
    length = x.size if axis is None else x.shape[axis]
    repeats = data.draw(st.just(2) | st.lists(st.integers(0, 9), min_size=length, max_size=length))
    expected = np.repeat(x, np.array(repeats, int), axis)
    np.testing.assert_array_equal(pk.repeat_interleave(x, repeats, axis), expected, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "c8", "c16", "S3", "U5", "M8[s]", "i2,f8"])
def test_any_dtype_moves(dtype):
    x = np.frombuffer(bytes([0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]) * 20, dtype, 12).reshape(3, 4)
    for view, axis in (x, 0), (x.T, 0), (x[:, ::2], None):
        repeats = np.arange(view.size if axis is None else len(view))
        y, expected = pk.repeat_interleave(view, repeats, axis), np.repeat(view, repeats, axis)
        assert (y.dtype, y.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "u8"])
def test_any_integer_counts(engine, dtype):
    counts = (np.arange(2100) % 3).astype(dtype)[::-1, None]
    index = engine(pk.repeats_to_index, counts)
    expected = np.repeat(np.arange(2100), counts.ravel().astype(int))
    np.testing.assert_array_equal(index, expected, strict=True)


def test_lists_and_single_counts(device):
    x = torch.tensor([5.0, 6.0], device=device)
    assert pk.repeat_interleave(x, [1, 2], output_size=3).tolist() == [5, 6, 6]
    assert pk.repeat_interleave(x, (1, 2), check=False).tolist() == [5, 6, 6]
    for two in np.int8(2), [2], torch.tensor(2, device=device), torch.tensor([2], device=device):
        assert pk.repeat_interleave(x, two).tolist() == [5, 5, 6, 6]
        assert pk.repeat_interleave(x, two, output_size=4, check=False).tolist() == [5, 5, 6, 6]
        assert pk.repeat_interleave_grad(x, two).tolist() == [11]
    assert pk.repeat_interleave_grad(x[:0], [0]).tolist() == [0]
    assert pk.repeats_to_index([2, 0, 1]).tolist() == [0, 0, 2]


def test_memory_order_is_kept():
    x = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = pk.repeat_interleave(x, [1, 0, 3, 2], 2)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 4992), (torch.float16, 5000)])
def test_gradient_is_summed_in_float32(device, dtype, total):
    x = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
    pk.repeat_interleave(x, torch.tensor([5000, 1], device=device)).sum().backward()
    assert x.grad.tolist() == [total, 1]


def test_long_sums_are_accurate_and_repeatable(device):
    dy = torch.rand(1 << 22, generator=torch.Generator().manual_seed(0)).to(device)
    first = pk.repeat_interleave_grad(dy, [5, len(dy) - 5])
    assert first[1].item() == pytest.approx(dy[5:].double().sum().item(), rel=3e-7)
    threads = pk.get_num_threads()
    try:
        pk.set_num_threads(3)
        assert torch.equal(pk.repeat_interleave_grad(dy, [5, len(dy) - 5]), first)
    finally:
        pk.set_num_threads(threads)


@pytest.mark.parametrize(("repeats", "axis"), [([2, 0, 3], 1), (3, 0), ([1, 2, 0, 0, 4, 1], None)])
def test_second_derivatives(device, repeats, axis):
    x = torch.rand(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pk.repeat_interleave(x, repeats, axis) ** 2, x)


FAULTS = [
    ([1, -2, -3], None, r"not be negative, got repeats\[1\] = -2"),
    ([1, 2, -3], 0, r"repeats\[2\] = -3"),
    ([1, 2], None, "one for each of the 3 slices, got 2"),
    ([1, 2, 3], 7, "output_size must be the total of the counts, which is 6, got 7"),
    ([1, 2, 3], 2, r"output_size 2 \(they total 6\) at repeats\[1\]"),
    ([1, 2**63 - 1, 2**63 - 1], None, r"overflows any array at repeats\[1\]"),
    ([-1], None, r"repeats\[0\] must be at least 0, got -1"),
]


@pytest.mark.parametrize(("counts", "size", "message"), FAULTS)
def test_faults_are_named(device, counts, size, message):
    x = torch.arange(3.0, device=device)
    for repeats in counts, torch.tensor(counts, device=device):
        with pytest.raises(ValueError, match=f"repeat_interleave: .*({message})"):
            pk.repeat_interleave(x, repeats, output_size=size)
    assert pk.repeat_interleave(x, 1).tolist() == [0, 1, 2]


def test_bad_arguments():
    x, counts = np.zeros(3), np.array([1, 2, 3])
    for error, message, call in [
        (TypeError, "x must be a NumPy array", lambda: pk.repeat_interleave([1], 2)),
        (TypeError, "repeats must be an integer", lambda: pk.repeat_interleave(x, 1.5)),
        (TypeError, "repeats must be an integer", lambda: pk.repeat_interleave(x, True)),
        (TypeError, "repeats must be an integer", lambda: pk.repeat_interleave(x, None)),
        (TypeError, r"repeats\[1\] must be an int", lambda: pk.repeat_interleave(x, [1, 0.5, 1])),
        (TypeError, "dtype of repeats", lambda: pk.repeat_interleave(x, counts > 0)),
        (TypeError, "NumPy array like", lambda: pk.repeat_interleave(x, torch.tensor(counts))),
        (ValueError, r"shape \(n,\)", lambda: pk.repeat_interleave(x, counts[None])),
        (ValueError, "no axis 1", lambda: pk.repeat_interleave(x, 2, 1)),
        (ValueError, "needs output_size", lambda: pk.repeat_interleave(x, counts, check=False)),
        (ValueError, "dy's length 3", lambda: pk.repeat_interleave_grad(x, counts)),
        (ValueError, "divide dy's length 3", lambda: pk.repeat_interleave_grad(x, 2)),
        (TypeError, "dtype of dy", lambda: pk.repeat_interleave_grad(counts, 1)),
        (ValueError, r"int32.*repeats\[1\]", lambda: pk.repeats_to_index(np.int32([2**30] * 3))),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("size", [1, 50, 9000])
@pytest.mark.parametrize("bad", [0, -1, 2**63 - 1])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_unchecked_faults_do_what_is_documented(engine, size, bad, columns):
    counts = np.arange(2100) % 2
    counts[20] = bad
    ends = np.minimum(np.cumsum(np.minimum(counts.astype(np.uint64), size)), size)
    ends[-1] = size
    meant = np.diff(ends.astype(int), prepend=0)
    x = np.random.default_rng(0).random((2100, *columns), np.float32)
    y = engine(pk.repeat_interleave, x, counts, 0, output_size=size, check=False)
    np.testing.assert_array_equal(y, np.repeat(x, meant, 0))
    dx = engine(pk.repeat_interleave_grad, np.ones_like(y), counts, 0, check=False)
    np.testing.assert_array_equal(dx, summed(np.ones_like(y), meant, 0))


@pytest.mark.parametrize("target", ["interpreter:sm_90", "cpu"])
@pytest.mark.parametrize(("length", "columns"), [(1 << 26, 1), (1 << 18, 256), (4, 1 << 14)])
def test_scratch_is_bounded(target, length, columns):
    from polykern.core.targets import CPU_TARGETS
    from polykern.ops.repeat import op

    target = CPU_TARGETS["avx2"] if target == "cpu" else cuda_target(90)
    counts = pk.View.dense("repeats", pk.lang.i64, [length])
    dy = pk.View.dense("dy", pk.lang.f64, [1 << 27, columns])
    call = op.gradient.declare(dy, counts, None, axis=0, length=length)
    assert op.gradient.choose(call, target).plan.scratch_bytes <= 8 * length + 1_000_000


def test_gpu_kernels_assemble(assemble):
    engine = Engine("interpreter:sm_75")
    for shape in (9000,), (9000, 8):
        counts = np.arange(9000) % 2
        y = engine(pk.repeat_interleave, np.ones(shape, BF16), counts, 0)
        engine(pk.repeat_interleave_grad, y, counts, 0)
    for function in engine.stand_in.functions:
        assert " 0 bytes spill stores" in assemble(function, engine.stand_in.target)


@pytest.mark.gpu
def test_graph_capture_without_checks():
    x = torch.rand(5000, device="cuda")
    counts = torch.full((5000,), 2, device="cuda")

    def both():
        y = pk.repeat_interleave(x, counts, output_size=10_000, check=False)
        return y, pk.repeat_interleave_grad(y, counts, check=False)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, dx = both()
    counts[:2] = torch.tensor([0, 4])
    graph.replay()
    assert torch.equal(y, x.repeat_interleave(counts))
    torch.testing.assert_close(dx, x * counts)


@pytest.mark.gpu
def test_past_two_billion_elements():
    counts = torch.tensor([3, 1 << 31, 0, 1 << 10], device="cuda")
    y = pk.repeat_interleave(torch.arange(4, dtype=torch.bfloat16, device="cuda"), counts)
    assert y[(1 << 31) + 2 : (1 << 31) + 4].tolist() == [1, 3]
    assert pk.repeat_interleave_grad(y, counts).tolist() == [0, 1 << 31, 0, 3 << 10]


@pytest.mark.parametrize(
    ("size", "threads", "local_bytes"), [(1 << 31, 1024, 48 << 10), (1 << 22, 256, 30 << 10)]
)
def test_plans_fit_a_gpus_blocks(size, threads, local_bytes):
    from polykern.ir.verifier import verify
    from polykern.ops.repeat import op

    target = replace(cuda_target(75), threads=threads, local_bytes=local_bytes, most_local_bytes=0)
    counts = pk.View.dense("repeats", pk.lang.i64, [1 << 20])
    dy = pk.View.dense("dy", pk.lang.f64, [size])
    call = op.gradient.declare(dy, counts, None, axis=0, length=counts.size)
    for launch in op.gradient.choose(call, target).plan.launches:
        assert launch.threads <= threads
        verify(launch.trace(target).function, target)


@pytest.mark.parametrize("name", ["cpu", "interpreter:avx2"])
def test_a_short_last_axis_under_many_rows(name):
    engine, x = Engine(name), np.arange(20 * 12, dtype=np.float32).reshape(20, 12)[:, ::2]
    for counts in (np.array([1, 2, 3, 0, 0, 4]), np.array([0, 0, 0, 9, 0, 0])):
        np.testing.assert_array_equal(
            engine(pk.repeat_interleave, x, counts, 1), x.repeat(counts, 1)
        )
    assert pk.explain(pk.repeat_interleave, x, counts, 1).choices[-1].planner == "indexed"
    faulty = engine(pk.repeat_interleave, x, counts - 1, 1, output_size=7, check=False)
    np.testing.assert_array_equal(faulty, x[:, :1].repeat(7, 1))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("cpu", (17, 4200)), ("cpu", (2, 5, 1031)), ("interpreter:avx512", (2, 5, 1031))],
)
def test_long_axes_are_gathered_and_long_rows_are_moved(name, shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    counts = np.resize([0, 3, 0, 1, 1], shape[1])
    found = Engine(name)(pk.repeat_interleave, x, counts, 1)
    np.testing.assert_array_equal(found, x.repeat(counts, 1))


@pytest.mark.parametrize(
    ("name", "dtype", "rows"),
    [("cpu", "u1", 9001), ("cpu", "f4", 40_001), ("cpu", "f8", 17), ("interpreter:avx2", "f2", 17)],
)
def test_vectors_that_overhang_a_short_axis_are_overwritten(name, dtype, rows):
    x = np.random.default_rng(0).integers(256, size=(rows, 3)).astype(dtype)
    for counts in ([2, 0, 2], [0, 41, 1], [8, 9, 17]):
        found = Engine(name)(pk.repeat_interleave, x, np.array(counts), 1)
        np.testing.assert_array_equal(found, x.repeat(counts, 1))


def test_rows_of_every_width_share_a_kernel():
    rng, kernels = np.random.default_rng(0), set()
    for width in (3, 5, 7, 9, 16, 17, 32, 33, 63, 64, 65, 128, 129, 256, 257, 600):
        x, counts = (
            rng.integers(256, size=(1500, width), dtype=np.uint8),
            rng.integers(5, size=1500),
        )
        np.testing.assert_array_equal(pk.repeat_interleave(x, counts, 0), x.repeat(counts, 0))
        choice = pk.explain(pk.repeat_interleave, x, counts, 0).choices[-1]
        kernels.add(choice.plan.launches[-1].trace(choice.target).function)
    assert len(kernels) == 1


@pytest.mark.parametrize("width", [2, 5, 16, 17])
def test_rows_with_gaps(width):
    x, counts = np.arange(3.0 * 2 * width).reshape(3, -1)[:, ::2], np.array([2, 0, 11])
    np.testing.assert_array_equal(pk.repeat_interleave(x, counts, 0), x.repeat(counts, 0))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_any_axis_of_an_array_with_gaps(dtype):
    """Rows that fit one word leave no columns, though the repeated axis is not the innermost."""
    rng = np.random.default_rng(0)
    for width, axis, most in itertools.product((1, 2, 4), range(3), (2, 12)):
        x = rng.integers(256, size=(3, 40, 8)).astype(dtype)[..., :width]
        counts = rng.integers(most, size=x.shape[axis])
        np.testing.assert_array_equal(pk.repeat_interleave(x, counts, axis), x.repeat(counts, axis))
