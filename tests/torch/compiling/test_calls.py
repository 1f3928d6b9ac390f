"""Calling a compiled function: sizes, layouts, autograd's other ways, and what is refused."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from polykern.torch.compiling.rules import own_layers
from tests.support.compiled_checks import assert_same_step, compiled, moving_strides


def gated(x, scale):
    y = F.silu(x * scale.view(-1, 1, 1))
    return (y * y.mean((2, 3), keepdim=True)).flatten(2) / x.size(2)


def arguments(*shape, device="cpu"):
    made = (torch.randn(each, dtype=torch.float64, device=device) for each in (shape, shape[1]))
    return [each.requires_grad_() for each in made]


def assert_same_gradients(fast, function, *given):
    ours, theirs = fast(*given), function(*given)
    leaves = [each for each in given if getattr(each, "requires_grad", False)]
    assert moving_strides(ours) == moving_strides(theirs)
    both = [(y, torch.autograd.grad(y.square().sum(), leaves)) for y in (ours, theirs)]
    torch.testing.assert_close(*both)


def test_changing_sizes_and_numbers(device):
    def function(x, scale, factor):
        return gated(x, scale) * factor + x.shape[0]

    fast = compiled(function)
    for n, side, factor in [(2, 3, 1.5), (3, 5, 2.5), (4, 2, -0.5), (1, 1, 0.25), (3, 5, 3.5)]:
        assert_same_gradients(fast, function, *arguments(n, 4, side, 7, device=device), factor)


def test_inputs_that_are_unaligned_broadcast_or_negated(device):
    fast, (x, scale) = compiled(gated), arguments(2, 4, 3, 3, device=device)
    shifted = torch.cat([scale, scale])[1:5]
    negated = torch.complex(x, x).conj().imag
    for given in [(x, scale), (x, shifted), (x[:1].expand(2, -1, -1, -1), scale), (negated, scale)]:
        assert_same_gradients(fast, gated, *given)


def test_an_empty_batch():
    assert compiled(gated)(*arguments(0, 4, 3, 3)).shape == (0, 4, 9)


def test_results_alias_as_they_do_in_pytorch():
    def function(x):
        y = x.exp() + 1
        return y, y[0].unsqueeze(0), y.clone(), x[1], y.contiguous()

    x = torch.zeros(2, 3)
    y, row, clone, own, same = compiled(function)(x)
    row += 1
    own += 5
    assert (y[0, 0], y[1, 0], clone[0, 0], same[0, 0], x[1, 0]) == (3, 2, 2, 3, 5)


def test_gradients_do_not_share_memory():
    a, b = (torch.zeros(3, requires_grad=True) for _ in range(2))
    fast = compiled(lambda a, b: (a + b.view(1, 3)).exp())
    for _ in range(2):
        fast(a, b).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [2, 2, 2]


def test_an_unused_result_gives_no_gradient():
    a, b = (torch.ones(3, requires_grad=True) for _ in range(2))
    compiled(lambda a, b: (a * a + 1, a * b + 1))(a, b)[0].sum().backward()
    assert a.grad.tolist() == [2, 2, 2] and b.grad is None


def test_changing_what_was_saved_is_noticed():
    def function(x):
        y = F.layer_norm(x, [3]).transpose(0, 1).contiguous().transpose(0, 1).clone()
        return y, F.layer_norm(y.t(), [2])

    y, z = compiled(function)(torch.randn(2, 3, requires_grad=True))
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


@pytest.mark.parametrize("update", [torch.Tensor.add_, lambda it, step: it.data.add_(step)])
def test_a_buffer_may_be_updated_again_before_the_backward_pass(update):
    def once(x, mean):
        update(mean, 1)
        return F.silu(x - mean) * 2

    x, gradients = arguments(2, 3)[0], []
    for function in (once, compiled(once)):
        mean = torch.zeros(3)
        gradients.append(torch.autograd.grad((function(x, mean) + function(x, mean)).sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("copy", [torch.clone, lambda it: it.to(it.dtype, copy=True)])
def test_a_copy_outlives_a_change_of_its_original(copy):
    x, queue = torch.zeros(3, requires_grad=True), torch.ones(3)
    y = compiled(lambda x, queue: (x * copy(queue.detach())).exp())(x, queue)
    queue.data.add_(1)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 1]


def test_a_buffer_that_changes_through_data_does_not_reach_the_backward_pass(device):
    def function(x, mean, variance):
        return F.silu((x - mean) * variance.rsqrt())

    x, gradients = torch.randn(2, 3, device=device, requires_grad=True), []
    for each in (function, compiled(function)):
        buffers = [torch.ones(3, device=device) for _ in range(2)]
        y = each(x, *buffers)
        for buffer in buffers:
            buffer.data.add_(1)
        gradients.append(torch.autograd.grad(y.sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("autocast", [False, True])
def test_parameters_that_change_through_data_do_not_reach_the_backward_pass(autocast, device):
    """PyTorch itself reads a layer's weight again, unless it has cast that."""
    layers = torch.nn.Conv2d(8, 8, 3, groups=8), torch.nn.Conv2d(8, 8, 1), torch.nn.SiLU()
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU(), *layers).to(device)
    x, gradients = torch.randn(2, 8, 6, 6, device=device, requires_grad=True), []
    changed = [it for name, it in model.named_parameters() if autocast or "bias" in name]
    fast = compiled(model)
    for change in (0, 1):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = fast(x)
        for parameter in changed:
            parameter.data.add_(change)
        gradients.append(torch.autograd.grad(y.sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_large_buffer_with_gaps_may_change_through_data():
    class Shifted(torch.nn.Module):
        def forward(self, x):
            y = (x + self.shift).sin()
            self.shift.data.add_(1)
            return y

    class Unchanged(Shifted):
        def forward(self, x):
            return (x + self.shift).sin()

    for model in (Shifted(), Unchanged()):
        model.register_buffer("shift", torch.zeros(1 << 20, 2)[:, 1])
        x = torch.zeros(1 << 20, requires_grad=True)
        y = compiled(model)(x)
        model.shift.data.add_(1)
        assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


def test_a_target_may_come_from_inference_mode():
    x = torch.zeros(3, requires_grad=True)
    fast = compiled(lambda x, target: (x - target).square().sum())
    with torch.inference_mode():
        target = torch.ones(3)
    for given in (target.clone(), target, target):
        assert torch.autograd.grad(fast(x, given), x)[0].tolist() == [-2, -2, -2]


def test_overwriting_by_keyword_or_through_a_view():
    def function(x):
        y = x * 2 + 1
        F.relu(inplace=True, input=y)
        z = F.layer_norm(y, [3])
        return (z + 1).sigmoid().softmax(0), z.view(-1).relu_().softmax(0)

    assert_same_step(function, arguments(2, 3)[0])


def test_vmap_and_sparse_gradients_beside_fused_nodes():
    def function(x, table):
        rows = torch.vmap(lambda row: row * (table * 2 + 1))(x)
        return rows, F.embedding(torch.tensor([1]), x * 2 + 1, sparse=True)

    assert assert_same_step(function, *arguments(2, 3)).fused


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_what_is_fused_for_one_size_runs_for_every_size(monkeypatch):
    def function(x, weight):
        return F.conv1d(x * 2, weight, padding="same").exp()[..., :: x.size(2) // 4] * 2

    monkeypatch.setattr(own_layers, "suits_dense", lambda site, x, *rest: x.shape[2] < 8)
    fast, weight = compiled(function, dynamic=True), torch.randn(3, 2, 2, requires_grad=True)
    for length in (5, 9):
        assert_same_gradients(fast, function, torch.randn(4, 2, length), weight)


def test_padding_may_crop_all_of_a_later_size():
    def function(x):
        return F.pad(x.sin(), (-4, 3), value=0.5) * 2

    fast = compiled(function, dynamic=True)
    for length in (9, 6, 4):
        assert_same_gradients(fast, function, torch.randn(3, length, requires_grad=True))
    with pytest.raises((ValueError, RuntimeError)):
        fast(torch.randn(3, 3, requires_grad=True))


def test_regions_without_gradients_or_autocast():
    def function(x):
        y = x * 2 + 1
        with torch.no_grad():
            y.clamp_(max=1)
            limit = y.abs().mean() + 1
        with torch.autocast("cpu", enabled=False):
            return y * limit + x

    assert_same_step(function, arguments(2, 3)[0])


def test_saved_tensors_may_come_back_in_another_layout(device):
    x, scale = arguments(2, 4, 3, 3, device=device)
    x = x.contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_same_gradients(compiled(gated), gated, x, scale)


def test_a_retained_graph_runs_again_and_a_freed_one_does_not():
    x, scale = arguments(2, 4, 3, 3)
    loss = compiled(gated)(x, scale).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, x), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_threads_share_a_function():
    fast, cases = compiled(gated, dynamic=True), [arguments(n, 4, 3, 5) for n in range(6, 10)]
    fast(*cases[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: assert_same_gradients(fast, gated, *case), cases * 5))


def test_nothing_keeps_a_model_or_its_inputs_alive():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()), torch.randn(4, 3)
    compiled(model)(x).sum().backward()
    references = weakref.ref(model[0].weight), weakref.ref(x)
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_it_cannot_do_raises():
    fast, (x, scale) = compiled(gated), arguments(2, 4, 3, 3)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(fast(x, scale).sum(), x, create_graph=True)
    fast(x := x.detach(), scale := scale.detach())
    with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
        fast(forward_ad.make_dual(x, x), scale)
    flat = torch.randn(16, dtype=torch.float64)
    fast(x, view := flat[4:8])
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        fast(x, view)
    with pytest.raises(Exception, match='has the modes "default" and "reduce-overhead"'):
        compiled(gated, mode="max-autotune")(x, scale)
