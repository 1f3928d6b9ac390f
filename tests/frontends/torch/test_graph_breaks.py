"""What works eagerly works under plain torch.compile, even if it cannot be traced."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import polykern as pk
from polykern import lang as kl

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

compiled = functools.partial(torch.compile, backend="aot_eager")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@kl.kernel
def twice(x, y):
    for at in kl.each(x.shape[0]):
        y.store(at, x.load(at) * 2)


def doubling(rule):
    @functools.partial(pk.Operator, listed=False)
    def double(x):
        return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x)

    @double.planner()
    def anywhere(call, target):
        return pk.Plan([pk.Launch.over(call.x.size, twice(call.x, call.outputs), target)])

    if rule is not None:
        double.gradient()(rule)
    return double


def test_a_gradient_rule_that_reads_its_data():
    double = doubling(lambda backward, dy: torch.from_numpy(dy.numpy() * 2))
    x = torch.ones(3, requires_grad=True)
    compiled(lambda x: double(x).sum())(x).backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_missing_gradient_rule_is_an_error_only_in_the_backward_pass():
    double = doubling(None)
    total = compiled(lambda x: double(x).sum())(torch.ones(3, requires_grad=True))
    assert total == 6
    with pytest.raises(NotImplementedError, match="has no gradient"):
        total.backward()


def test_a_rule_that_can_be_traced_leaves_the_graph_whole():
    double, counter = doubling(lambda backward, dy: dy * 2), CompileCounter()
    torch.compile(lambda x: double(x + 1).sum(), backend=counter)(torch.ones(3).requires_grad_())
    assert (counter.frame_count, counter.op_count) == (1, 3)


def test_a_wrong_call_raises_its_own_error():
    with pytest.raises(ValueError, match="resize: image must have shape"):
        compiled(lambda x: pk.resize(x, (2, 2)))(torch.ones(3))


def test_a_subclass_of_tensor():
    class Image(torch.Tensor):
        pass

    assert compiled(doubling(None))(torch.ones(2).as_subclass(Image)).tolist() == [2, 2]


def test_a_varying_seed_may_use_all_64_bits():
    def draw(weights, seed):
        return pk.categorical(weights, 8, seed=seed)

    whole, weights = compiled(draw, fullgraph=True, dynamic=True), torch.ones(50)
    for seed in (2, 2**63, 2**64 - 1):
        assert torch.equal(whole(weights, seed), draw(weights, seed))
