"""Depthwise convolution on PyTorch tensors."""

import functools
import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import polykern as pk
from tests.support.processes import LONG

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def leaves(device, dtype, layout=torch.contiguous_format, shape=(2, 8, 9, 10), multiplier=1):
    generator, features = torch.Generator().manual_seed(0), shape[1] * multiplier
    x, weight, bias = (
        torch.randn(size, generator=generator).to(device, dtype)
        for size in (shape, (features, 1, 3, 3), (features,))
    )
    return [leaf.requires_grad_() for leaf in (x.to(memory_format=layout), weight, bias)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_of_gradients(device, layout):
    def convolve(*arguments):
        return pk.depthwise_conv(*arguments, stride=(2, 1), padding=1)

    inputs = leaves(device, torch.float64, layout, (2, 2, 5, 4), multiplier=2)
    assert torch.autograd.gradcheck(convolve, inputs)
    assert torch.autograd.gradgradcheck(convolve, inputs)


def test_gradients_with_channels_last_axes(device):
    x, weight = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((1, 5, 4, 3), (3, 2, 3, 2))
    )
    options = {"padding": "same", "stride": [2, 2], "data_format": "channels_last"}
    assert torch.autograd.gradcheck(lambda *a: pk.depthwise_conv(*a, **options), (x, weight))


@pytest.mark.parametrize("needed", [(0,), (1,), (2,), (0, 2)])
def test_only_some_inputs_need_gradients(device, needed):
    inputs = [t.requires_grad_(i in needed) for i, t in enumerate(leaves(device, torch.float64))]
    wanted = [inputs[i] for i in needed]
    ours = torch.autograd.grad(pk.depthwise_conv(*inputs).sum(), wanted)
    torch.testing.assert_close(ours, torch.autograd.grad(F.conv2d(*inputs, groups=8).sum(), wanted))


@pytest.mark.parametrize(
    ("region", "given", "layout"),
    [
        (torch.bfloat16, torch.float32, torch.channels_last),
        (torch.bfloat16, torch.bfloat16, torch.channels_last),
        (torch.bfloat16, torch.float64, torch.contiguous_format),
        (torch.float16, torch.float32, torch.contiguous_format),
        (torch.float16, torch.bfloat16, torch.channels_last),
    ],
)
def test_autocast_gives_what_conv2d_gives(device, region, given, layout):
    x, *_ = leaves(device, given, layout)
    _, *parameters = leaves(device, torch.promote_types(given, torch.float32))
    with torch.autocast(device, region):
        ours = pk.depthwise_conv(x, *parameters, padding=1)
        stock = F.conv2d(x, *parameters, padding=1, groups=8)
    assert ours.is_contiguous(memory_format=layout)
    dy = torch.randn_like(stock)
    results = [(y, *torch.autograd.grad(y, (x, *parameters), dy)) for y in (ours, stock)]
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() < 0.03 * expected.norm()


def test_a_changed_input_is_noticed_in_backward():
    x, weight, _ = leaves("cpu", torch.float32)
    hidden = x * 2
    y = pk.depthwise_conv(hidden, weight).relu_()
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_repeated_call_notices_every_difference(device):
    x, weight, bias = (leaf.detach() for leaf in leaves(device, torch.float64))
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    calls = [
        (x, weight, None),
        (x, weight, bias),
        (x, weight.transpose(2, 3), None),
        (x, weight[..., :2], None),
        (x._neg_view(), weight, None),
        (shifted, weight, None),
        (x.to(memory_format=torch.channels_last), weight, None),
        (x.float(), weight.float(), None),
    ]
    for arguments in calls * 3:
        expected = F.conv2d(*[a if a is None else a.double() for a in arguments], groups=8)
        torch.testing.assert_close(
            pk.depthwise_conv(*arguments).double(), expected, atol=1e-5, rtol=0
        )
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x: pk.depthwise_conv(x, weight), x)
    assert torch.equal(traced(-x), -pk.depthwise_conv(x, weight))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_repeated_backward_pass_notices_every_difference(device, transposed):
    """From the second time on, the gradient rule is not asked."""
    x, weight, bias = leaves(device, torch.float64)
    ours = pk.depthwise_conv_transpose if transposed else pk.depthwise_conv
    stock = functools.partial(F.conv_transpose2d if transposed else F.conv2d, groups=8)
    dense = torch.randn_like(x)
    seeds = [
        dense,
        dense.contiguous(memory_format=torch.channels_last),
        dense[:1].expand_as(x),
        torch.cat([dense.flatten()] * 2)[1 : 1 + x.numel()].view_as(x),
    ]
    calls = [(x, weight, bias), (x, weight), (x.detach(), weight, bias), (x, weight.detach(), bias)]
    for given, dy, again in itertools.product(calls, seeds, [False, False, True, True]):
        wanted, sides = [each for each in given if each.requires_grad], []
        for convolve in (ours, stock):
            found = torch.autograd.grad(convolve(*given, padding=1), wanted, dy, create_graph=again)
            if again and len(given) == len(wanted):
                found += torch.autograd.grad(found[0].square().sum(), weight)
            sides.append(found)
        torch.testing.assert_close(*sides)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_repeated_backward_pass_drops_the_gradient_of_a_frozen_weight():
    x, weight, bias = leaves("cpu", torch.float32)
    x, weight = torch.full_like(x, torch.nan), weight.detach()
    with torch.autograd.detect_anomaly():
        for _ in range(3):
            (db,) = torch.autograd.grad(pk.depthwise_conv(x, weight, bias).sum(), bias)
            assert (db == 2 * 7 * 8).all()


def test_lazily_negated_tensors(device):
    z = torch.randn(1, 2, 4, 4, dtype=torch.complex64, device=device)
    weight = torch.ones(2, 1, 1, 1, device=device)
    torch.testing.assert_close(pk.depthwise_conv(z.conj().imag, weight), -z.imag)


def test_tensors_that_cannot_be_served_are_refused():
    x, weight, _ = (leaf.detach() for leaf in leaves("cpu", torch.float32))
    with pytest.raises(ValueError, match="one device, got x on cpu, weight on meta"):
        pk.depthwise_conv(x, weight.to("meta"))
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        pk.depthwise_conv(x.to_sparse(), weight)
    with pytest.raises(TypeError, match=r"weight must be a PyTorch array .* got numpy\.ndarray"):
        pk.depthwise_conv(x, weight.numpy())
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its data is not allocated"):
        pk.depthwise_conv(freed, weight)


def test_a_compiled_function_may_call_an_operator():
    x, weight, _ = leaves("cpu", torch.float32)
    compiled = torch.compile(lambda x: pk.depthwise_conv(x * 2, weight) + 1, backend="eager")
    torch.testing.assert_close(compiled(x), F.conv2d(x * 2, weight, groups=8) + 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", [*["cpu"] * LONG, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_than_two_billion_elements(device, layout):
    """tests/ops/test_huge_arrays.py reaches as far on a CPU, in much less time."""
    x = torch.empty(1, 64, 5800, 5800, dtype=torch.bfloat16, device=device, memory_format=layout)
    if device == "cpu":  # NumPy's zeros take no memory until they are written
        zeros = torch.from_numpy(np.zeros(x.numel(), "i2")).view(x.dtype)
        x = zeros.as_strided(x.shape, x.stride())
    else:
        x.zero_()
    x[:, -2:, -10:] = 2
    weight = torch.ones(64, 1, 3, 3, device=device)
    for stride in (9, 4):
        y = pk.depthwise_conv(x, weight, stride=stride)
        assert not y[:, :, :-3].any()
        assert (y[:, -2:, -1] == 18).all()
    dw = pk.depthwise_conv_grad_weight(x, y.fill_(1), weight.shape, stride=4, dtype="float32")
    assert dw[-1, 0, :, 0].tolist() == [2 * 1450 * rows for rows in (2, 2, 3)]
    shape = x.shape
    del x
    dx = pk.depthwise_conv_grad_input(y, weight, shape, stride=4)
    assert dx[0, -1, -4:, -4:].tolist() == [[1, 1, 1, 0]] * 3 + [[0] * 4]


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="x on cuda:0, weight on cpu"):
        pk.depthwise_conv(torch.ones(1, 1, 3, 3, device="cuda"), torch.ones(1, 1, 3, 3))


@pytest.mark.gpu
def test_the_current_stream_is_used_and_can_be_captured():
    x, weight, bias = (leaf.detach() for leaf in leaves("cuda", torch.float64))
    pk.depthwise_conv(x, weight, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = pk.depthwise_conv(x, weight, bias)
    x.mul_(3)
    graph.replay()
    torch.testing.assert_close(y, F.conv2d(x, weight, bias, groups=8))


def test_threads_may_call_at_once(device):
    x, weight, _ = (leaf.detach() for leaf in leaves(device, torch.float32, shape=(4, 8, 64, 64)))
    inputs, results = [x * 2**power for power in range(6)], {}

    def work(power):
        results[power] = [pk.depthwise_conv(inputs[power], weight) for _ in range(20)]

    threads = [threading.Thread(target=work, args=[power]) for power in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for power in range(6):
        expected = results[0][0].cpu().numpy() * 2**power
        assert all(np.array_equal(y.cpu().numpy(), expected) for y in results[power])
