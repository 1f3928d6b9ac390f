"""Inputs on which other libraries' fused norms go wrong."""

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import polykern as pk
from tests.support.compiled_checks import assert_same_step, compiled


def column(numbers, device, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype, device=device).view(-1, 1, 1, 1)


def fused(module, device):
    """Dynamo passes over a module of PyTorch's own, unless other code calls it."""
    module.to(device)
    return compiled(lambda x: module(x))  # noqa: PLW0108


def assert_is(tensor, numbers, tolerance=1e-5):
    assert tensor.flatten().tolist() == pytest.approx(numbers, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(1), nn.LayerNorm([4, 1, 1, 1])], ids=type)
def test_a_large_mean_does_not_cancel(norm, device):
    y = fused(norm, device)(column([30000, 30001, 30002, 30003], device))
    assert_is(y, [-1.34164, -0.44721, 0.44721, 1.34164])


def test_constant_and_extreme_inputs(device):
    assert_is(fused(nn.BatchNorm2d(1), device)(column([100] * 9, device)), [0] * 9)
    run = fused(norm := nn.BatchNorm2d(1, eps=1e-12, momentum=1.0), device)
    assert_is(run(column([0] * 8, device, torch.float16)), [0] * 8)
    assert_is(run(column([30000, -30000] * 4, device, torch.float16)), [1, -1] * 4)
    assert_is(norm.running_var, [30000**2 * 8 / 7])


def test_running_statistics(device):
    y = fused(norm := nn.BatchNorm2d(1, eps=1e-12), device)(column([1, 2, 3, 6], device))
    assert_is(y * 3.5**0.5, [-2, -1, 0, 3])
    assert_is(torch.cat([norm.running_mean, norm.running_var]), [0.3, 1.36667])
    run = fused(norm := nn.BatchNorm2d(1, momentum=None), device)
    for batch in ([0, 2], [2, 6], [7, 13]):
        run(column(batch, device))
    assert_is(torch.cat([norm.running_mean, norm.running_var]), [5, 9.33333])
    assert norm.num_batches_tracked == 3


def test_one_value_a_channel_raises_and_leaves_the_statistics(device):
    with pytest.raises(Exception, match="more than 1 value per channel"):
        fused(norm := nn.BatchNorm2d(1), device)(column([5], device))
    assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)


def test_a_norm_in_eval_inside_a_training_model(device):
    norm, x = nn.BatchNorm2d(1, eps=0.01).eval(), column([1, 3], device).requires_grad_()
    norm.running_var.zero_()
    y = fused(norm, device)(x)
    y.sum().backward()
    assert_is(torch.cat([y.flatten(), x.grad.flatten(), norm.weight.grad]), [10, 30, 10, 10, 40])
    assert not (norm.running_mean or norm.running_var or norm.num_batches_tracked)


def test_a_subclass_keeps_its_activation(device):
    norm = BatchNormAct2d(1, eps=1e-12).eval()
    assert_is(fused(norm, device)(column([-2, 3], device)), [0, 3])


def test_scales_of_zero_and_below(device):
    norm = nn.BatchNorm1d(2, eps=1e-12)
    norm.weight.data, norm.bias.data = torch.tensor([-1.0, 0]), torch.full([2], 0.5)
    x, dy = (torch.tensor([[a, a], [b, b]], device=device) for a, b in ((0.0, 2.0), (1.0, 3.0)))
    fused(nn.Sequential(norm, nn.ReLU()), device)(x).backward(dy)
    assert_is(norm.weight.grad, [-1, 2])


def test_padding_is_zero_after_the_norm(device):
    norm, conv = nn.BatchNorm2d(8, eps=1e-12), nn.Conv2d(8, 8, 3, 1, 1, groups=8, bias=False)
    nn.init.constant_(norm.bias, 5), nn.init.ones_(conv.weight)
    x = torch.tensor([1.0, 2, 1], device=device).repeat(2, 8, 1, 1)
    run = fused(nn.Sequential(norm, nn.ReLU(), conv).eval(), device)
    x = x.contiguous(memory_format=torch.channels_last)
    assert_is(run(x), [13, 19, 13] * 16)
    assert [group.operations for group in pk.explain(run, x).fused] == [
        ("snapshots",),
        ("batch_norm", "relu", "conv2d"),
    ]


class Shared(nn.Module):
    """Its layers are used twice, and its convolution's result is used with and without a norm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4)
        self.spread, self.last = nn.ConvTranspose2d(4, 8, 2, 2, groups=4), nn.BatchNorm2d(8)

    def forward(self, x):
        raw = self.conv(x)
        before = self.norm.running_mean.view(-1, 1, 1) * raw
        y = self.norm(self.conv(self.norm(raw)))
        return raw, self.last(self.spread(y + raw)), before.detach() + self.norm.running_var[0]


@pytest.mark.parametrize("training", [True, False])
def test_layers_and_results_that_are_shared(training, device):
    model = Shared().to(device, torch.float64).train(training)
    for buffer in (model.norm.running_mean, model.last.running_var):
        buffer.uniform_(0.5, 2)
    with torch.set_grad_enabled(training):
        assert_same_step(model, torch.randn(2, 4, 3, 3, dtype=torch.float64, device=device))


def test_weights_are_live(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).double().eval()
    run, x = fused(model, device), torch.randn(2, 8, 3, 3, dtype=torch.float64, device=device)
    with torch.no_grad():
        run(x)
        model[0].weight.data.mul_(2), model[1].running_mean.data.add_(1)
        torch.testing.assert_close(run(x), model(x))
        model.load_state_dict(
            {name: it * 2 for name, it in model.state_dict().items()}, assign=True
        )
        torch.testing.assert_close(run(x), model(x))
