"""Random small graphs, with shared values, in-place nodes and views, agree with eager PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.compiled_checks import assert_same_step, step
from tests.support.processes import seeds

CHANNELS = 4
# {x} and {y} are (N, C, H, W) with H = W = C, so that transposing any two of those keeps the shape.
LINES = [
    "F.silu({x})",
    "F.hardswish({x}) * {y}",
    "torch.tanh({x}) - 0.5 * {y}",
    "{x} + {y}",
    "{x} * {x}",
    "torch.where({x} > 0.1, {x}, {y} / 3)",
    "F.gelu({x} + bias[:, None, None])",
    "torch.addcmul({y}, {x}, scale.view(1, -1, 1, 1))",
    "{x} * {y}.mean((2, 3), keepdim=True).sigmoid()",
    "(n := F.batch_norm({x}, None, None, scale, bias, True)) * n.mean((2, 3), True).tanh()",
    "{x} - {y}.mean(1, keepdim=True)",
    "{x} + {y}.sum() * 0.01",
    "{x} * F.adaptive_avg_pool2d({y}, 1).expand_as({x})",
    "{x} / ({y}.norm(dim=(2, 3), keepdim=True) + 1)",
    "{x} * torch.rsqrt({x}.var(-1, keepdim=True) + 1)",
    "F.batch_norm({x}, mean, variance, scale, bias, True)",
    "F.batch_norm({x}, None, None, None, None, True)",
    "F.batch_norm({x}, frozen, frozen.abs() + 1, scale, bias)",
    "F.layer_norm({x}, [4], scale, bias)",
    "F.rms_norm({x}, [4], scale)",
    "F.group_norm({x}, 2, scale, bias)",
    "F.conv2d({x}, filters, bias, padding=1, groups=4)",
    "F.conv2d({x}, matrix[..., None, None], bias)",
    "F.conv2d({x}, filters * matrix[..., None, None], padding='same')",
    "F.conv_transpose2d({x}, filters, padding=1, groups=4)",
    "F.linear({x}, matrix, bias)",
    "F.max_pool2d({x}, 3, 1, 1)",
    "F.avg_pool2d(F.interpolate({x}, scale_factor=2), 3, 2, 1)",
    "F.interpolate({x}[:, :, 1:], (4, 4), mode='bilinear')",
    "F.pad({x}[..., 1:], (1, 0), value=0.5)",
    "F.conv2d({x}, scale.view(4, 1, 1, 1), bias, groups=4)",
    "F.instance_norm({x}, weight=scale)",
    "F.dropout({x}, 0.3)",
    "F.normalize({x}, dim=2)",
    "({x} + bias).softmax(-1)",
    "{x}.softmax(1) * {y}",
    "{x} @ {y}.transpose(2, 3)",
    "{x}.contiguous().roll(1, 2)",
    "torch.stack([{x}, {y}], 2).sum(2)",
    "{x} + matrix[torch.tensor([2, 0, 1, 0])]",
    "F.scaled_dot_product_attention(*torch.cat([{x}, {y}, {x} * 2], 3).chunk(3, 3))",
    "{x}.cumsum(2)",
    "F.glu(torch.cat([{x}, {y}], 1), 1)",
    "torch.cat({x}.chunk(2, 1)[::-1], 1)",
    "torch.cat([{x}[:, :, :1], {y}[:, :, 1:]], 2)",
    "{x} * {y}[:, 0, None]",
    "{x} * {x}.new_empty(2, 1, 1, 1).bernoulli_(0.7).div_(0.7)",
    "{x}.transpose(2, 3)",
    "{x}.permute(0, 3, 1, 2)",
    "{x}.flatten(2).transpose(1, 2).reshape({x}.shape)",
    "{x}.contiguous()",
    "{x}.contiguous(memory_format=torch.channels_last)",
    "{x}.clone()",
    "{x}.detach()",
    "{x}.relu_()",
    "F.leaky_relu({x}, 0.2, True)",
    "{x}.add_({y} * 2)",
    "{x}.mul_(1.5)",
    "{x}; {x}[:, :2] *= 2",
    "{x}; {x}[0] = 1",
]


def random_function(seed, gives_all=False):
    draw, lines = random.Random(seed), ["v0, v1 = a, b * 1"]
    for count in range(2, draw.randint(5, 12)):
        x, y = (f"v{max(draw.randrange(count), draw.randrange(count))}" for _ in range(2))
        lines.append(f"v{count} = " + draw.choice(LINES).format(x=x, y=y))
    lines += ["return " + ", ".join(f"v{each}" for each in range(count + 1))] * gives_all
    lines.append(f"return v{count}, v{draw.randrange(count)}, v{count - 1} * 2")
    head = "def f(a, b, scale, bias, filters, matrix, mean, variance, frozen):"
    text, names = "\n    ".join([head, *lines]), {"torch": torch, "F": F}
    exec(text, names)
    return text, names["f"]


def arguments(seed, device):
    torch.manual_seed(seed)
    image = (2, CHANNELS, CHANNELS, CHANNELS)
    shapes = image, image, *[(CHANNELS,)] * 2, (CHANNELS, 1, 3, 3), (CHANNELS, CHANNELS)
    learned = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
    if seed % 2:
        learned[0] = learned[0].contiguous(memory_format=torch.channels_last)
    for at, tensor in enumerate(learned):
        tensor.requires_grad_((seed + at) % 5 > 0)
    return [*learned, *(torch.rand(CHANNELS, dtype=torch.float64, device=device) for _ in range(3))]


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_a_random_graph(seed, device):
    for attempt in range(100 * seed, 100 * seed + 100):
        text, function = random_function(attempt)
        try:
            step(random_function(attempt, gives_all=True)[1], arguments(seed, device))
        except RuntimeError:  # it overwrote what autograd needs, if only for an unused value
            continue
        print(text)
        assert_same_step(function, *arguments(seed, device), tolerance=1e-6)  # hardswish on a GPU
        return
    raise AssertionError("no graph was valid")
