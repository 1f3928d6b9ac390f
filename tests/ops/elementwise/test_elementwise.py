"""Elementwise functions: dtypes, layouts, numbers, `out=`, and the kernels that serve them."""

import itertools
import operator
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.backends.cpu import CpuBackend
from polykern.core.dtypes import FLOATS, KERNEL_DTYPES, as_dtype
from polykern.lang.formulas.promotion import Kind, Standing
from polykern.lang.formulas.recording import record_function
from polykern.runtime import hooks
from polykern.testing import Engine

BF16 = ml_dtypes.bfloat16


@pk.elementwise
def gate(mask, x, y):
    return kl.where(mask, kl.tanh(x) * y, 0.25)


@pk.elementwise
def axpy(a, x, y):
    return a * x + y


@pk.elementwise
def swap(x, y):
    return y, x


def choice_for(target, function, *arguments, **options):
    with Engine(f"interpreter:{target}").running():
        (choice,) = pk.explain(function, *arguments, **options).choices
    return choice


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_conforms(engine, dtype):
    def sample(draw, size):
        return draw(17, size, dtype=bool), draw(17, size), draw(size, dtype="uint8")

    def reference(mask, x, y):
        return np.where(mask, np.tanh(x) * y, 0.25)

    layouts = testing.LAYOUTS if dtype is kl.bf16 else ()
    testing.check(
        gate, reference, sample, engines=engine, dtypes=[dtype], layouts=layouts, gradients=True
    )


def test_conforms_on_other_instruction_sets(cpu_level):
    def sample(draw, size):
        return draw(2, 17, size, dtype="int8"), draw(2, 17, size), 0.5

    engines = [cpu_level, "interpreter:avx512"]
    layouts = ["transposed", "sliced"]
    testing.check(
        axpy,
        lambda a, x, y: a * x + y,
        sample,
        engines=engines,
        dtypes=["float16"],
        layouts=layouts,
    )


@settings(max_examples=40)
@given(st.data(), mutually_broadcastable_shapes(num_shapes=3, max_dims=5, min_side=0, max_side=5))
def test_any_broadcast_of_any_strides_agrees_with_numpy(engine, data, shapes):
    def strided(shape):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
        whole = np.arange(np.prod(shape, dtype=int) * 2 ** len(shape), dtype=np.int32)
        whole = whole.reshape([2 * shape[axis] for axis in order]).transpose(np.argsort(order))
        return whole[(..., *(slice(None, None, step) for step in steps))][(..., *map(slice, shape))]

    a, x, y = map(strided, shapes.input_shapes)
    np.testing.assert_array_equal(engine(axpy, a, x, y), a * x + y, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
def test_a_transposed_input_is_turned_in_tiles(engine, dtype):
    draw = testing.Draw(as_dtype(dtype), 0)
    for rows, columns in ((68, 20), (17, 67)):
        x, y = draw(2, rows, columns, dtype="int16"), draw(2, columns, rows).transpose(0, 2, 1)
        turned, kept = engine(swap, x, y)
        assert turned.flags.c_contiguous
        assert (turned == y).all()
        assert (kept == x).all()
    assert "elementwise_turned" in str(engine(pk.explain, swap, x, y))


@pytest.mark.parametrize("width", [2, 3])
def test_rows_as_short_as_a_pixel_are_vectorised(engine, width):
    draw = testing.Draw(kl.f32, 0)
    scale, image, shade = draw(width), draw(7, 11, width, dtype="uint8"), draw(7, 11, 1)
    np.testing.assert_array_equal(engine(axpy, scale, image, shade), scale * image + shade)
    assert "elementwise_short_rows" in str(choice_for("avx2", axpy, scale, image, shade))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("cpu", (2, 3001, 22)), ("cpu", (3, 130, 127)), ("interpreter:avx2", (2, 131, 9))],
)
def test_narrow_rows_with_a_bias_are_joined(name, shape):
    draw = testing.Draw(kl.f32, 0)
    scale, x, bias = draw(shape[2], dtype="uint8"), draw(*shape), draw(shape[0], 1, shape[2])
    np.testing.assert_array_equal(Engine(name)(axpy, scale, x, bias), scale * x + bias)
    assert "elementwise_joined_rows" in str(choice_for("avx2", axpy, scale, x, bias))
    np.testing.assert_array_equal(Engine(name)(axpy, 2, x, x[..., :1]), 2 * x + x[..., :1])


@pytest.mark.parametrize("shape", [(5, 7, 4, 3, 5, 3), (1403, 3), (17, 37, 3, 3)])
def test_short_transposed_axes_are_gathered(shape):
    draw = testing.Draw(kl.f32, 0)
    x, y = draw(*shape), draw(*shape[::-1], dtype="bfloat16").T[::-1, ..., ::-1]
    for name in ("cpu", "interpreter:avx2"):
        np.testing.assert_array_equal(Engine(name)(axpy, 2, x, y), 2 * x + y.astype(np.float32))
    assert "elementwise_gathered" in str(choice_for("avx2", axpy, 2, x, y))


@pytest.mark.parametrize("shape", [(9, 11, 7, 7), (1500, 3, 1, 2)])
def test_rows_of_odd_length_keep_their_vectors_on_a_gpu(engine, shape):
    draw = testing.Draw(kl.f32, 0)
    scale, x, shift = draw(shape[1], 1, 1), draw(*shape), draw(shape[0], 1, 1, shape[3])
    np.testing.assert_array_equal(engine(axpy, scale, x, shift), scale * x + shift)
    assert "elementwise_flat" in str(choice_for("sm_90", axpy, scale, x, shift))


def test_long_arrays_split_into_tasks_at_any_thread_count(engine):
    x = np.arange(300_007, dtype=np.float32)
    np.testing.assert_array_equal(engine(axpy, 2, x, x[::-1].copy()), 2 * x + x[::-1])
    assert choice_for("avx2", axpy, 2, x, x).plan.launches[0].tasks > 1


def test_the_result_keeps_the_memory_order_of_the_first_full_input(device):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    scale = torch.randn(5, 1, 1, device=device)
    assert axpy(scale, x, x.contiguous()).stride() == x.stride()
    assert axpy(scale, x.contiguous(), x).is_contiguous()


def test_axes_are_merged_and_the_narrowest_type_fills_a_register():
    arrays = [np.ones((4, 5, 64), dtype) for dtype in (np.uint8, BF16, np.float32)]
    (launch,) = (choice := choice_for("avx2", axpy, *arrays)).plan.launches
    assert launch.kernel.arguments[0][0].shape == (1, 4 * 5 * 64)
    code = CpuBackend(choice.target).llvm_ir(launch.trace(choice.target).function)
    assert all(f"load <32 x {held}>" in code for held in ("i8", "i16", "float"))


def test_the_forward_pass_allocates_only_its_output():
    arrays = [np.ones((512, 512), bool), np.ones((512, 512), BF16).T, np.ones(512, np.float32)]
    gate(*arrays)
    tracemalloc.start()
    result = gate(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 10_000
    for target in ("avx2", "sm_90"):
        plan = choice_for(target, gate, *(array[..., :64] for array in arrays)).plan
        assert (len(plan.launches), plan.scratch_bytes, len(plan.tables)) == (1, 0, 0)


@pytest.mark.gpu
def test_arrays_past_two_to_the_thirty_one_elements():
    x = torch.ones(2**16 + 1, 2**15, dtype=torch.uint8, device="cuda")
    x[-1, -1] = 5
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert axpy(2, x, x)[-1, -2:].tolist() == [3, 15]
    assert torch.cuda.max_memory_allocated() - before < x.nbytes + (4 << 20)
    assert axpy(2, x, x[-1])[-1, -2:].tolist() == [3, 15]
    assert axpy(2, x.view(2**15, -1), x.T)[-1, -2:].tolist() == [3, 15]


def test_offsets_past_two_to_the_thirty_one_on_a_cpu():
    x = np.zeros((3, 2**30 + 64), np.uint8)[:, -40:]  # only the pages that are touched exist
    x[2] = 5
    assert axpy(2, x, 1, out=x)[:, -1].tolist() == [1, 1, 11]


def result_dtype(function, *kinds):
    return record_function(lambda elements: function(*elements), kinds, function).dtypes[0]


def test_promotion_is_pytorchs_and_else_numpys():
    def tensor(kind):
        dtype = getattr(torch, kind.dtype.name)
        return torch.ones((1,) * (kind.standing is Standing.ARRAY), dtype=dtype)

    arrays = [Kind(d, s) for d in KERNEL_DTYPES for s in (Standing.ARRAY, Standing.NO_AXES)]
    for left, right in itertools.product(arrays, arrays):
        try:
            expected = as_dtype(torch.result_type(tensor(left), tensor(right)))
        except RuntimeError:
            expected = as_dtype(np.result_type(left.dtype.numpy, right.dtype.numpy))
        assert result_dtype(operator.mul, left, right) is expected, (left, right)
    for kind, number in itertools.product(arrays, (True, 2, 2.5)):
        expected = as_dtype(torch.result_type(tensor(kind), number))
        passed = Kind(as_dtype(type(number)), Standing.NUMBER)
        assert result_dtype(operator.mul, kind, passed) is expected
        assert result_dtype(lambda x, number=number: number * x, kind) is expected
    assert result_dtype(operator.truediv, Kind(kl.i64), Kind(kl.i64)) is kl.f32
    assert result_dtype(kl.exp, Kind(kl.u8)) is kl.f32
    assert result_dtype(lambda m: kl.where(m, 1.0, 0), Kind(kl.boolean)) is kl.f32
    assert result_dtype(lambda x: x.to("float16") + 1, Kind(kl.f64)) is kl.f16


@pytest.mark.parametrize("first", KERNEL_DTYPES, ids=str)
def test_every_pair_of_dtypes_computes_as_numpy_does(engine, first):
    mixed = pk.elementwise(lambda x, y: (x * y + y, x < y))
    # Compiling all 169 takes a while, so the CPU has a sixth of them and the others have all.
    step = 6 if engine.name == "cpu" else 1
    for second in KERNEL_DTYPES[KERNEL_DTYPES.index(first) % step :: step]:
        x = testing.Draw(first, 0)(40, low=-9 * (first.kind != "uint"), high=9)
        y = testing.Draw(second, 1)(40, low=-9 * (second.kind != "uint"), high=9)
        value, less = engine(mixed, x, y)
        held = np.float32 if as_dtype(value.dtype).is_half else value.dtype
        wanted = x.astype(held) * y.astype(held) + y.astype(held)
        np.testing.assert_array_equal(value, wanted.astype(value.dtype))
        np.testing.assert_array_equal(less, x.astype(np.float64) < y.astype(np.float64))


def test_sixteen_bit_intermediates_stay_in_float32_unless_converted(engine):
    both = pk.elementwise(lambda x: ((x + 1000) - 1000, (x + 1000).to(x.dtype) - 1000))
    kept, rounded = engine(both, np.array([0.5], BF16))
    assert (kept.dtype, kept[0], rounded[0]) == (BF16, 0.5, 0)
    assert engine(pk.elementwise(lambda x: x == 0.1), np.array([0.1], BF16)).all()


def test_integers_compare_exactly_and_limits_do_not_wrap(engine):
    compare = pk.elementwise(lambda x, y: (x < y, x == y, y <= x, x > 300, x != -1))
    small, large = np.array([0, 44, 255], np.uint8), np.array([0, 2**63, 2**64 - 1], np.uint64)
    others = (300, -1, 44, 2**64 - 1)
    for x, y in [
        *itertools.product((small, large), others),
        (large, np.array([-1, 2**63 - 1, -1])),
    ]:
        wanted = (x < y, x == y, y <= x, x > 300, x != -1)
        np.testing.assert_array_equal(engine(compare, x, y), wanted)
    assert engine(pk.elementwise(kl.clamp), small, -5, 300).tolist() == [0, 44, 255]
    assert engine(axpy, 2**63, np.ones(1, np.float32), 0)[0] == 2.0**63


def test_numbers_and_sizes_never_recompile():
    @pk.elementwise
    def step(x, rate, *, decay=0.0, flip=False):
        return kl.where(flip, -x, x) * (1 - rate * decay)

    x = np.ones(10)
    step(x, 0.5, decay=0.1, flip=True)
    compiled = []
    with hooks.observe_compiles(compiled.append):
        assert step(x, 0.1, decay=0.3, flip=False)[0] == 1 - 0.1 * 0.3
        assert step(np.ones((7, 1000)), 2.0, decay=1.0, flip=True)[0, 0] == 1
    assert not compiled


def test_arguments_may_be_named_left_out_or_settings():
    @pk.elementwise
    def scale(x, by=2, bias=None, *, dtype=kl.f32):
        return (x * by + (0 if bias is None else bias)).to(dtype)

    x = np.arange(3)
    assert scale(x).tolist() == scale(x, 2, None).tolist() == [0, 2, 4]
    assert scale(bias=x, x=x, by=np.float32(3)).tolist() == [0, 4, 8]
    assert scale(x, dtype="int8").dtype == scale(x, dtype=torch.int8).dtype == np.int8
    assert scale(x, dtype=np.int8).dtype == np.int8
    assert pk.elementwise(lambda *xs: sum(xs))(*[x] * 40).tolist() == [0, 40, 80]
    assert pk.elementwise(lambda x: np.float32(2) * x)(np.float32(4)).shape == ()
    assert pk.elementwise(lambda x: 7)(x).tolist() == [7, 7, 7]


def test_a_function_may_be_called_by_another_and_by_a_kernel(engine):
    x = np.linspace(-1, 1, 9, dtype=np.float32)
    nested = pk.elementwise(lambda x: axpy(2, x, gate(x > 0, x, 3)))
    wanted = 2 * x + np.where(x > 0, np.tanh(x) * 3, 0.25)
    np.testing.assert_allclose(engine(nested, x), wanted, rtol=1e-6)

    @kl.kernel
    def fused(x, y):
        for i in kl.each(x.shape[0]):
            y.store(i, axpy(2, x.load(i), gate(x.load(i) > 0, x.load(i), 3)))

    op = pk.Operator(lambda x: pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x), listed=False)
    op.planner()(lambda c, target: pk.Plan([pk.Launch.over(9, fused(c.x, c.outputs), target)]))
    np.testing.assert_allclose(engine(op, x), wanted, rtol=1e-6)


def test_out_is_written_returned_and_may_be_wider_or_larger(device):
    x = torch.full((5,), 1 + 2**-7, dtype=torch.bfloat16, device=device)
    whole = torch.zeros(5, 6, device=device)
    out = whole[:, ::2].T
    assert axpy(x, x, 0, out=out) is out
    assert (out == (1 + 2**-7) ** 2).all()
    assert not whole[:, 1::2].any()


WINDOWS = {
    "same": (np.s_[:], np.s_[:]),
    "shifted on": (np.s_[:-1], np.s_[1:]),
    "shifted back": (np.s_[1:], np.s_[:-1]),
    "interleaved": (np.s_[:, ::2], np.s_[:, 1::2]),
    "side by side": (np.s_[:, :20], np.s_[:, 20:]),
    "one row": (np.s_[3], np.s_[:]),
}


@pytest.mark.parametrize("name", [*WINDOWS, "transposed"])
def test_out_may_overlap_an_input(engine, name):
    def update(function, x):
        source, out = (x.T, x) if name == "transposed" else (x[at] for at in WINDOWS[name])
        function(source, 3, out=out)
        return x

    x = np.arange(1600, dtype=np.float32).reshape(40, 40)
    triple = pk.elementwise(operator.mul)
    expected = update(np.multiply, x.copy())
    np.testing.assert_array_equal(engine(update, triple, x.copy()), expected)
    scratch = choice_for("avx2", update, triple, x).plan.scratch_bytes
    assert (scratch == 0) == (name in ("same", "interleaved", "side by side"))


def test_several_outs_may_be_the_inputs(engine):
    x, y = np.arange(5000.0), -np.arange(5000.0)
    first, second = engine(lambda a, b: swap(a, b, out=(a, b[:])), x.copy(), y.copy())
    assert (first == y).all()
    assert (second == x).all()
    assert choice_for("sm_90", swap, x, y, out=(x, y)).plan.scratch_bytes == 0


def test_out_may_be_an_input_seen_as_another_dtype():
    x = np.arange(100, dtype=np.int16)
    out = x.view(np.float16)
    assert axpy(1, x, 0.5, out=out).tolist() == [n + 0.5 for n in range(100)]


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: axpy(1, X, np.ones(2)), ValueError, r"broadcast together, got x \(2, 3\), y \(2,"),
        (lambda: axpy(1, X, X.astype(complex)), TypeError, "y must hold bools.*got complex128"),
        (lambda: axpy(1, X, [1, 2, 3]), TypeError, "y must be a NumPy array"),
        (lambda: axpy(1, torch.ones(3), X), TypeError, "y must be a PyTorch array"),
        (lambda: axpy(1, 2, 3), TypeError, "needs a NumPy array or a PyTorch tensor"),
        (lambda: axpy(1, X), TypeError, "missing 1 required positional argument: 'y'"),
        (lambda: axpy(1 << 64, X, X), ValueError, "must fit 64 bits"),
        (lambda: axpy(1, X, y=[1]), TypeError, "y must be an array, a number or hashable"),
        (lambda: axpy(1, X, X, out=X[0].copy()), ValueError, r"out must have shape \(2, 3\)"),
        (lambda: axpy(1, X, X, out=X.astype(int)), TypeError, "able to hold a float32 result"),
        (lambda: axpy(1, X, X, out=(X + 1, X + 1)), ValueError, "each of the 1 results, got 2"),
        (lambda: axpy(1, X, X, out=3), TypeError, "out must be a NumPy array"),
        (lambda: axpy(1, X, X, out=np.broadcast_to(X + 1, (2, 3))), ValueError, "read-only"),
        (lambda: axpy(1, torch.ones(3), 1, out=torch.ones(1).expand(3)), ValueError, "repeat"),
        (lambda: axpy(torch.ones(3).requires_grad_(), 1, 1, out=torch.ones(3)), ValueError, "grad"),
    ],
)
def test_a_bad_call_names_the_function_the_rule_and_the_value(call, error, message):
    with pytest.raises(error, match=f"axpy.*{message}"):
        call()


def test_outs_that_overlap_each_other_are_refused():
    out = np.empty(4, np.float32)
    with pytest.raises(ValueError, match="swap: the arrays in out must not overlap"):
        swap(X[0], X[1], out=(out[1:], out[:-1]))


MISTAKES = [
    (lambda x: x if x > 0 else 0, r"write kl\.where\(c, a, b\) for if"),
    (lambda x: max(x, 0), r"kl\.minimum for min"),
    (lambda x: float(x) + 1, r"\.to\(dtype\)"),
    (lambda x: round(x) + 1, r"write kl\.round\(x\)"),
    (lambda x: np.tanh(x) + 1, r"write kl\.tanh\(x\)"),
    (lambda x: np.clip(x, 0, 1), r"write kl\.clamp"),
    (lambda x: torch.relu(x) + 1, r"write kl\.maximum\(x, 0\)"),
    (lambda x: x.exp(), r"write kl\.exp\(x\)"),
    (lambda x: x * X, "pass arrays as arguments"),
    (lambda x: X * x, "pass arrays as arguments"),
    (lambda x: torch.ones(1) * x, "pass tensors as arguments"),
    (lambda x: kl.clamp(x, min=0), r"write kl\.clamp\(value, low, high\)"),
    (lambda x: x[0], "slice the arrays outside"),
    (lambda x: x > 0 & x < 1, "put comparisons in brackets"),
    (lambda x: (x > 0) - (x < 0), r"not defined for bools; write \^"),
    (lambda x: x.to("complex64"), r"expected a dtype such as kl\.f32"),
    (lambda x: x.bitcast(kl.u8), r"convert with \.to"),
    (lambda x: kl.var(x).get(), "has only operators"),
    (lambda x: None, "must return a value"),
]


@pytest.mark.parametrize(("function", "advice"), MISTAKES)
def test_a_mistake_names_its_line_and_what_to_write(function, advice):
    line = f"test_elementwise.py:{function.__code__.co_firstlineno}: "
    with pytest.raises((pk.KernelError, AttributeError), match=f"{line}.*{advice}"):
        pk.elementwise(function)(X)


def test_runs_inside_a_compiled_model():
    def model(x):
        return axpy(2.0, x.sin(), x).cos()

    x = torch.randn(5, requires_grad=True)
    compiled = torch.compile(model, backend="eager")(x)
    torch.testing.assert_close(compiled, (2 * x.sin() + x).cos())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled, model(x))))
