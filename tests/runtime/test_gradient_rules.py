"""What a gradient rule can read and leave out, under every transform of PyTorch and JAX."""

import pickle
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import polykern as pk
from polykern.runtime.operators import OneCall
from tests.support.running_mean import by_one_call, by_rule, reference
from tests.support.torch_calls import Calling, assert_agree, scale_rows

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def arrays(*shape):
    return tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(2))


def compiled(op, example):
    return torch.compile(Calling(op), backend="aot_eager", fullgraph=True)


def exported(op, example):
    return torch.export.export(Calling(op), example).module()


@pytest.mark.parametrize("op", [by_rule, by_one_call], ids=lambda op: op.name)
@pytest.mark.parametrize("way", [lambda op, example: op, compiled, exported])
def test_an_operator_that_updates_a_running_mean_trains_for_many_steps(op, way):
    running, expected = torch.zeros(3, 1, dtype=torch.float64)[1], 0
    function = way(op, (*arrays(5), 0.5, running.clone()))
    for _ in range(3):
        x, weight = arrays(5)
        mean, y, written = function(x, weight, 0.5, running)
        assert not any(each.requires_grad for each in (mean, written, running))
        wanted = reference(x, weight, 0.5)[0]
        assert_agree(*(torch.autograd.grad(each.sum(), (x, weight)) for each in (y, wanted)))
        expected = (expected + x.mean().item()) / 2
        assert running.item() == pytest.approx(expected)


def test_the_short_backward_path_takes_each_call_s_own_numbers():
    x, weight = arrays(5)
    seed = torch.ones_like(x)
    torch.autograd.grad(by_one_call(x, weight, 1.0)[1], x, seed)
    with mock.patch.object(OneCall, "__call__", side_effect=AssertionError("the rule ran")):
        for rate in (0.5, 2.0):
            ys = by_one_call(x, weight, rate)[1], reference(x, weight, rate)[0]
            assert_agree(*(torch.autograd.grad(y, (x, weight), seed) for y in ys))


def test_a_buffer_with_no_gradient_must_not_require_one():
    running = torch.zeros(1, dtype=torch.float64, requires_grad=True).clone()
    with pytest.raises(RuntimeError, match="running is written with no gradient"):
        by_rule(*arrays(5), 0.5, running)
    assert running.item() == 0


def losses(weight):
    def ours(x):
        mean, y, _ = by_rule(x, weight, 0.5)
        return (y * y).sum() + mean

    return ours, lambda x: (reference(x, weight, 0.5)[0] ** 2).sum()


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.hessian])
def test_pytorch_s_transforms_follow_a_saved_output_and_not_a_constant_one(transform):
    xs, weights = (each.detach() for each in arrays(2, 3))
    assert_agree(*(torch.vmap(transform(loss))(xs) for loss in losses(weights[0])))


def test_an_eager_second_derivative_follows_a_saved_output():
    x, weight = arrays(3)
    assert torch.autograd.gradgradcheck(lambda x: by_rule(x, weight, 0.5)[1], x, fast_mode=True)


@pytest.mark.parametrize("transform", [jax.grad, jax.hessian])
def test_jax_s_transforms_follow_a_saved_output_and_not_a_constant_one(transform):
    xs, weights = jax.random.normal(jax.random.key(0), (2, 2, 3))
    found, wanted = (jax.jit(jax.vmap(transform(loss)))(xs) for loss in losses(weights[0]))
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


def test_a_pickle_keeps_the_rule_s_outputs():
    op = pickle.loads(pickle.dumps(by_rule))
    assert (op.saved_outputs, op.no_gradient) == ((1,), (0, 2))
    with pytest.raises(ValueError, match="no_gradient must list positions among its outputs"):
        op.gradient(no_gradient=["mean"])


@pytest.mark.parametrize(
    "gradient",
    [
        lambda f, w: f(w.requires_grad_()).backward(),
        lambda f, w: torch.func.grad(f)(w),
        lambda f, w: torch.func.jvp(f, (w,), (w,)),
    ],
)
def test_a_gradient_of_the_wrong_shape_raises(gradient):
    op = pk.Operator(scale_rows.__wrapped__, listed=False)
    op.planner()(scale_rows._planners[0].plan)
    op.gradient()(lambda backward, dy: (None, dy * backward.arguments[0]))
    with pytest.raises(ValueError, match=r"weight must have shape \(3,\), .* gave \(3, 3\)"):
        gradient(lambda weight: op(torch.ones(3, 3), weight).sum(), torch.ones(3))
