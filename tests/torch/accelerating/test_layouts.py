"""An accelerated layer's result has the strides of the stock layer's."""

import copy
import itertools
import os
import random

import pytest
import torch
from torch import nn

import polykern as pk
from polykern.torch import accelerate, report

CASES = int(os.environ.get("POLYKERN_LAYOUT_CASES", "10"))
LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def in_order(tensor, order):
    back = [order.index(axis) for axis in range(tensor.dim())]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(back)


def assert_as_stock(stock, x):
    layer = accelerate(copy.deepcopy(stock))
    expected, rank = stock(x), len(stock.stride)
    for _ in range(3):  # a call that repeats takes a shorter path
        y = layer(x)
        axes = -rank if y.shape[-rank:].numel() == 1 else None  # one pixel has no order
        assert y.stride()[:axes] == expected.stride()[:axes], (stock, x.shape, x.stride())
    assert [entry.calls for entry in report(layer).taken] == [3]
    torch.testing.assert_close(y, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("rank", "dtype", "weight_is_last", "x_is_last"),
    [
        (2, torch.float32, True, False),
        (3, torch.bfloat16, False, True),
        (3, torch.float64, False, True),
    ],
)
def test_where_pytorch_does_not_follow_the_input(rank, dtype, weight_is_last, x_is_last, device):
    stock = getattr(nn, f"Conv{rank}d")(4, 4, 3, groups=4, device=device, dtype=dtype)
    x = torch.randn(2, 4, *[5] * rank, device=device, dtype=dtype)
    stock = stock.to(memory_format=LAST[rank]) if weight_is_last else stock
    assert_as_stock(stock, x.contiguous(memory_format=LAST[rank]) if x_is_last else x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(CASES))
def test_any_layer_on_any_layout(seed, device):
    draw = random.Random(seed)
    rank, channels, kind = (
        draw.randint(1, 3),
        draw.choice([4, 4, 1]),
        draw.choice(["", "Transpose"]),
    )
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
    features = channels * draw.choice([1, 1, 2]) if channels > 1 else 1
    size = draw.choice([1, 3] if kind else [1, 2, 3])
    options = {"dilation": draw.choice([1, 1, 2]), "groups": channels}
    options |= {"stride": 2} if kind else draw.choice([{"padding": "same"}, {"padding": size}])
    stock = getattr(nn, f"Conv{kind}{rank}d")(channels, features, size, **options).to(device, dtype)
    first, last = list(range(rank + 2)), [0, *range(2, rank + 2), 1]
    autocast = torch.autocast(device, torch.bfloat16, enabled=draw.random() < 0.2)
    shape = draw.choice([1, 2]), channels, *(draw.choice([1, 4, 4]) for _ in range(rank))
    x = torch.randn(shape).to(device, dtype)
    inputs = [x, in_order(x, last), in_order(x, draw.sample(first, len(first)))]
    inputs += [inputs[1][0], inputs[1][:1].expand(shape)]
    for order, x in itertools.product([first, last], inputs):
        stock.weight.data = in_order(stock.weight.data, order)
        with autocast:
            assert_as_stock(stock, x)


@pytest.mark.parametrize(("rank", "kind"), [(1, ""), (2, ""), (2, "Transpose")])
def test_sizes_and_layouts_that_keep_changing(rank, kind, device):
    draw, stock = random.Random(rank), getattr(nn, f"Conv{kind}{rank}d")(4, 4, 3, groups=4)
    layer = accelerate(copy.deepcopy(stock.to(device)))
    orders = list(range(rank + 2)), [0, *range(2, rank + 2), 1]
    for step in range(60):
        if step == 30:
            for each in (stock, layer):
                each.weight.data = in_order(each.weight.data, orders[1])
        x = torch.randn(2, 4, *[draw.randint(4, 30) for _ in range(rank)], device=device)
        x = in_order(x, draw.choice(orders)).requires_grad_()
        y, expected = layer(x), stock(x)
        assert y.stride() == expected.stride()
        found = [torch.autograd.grad(each.square().sum(), x) for each in (y, expected)]
        torch.testing.assert_close((y, found[0]), (expected, found[1]), rtol=0.01, atol=0.01)
    assert [entry.calls for entry in report(layer).taken] == [60]
    for shape in [(2, 2, *[9] * rank), *[(2, 4, *[2] * rank)] * (not kind)]:
        with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
            layer(torch.randn(shape, device=device, requires_grad=True))


def test_turning_a_back_end_off_is_noticed(device):
    stock = nn.Conv3d(4, 4, 3, groups=4, device=device)
    layer = accelerate(copy.deepcopy(stock))
    x = torch.randn(2, 4, 5, 5, 5, device=device).contiguous(memory_format=LAST[3])
    for enabled in (True, True, False):
        with (
            torch.backends.mkldnn.flags(enabled, allow_tf32=None),
            torch.backends.cudnn.flags(enabled),
        ):
            assert layer(x).stride() == stock(x).stride()


def test_adjacent_channels_are_transposed_by_polykern(device):
    stock = nn.Conv1d(24, 24, 4, padding=3, groups=24, device=device).double()
    layer = accelerate(copy.deepcopy(stock))
    x = torch.randn(2, 19, 48, device=device).double().requires_grad_()

    def run(model):
        y = model(x[..., :24].transpose(1, 2))
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    torch.testing.assert_close(run(layer), run(stock))
    assert pk.explain(run, layer).choices[0].operator == "transposing_copy"
