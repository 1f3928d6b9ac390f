"""Every operator under torch.func, forward mode, batched gradients and checkpointing."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils import checkpoint

import polykern as pk
from polykern.runtime import hooks
from tests.support.torch_calls import (
    CASES,
    assert_agree,
    every_case,
    floats_of,
    gate,
    loss_of,
    results_and_gradients,
    scale_rows,
    some_cases,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:There is a performance drop"
)


def check(transform, case, *, grad=False):
    arrays = case.arrays(2, grad=grad)
    assert_agree(*(transform(function, arrays) for function in (case.ours, case.reference)))


def gradient(function, arrays):
    return func.grad(loss_of(function), tuple(range(len(arrays))))


def tangent(function, arrays):
    directions = tuple(each.detach().cos() for each in arrays)
    return lambda *point: func.jvp(lambda *a: floats_of(function(*a)), point, directions)[1]


@every_case
def test_derivatives_of_the_first_and_second_order_in_either_mode(case):
    def derivatives(function, arrays):
        first = [mode(function, arrays) for mode in (gradient, tangent)]
        curved = [gradient(function, arrays), tangent(loss_of(function), arrays)]
        second = [mode(inner, arrays) for inner in curved for mode in (gradient, tangent)]
        return [each(*arrays) for each in first + second]

    check(derivatives, case)


@some_cases
def test_what_is_made_under_no_grad_is_constant_at_every_level(case):
    def derivatives(function, arrays):
        def scaled(*point):
            with torch.no_grad():
                constant = floats_of(function(*point))[0]
            return constant.sum() * point[0].sin()

        for inner in (gradient, tangent):
            yield gradient(inner(scaled, arrays), arrays)(*arrays)
            yield tangent(inner(scaled, arrays), arrays)(*arrays)

    check(lambda *given: [*derivatives(*given)], case)


@every_case
def test_vmap_over_all_arguments_and_over_each(case):
    def both(function):
        return lambda *point: (*floats_of(function(*point)), *gradient(function, point)(*point))

    arrays = case.arrays(2, grad=False)
    for mapped in {tuple(range(len(arrays))), *[(at,) for at in range(len(arrays))]}:
        axes = tuple(-1 if at in mapped else None for at in range(len(arrays)))
        examples = [
            [a * s if at in mapped else a for at, a in enumerate(arrays)] for s in (1, -2, 3)
        ]
        stacked = [
            torch.stack(parts, -1) if at in mapped else parts[0]
            for at, parts in enumerate(zip(*examples, strict=True))
        ]

        expected = zip(*(both(case.reference)(*each) for each in examples), strict=True)
        found = func.vmap(both(case.ours), axes, randomness="same")(*stacked)
        assert_agree(found, tuple(map(torch.stack, expected)))


@some_cases
def test_dual_numbers_double_backward_and_batched_gradients(case):
    def derivatives(function, arrays):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(each, each.detach().cos()) for each in arrays]
            pushed = forward_ad.unpack_dual(loss_of(function)(*duals)).tangent
        loss, how = loss_of(function)(*arrays), {"materialize_grads": True}
        first = torch.autograd.grad(loss, arrays, create_graph=True, **how)
        second = torch.autograd.grad(loss_of(lambda: first)(), arrays, retain_graph=True, **how)
        seeds = loss.new_tensor([1.0, -3.0])
        return pushed, second, torch.autograd.grad(loss, arrays[0], seeds, is_grads_batched=True)

    check(derivatives, case, grad=True)


@pytest.mark.parametrize("name", ["depthwise_conv", "elementwise", "a user's operator"])
def test_hessians_every_way(name):
    case = CASES[name]
    x, weight, *rest = case.arrays(1, grad=False)
    ours, reference = (lambda w, f=f: loss_of(f)(x, w, *rest) for f in (case.ours, case.reference))
    expected = func.hessian(reference)(weight)
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert_agree(outer(inner(ours))(weight), expected)
    for strategy in ("reverse-mode", "forward-mode"):
        how = {"vectorize": True, "outer_jacobian_strategy": strategy}
        assert_agree(torch.autograd.functional.hessian(ours, weight, **how), expected)


@pytest.mark.parametrize("name", ["depthwise_conv", "resize", "elementwise", "repeat unchecked"])
def test_vmap_makes_no_more_calls_than_one_example(name):
    case, calls = CASES[name], []
    x, *others = case.arrays(2, grad=False)
    one = func.grad(loss_of(case.ours), tuple(range(1 + len(others))))
    with hooks.observe_calls(calls.append):
        one(x, *others)
        for_one = len(calls)
        func.vmap(lambda each: one(each, *others))(torch.stack([x] * 5))
    assert len(calls) == 2 * for_one > 0


def test_a_user_s_batching_rule_folds_what_it_can():
    op, calls = with_rule(None), []
    op.batching(lambda batched: batched.fold({0: 0}, 0))
    x, weights = torch.randn(5, 2, 4), torch.randn(5, 4)
    with hooks.observe_calls(calls.append):
        assert torch.equal(func.vmap(op, (0, None))(x, weights[0]), x * weights[0])
        assert len(calls) == 1
        assert torch.equal(func.vmap(op)(x, weights), x * weights[:, None])
    assert len(calls) == 1 + 5


def test_vmap_keeps_each_example_s_promotion_and_takes_no_examples():
    x, scalars = torch.ones(4, dtype=torch.float32), torch.ones(3, dtype=torch.float64)
    assert func.vmap(lambda y: gate(x, y))(scalars).dtype == gate(x, scalars[0]).dtype == x.dtype
    assert func.vmap(lambda rows: scale_rows(rows, x))(torch.ones(0, 2, 4)).shape == (0, 2, 4)


def test_vmap_follows_the_rules_for_randomness():
    weights = torch.ones(6, 1000)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(pk.categorical)(weights)
    assert len(func.vmap(pk.categorical, randomness="same")(weights).unique()) == 1
    assert len(func.vmap(pk.categorical, randomness="different")(weights).unique()) > 1


def test_vmap_checks_each_example_and_writes_in_place():
    weights = torch.ones(2, 3)
    weights[1, 2] = -1
    with pytest.raises(ValueError, match=r"weights\[1, 2\] = -1"):
        func.vmap(lambda row: pk.categorical(row, seed=0))(weights)
    out = torch.empty(2, 3)
    func.vmap(lambda x, out: gate(x, x, out=out))(weights, out)
    torch.testing.assert_close(out, weights.tanh() * weights)


def test_a_vjp_may_be_called_after_its_transform_has_ended():
    check(lambda f, arrays: func.vjp(f, *arrays)[1](arrays[0]), CASES["depthwise_conv"])


def test_gradcheck_and_linearize():
    """opcheck would pass a wrong gradient."""
    case = CASES["a user's operator"]
    modes = ("forward_ad", "batched_grad", "batched_forward_grad")
    assert torch.autograd.gradcheck(
        case.ours, case.arrays(2), **{f"check_{m}": True for m in modes}
    )
    check(lambda f, arrays: func.linearize(f, *arrays)[1](*arrays), case)


def test_a_lazily_negated_tensor_keeps_its_sign():
    z = torch.randn(3, 2, dtype=torch.complex128)
    for transform in (func.vmap, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)):
        assert_agree(transform(lambda x: gate(x, 1))(z.conj().imag), -z.imag.tanh())


def with_rule(rule):
    made = pk.Operator(scale_rows.__wrapped__, listed=False)
    made.planner()(scale_rows._planners[0].plan)
    if rule is not None:
        made.gradient()(rule)
    return made


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, "has no gradient"),
        (lambda backward, dy: dy.detach(), "gradient of x does not depend"),
    ],
)
def test_a_tangent_that_cannot_be_derived_is_refused_and_is_not_zero(rule, message):
    x, weight = CASES["a user's operator"].arrays(grad=False)
    with pytest.raises(NotImplementedError, match=message):
        func.jvp(lambda x: with_rule(rule)(x, weight), (x,), (x,))


@pytest.mark.parametrize(
    "differentiate", [lambda f, x: f(x).backward(), lambda f, x: func.grad(f)(x)]
)
@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (None, NotImplementedError, "scale_rows has no gradient"),
        (lambda backward, dy: (dy, None, None), ValueError, "each of the 2 arguments, got 3"),
    ],
)
def test_a_missing_or_overlong_gradient_is_refused(differentiate, rule, error, message):
    x, weight = CASES["a user's operator"].arrays()
    with pytest.raises(error, match=message):
        differentiate(lambda x: with_rule(rule)(x, weight).sum(), x)


@some_cases
def test_activation_checkpointing(case):
    arrays = case.arrays(2)
    expected = results_and_gradients(case.reference, arrays)
    selective = {"context_fn": lambda: checkpoint.create_selective_checkpoint_contexts([])}
    for how in ({}, selective):

        def recomputed(*arrays, how=how):
            return checkpoint.checkpoint(case.ours, *arrays, use_reentrant=False, **how)

        assert_agree(results_and_gradients(recomputed, arrays), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_draws(reentrant, device):
    def picked(x):
        return x.gather(1, pk.categorical(x, logits=True))

    x = torch.randn(50, 9, device=device, requires_grad=True)
    y = checkpoint.checkpoint(picked, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal((x * x.grad).sum(1, keepdim=True), y)


def test_a_tangent_of_the_mean_is_refused_rather_than_dropped():
    with forward_ad.dual_level(), pytest.raises(TypeError, match="get no gradients"):
        pk.normalize(torch.ones(3, 2, 2), forward_ad.make_dual(torch.ones(3), torch.ones(3)), 1.0)
