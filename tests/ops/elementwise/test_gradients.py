"""Gradients that are derived from an elementwise function."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.lang.formulas import derivatives

UNARY = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "sin", "cos",
         "sqrt", "rsqrt", "abs", "floor", "ceil", "round", "trunc", "sign")  # fmt: skip
FORMULAS = {
    **{name: lambda m, x, y, name=name: getattr(m, name)(x) * y for name in UNARY},
    "arithmetic": lambda m, x, y: -(x - y) / (x + y * y),
    "remainder": lambda m, x, y: (5 * x) % y,
    "power": lambda m, x, y: x**y + x**3 + 2**y + y**0,
    "extremes": lambda m, x, y: m.minimum(x, y) * 2 + m.maximum(x, y),
    "clamp": lambda m, x, y: m.clamp(x, y * 0.5, y),
    "copysign": lambda m, x, y: m.copysign(x - 1, y - 1),
    "where": lambda m, x, y: m.where(x > y, x * x, y) * m.where(x > 1, x * x, y),
}


@pk.elementwise
def affine(x, scale, shift):
    return x * scale + shift


def backward_in_torch(function, dy, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    return torch.autograd.grad(
        function(*tensors), tensors, torch.tensor(dy), materialize_grads=True
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_each_derivative_is_pytorchs(name):
    draw = testing.Draw(kl.f64, 0)
    x, y, dy = draw(30, low=0.1, high=2), draw(30, low=0.1, high=2), draw(30)
    y[0] = x[0] + (name == "clamp")  # a tie, on which PyTorch's releases differ for clamp
    ours = pk.elementwise(lambda x, y: FORMULAS[name](kl, x, y))
    found = testing.Engine("interpreter:sm_90")(ours.backward, dy, x, y)
    wanted = backward_in_torch(lambda x, y: FORMULAS[name](torch, x, y), dy, x, y)
    np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-14)


def test_every_function_has_a_derivative_or_is_flat():
    recorded = {n for n in kl.__all__ if getattr(getattr(kl, n), "__code__", 0) is kl.exp.__code__}
    known = {*derivatives._RULES, *derivatives._FLAT}
    assert recorded - known == {"clamp", "isnan", "isinf", "isfinite"}


def test_first_and_second_derivatives_pass_gradcheck(device):
    both = pk.elementwise(lambda x, w, k: (kl.fma(kl.tanh(x), w, x * k), kl.exp(w) * (x > 0)))
    torch.manual_seed(0)
    x = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    w = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(both, (x, w, 2), check_batched_grad=False)
    assert torch.autograd.gradgradcheck(both, (x, w, 2), check_batched_grad=False)


def summed_to(gradient, shape):
    return torch.from_numpy(gradient).sum_to_size(shape).numpy()


def check_affine(engine, *shapes):
    """Small integers keep every sum exact, whatever its order."""
    draw = testing.Draw(kl.i8, 0)
    full = np.broadcast_shapes(*shapes)
    x, scale, shift, dy = (draw(*s, low=-3, high=4).astype(np.float32) for s in (*shapes, full))
    found = engine(affine.backward, dy, x, scale, shift)
    for result, whole, shape in zip(found, (dy * scale, dy * x, dy), shapes, strict=True):
        np.testing.assert_array_equal(result, summed_to(np.asarray(whole), shape), strict=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(300, 40), (40,), (300, 1)],
        [(3, 2100), (3, 1), ()],
        [(140, 5, 7, 7), (5, 1, 1), (140, 1, 7, 7)],
        [(5000,), (), (1,)],
        [(70, 1), (1, 33), (2, 1, 1)],
        [(0, 4), (4,), ()],
        [(), (), ()],
    ],
    ids=str,
)
def test_broadcast_axes_are_summed(engine, shapes):
    check_affine(engine, *shapes)


@settings(max_examples=25)
@given(st.data(), st.lists(st.sampled_from([2, 3, 8, 33]), min_size=1, max_size=3))
def test_any_broadcast_is_summed(data, full):
    shapes = [tuple(data.draw(st.sampled_from([1, size])) for size in full) for _ in range(3)]
    for target in ("avx512", "sm_90"):
        check_affine(testing.Engine(f"interpreter:{target}"), *shapes)


@pytest.mark.parametrize(("dtype", "total"), [(np.float16, 5000), (ml_dtypes.bfloat16, 4992)])
def test_sums_are_in_float32_and_each_gradient_has_its_arrays_dtype(engine, dtype, total):
    x, scale, shift = np.ones((5000, 8), dtype), np.ones(8, dtype), np.ones((), np.float64)
    dx, dscale, dshift = engine(affine.backward, x, x, scale, shift)
    assert (dx.dtype, dscale.dtype, dshift.dtype) == (dtype, dtype, np.float64)
    assert (dscale == total).all()
    assert dshift == 40000


def test_sums_do_not_depend_on_the_thread_count():
    x = testing.Draw(kl.f32, 0)(700, 1500)
    results, before = [], pk.get_num_threads()
    try:
        for threads in (1, 3):
            pk.set_num_threads(threads)
            results.append([g.tobytes() for g in affine.backward(x, x, x[0], x[:, :1])])
    finally:
        pk.set_num_threads(None)
    assert results[0] == results[1]
    assert pk.get_num_threads() == before


def test_all_gradients_come_from_one_pass_over_the_data():
    x = np.ones((4096, 256), np.float32)
    (choice,) = pk.explain(affine.backward, x, x, x, x).choices
    assert (len(choice.plan.launches), choice.plan.scratch_bytes) == (1, 0)
    (choice,) = pk.explain(affine.backward, x, x, x[0], x[:, :1]).choices
    assert choice.plan.scratch_bytes < x.nbytes // 64


def test_a_branch_that_is_not_taken_gives_no_nan(device):
    safe = pk.elementwise(lambda x: kl.where(x > 0, kl.sqrt(x) * kl.log(x), 2 * x) + x**0)
    x = torch.tensor([-1.0, 0.0, 1.0], device=device, requires_grad=True)
    assert torch.autograd.grad(safe(x).sum(), x)[0].tolist() == [2, 2, 1]


def test_a_result_that_goes_unused_gives_no_nan():
    both = pk.elementwise(lambda x: (x * 3, kl.log(x), x > 0))
    x = torch.zeros(2, requires_grad=True)
    assert torch.autograd.grad(both(x)[0].sum(), x)[0].tolist() == [3, 3]
    assert both.backward((np.ones(2), None, None), np.zeros(2))[0].tolist() == [3, 3]


def test_only_what_the_gradient_reads_is_saved(device):
    x, scale, shift = (torch.full((4,), 2.0, device=device, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = affine(x, shift=shift, scale=scale)
    assert {id(tensor) for tensor in saved} == {id(x), id(scale)}
    y.sum().backward()
    assert [t.grad[0].item() for t in (x, scale, shift)] == [2, 2, 1]


def test_writing_a_saved_tensor_through_out_is_noticed():
    x, scale = torch.ones(3), torch.ones(3, requires_grad=True)
    y = affine(x, scale, 0)
    affine(x, 2, 0, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_has_none_for_what_is_not_a_float_array_and_checks_dy():
    x = np.ones(3, np.float32)
    dx, dscale, dshift = affine.backward(x, x, np.arange(3), 0.5)
    assert (dx.tolist(), dscale, dshift) == ([0, 1, 2], None, None)
    assert affine.backward(x, np.arange(3), 2.0, 0.5) == (None, None, None)
    with pytest.raises(ValueError, match=r"affine: dy must have the result's shape \(3,\)"):
        affine.backward(x[:1], x, x, x)
    with pytest.raises(TypeError, match="affine: dy must be an array of floats, got a number"):
        affine.backward(1.0, x, x, x)


def test_backward_covers_keywords_in_the_order_given():
    scaled = pk.elementwise(lambda x, *, unit, by: x * by)
    x = np.full(1, 3.0)
    assert scaled.backward(x / 3, by=x + 1, unit="m", x=x) == (3, None, 4)


def test_a_nan_is_no_tie():
    x = np.array([np.nan, 0.0])
    assert pk.elementwise(kl.maximum).backward(np.ones(2), x, 0)[0].tolist() == [1, 0.5]
