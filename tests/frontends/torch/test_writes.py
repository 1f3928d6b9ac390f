"""Arguments that are written, and memory that has gone, on first and on repeated calls."""

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl


@kl.kernel
def _add_into(x, total, old):
    for at in kl.each(x.shape[0]):
        old.store(at, total.load(at))
        total.store(at, total.load(at) + 2 * x.load(at))


def _declare(x, total):
    return pk.Call((pk.View.dense("old", x.dtype, x.shape), total), x=x)


accumulate = pk.Operator(_declare, name="accumulate", listed=False)
accumulate.gradient(saves=())(lambda backward, dold, dtotal: (2 * dtotal, dold + dtotal))


@accumulate.planner()
def _plan(call, target):
    return pk.Plan([pk.Launch.over(call.x.size, _add_into(call.x, *call.outputs[::-1]), target)])


double = pk.elementwise(lambda x: 2 * x)
every_writer = pytest.mark.parametrize(
    "write", [lambda x, out: double(x, out=out), accumulate], ids=["out=", "a user's operator"]
)


@every_writer
def test_inference_tensors_follow_pytorch_s_rules_whichever_call_came_first(write):
    x, normal = torch.ones(4), torch.ones(4)
    with torch.inference_mode():
        inferred = torch.zeros(4)
        for _ in range(2):
            write(x, inferred)
            before = normal._version
            write(x, normal)
            assert normal._version > before
    for _ in range(2):
        write(x, normal)
        contents = inferred.tolist()
        with pytest.raises(RuntimeError, match="inference tensor"):
            write(3 * x, inferred)
        assert inferred.tolist() == contents


@every_writer
def test_a_saved_tensor_may_be_written_where_pytorch_allows_it(write):
    write(torch.ones(4), torch.ones(4))
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
        loss = (weight * saved).sum()
        write(torch.ones(4), saved)
        loss.backward()
    assert saved.min() >= 2
    assert weight.grad.tolist() == [1] * 4


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:], lambda t: (t * 1).chunk(1)[0]])
def test_a_write_that_autograd_forbids_raises_before_it_is_made(part):
    total = part(torch.zeros(4, requires_grad=True))
    with torch.no_grad():
        accumulate(torch.zeros(4), total.detach().requires_grad_())
    with pytest.raises(RuntimeError, match=r"in-?place"):
        accumulate(torch.ones(4), total)
    assert total.tolist() == [0] * 4


def test_a_decoding_step_leaves_a_leaf_alone():
    state = torch.ones(1, 2, 2, requires_grad=True)
    with pytest.raises((RuntimeError, ValueError)):
        pk.depthwise_conv_step(torch.zeros(1, 2), state, torch.ones(2, 1, 3), inplace=True)
    assert (state == 1).all()


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[1:5]])
def test_a_written_tensor_or_view_has_its_gradient(part):
    def function(x, start):
        whole = start * 1
        old, _ = accumulate(x[: len(part(whole))], part(whole))
        return old, whole

    x, start = (torch.randn(6, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(function, (x, start), fast_mode=True)


@pytest.mark.parametrize("start", [0, 64])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda w: pk.depthwise_conv(w.new_ones(1, 4, 5, 5), w),
        lambda w: double(w.new_ones(w.shape), out=w),
        lambda w: pk.repeat_interleave(w, 2, 0),
    ],
)
def test_a_storage_that_was_resized_to_zero_raises(device, function, start, is_warm):
    flat = torch.ones(128, device=device)
    weight = flat[start : start + 36].view(4, 1, 3, 3)
    for _ in range(2 * is_warm):
        function(weight)
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="data is not allocated"):
        function(weight)


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_written_argument_may_overlap_another_and_must_not_repeat_elements(zeros):
    for size in (4, 4, 5, 6, 7, 8, 8, 8):
        memory = zeros(2 * size + 8) + 1
        apart = accumulate(memory[:size], memory[8 : 8 + size])[1]
        assert apart.tolist() == [3] * size
        memory[:] = 1
        total = memory[4 : 4 + size]
        assert accumulate(memory[:size], total)[1] is total
        assert total.tolist() == [3] * size
    if zeros is torch.zeros:
        with pytest.raises(ValueError, match="total is written, so must not repeat elements"):
            accumulate(zeros(4), zeros(1).expand(4))
