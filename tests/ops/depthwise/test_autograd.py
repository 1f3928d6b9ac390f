"""Every form of depthwise convolution beside PyTorch's, and its gradients of two orders."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad, gradcheck, gradgradcheck

import polykern as pk
from polykern import lang as kl

pytestmark = pytest.mark.usefixtures("exact_float32")

C = 2


@pk.elementwise
def mish(z):
    return z * kl.tanh(kl.log1p(kl.exp(z)))


def stock_step(x, state, weight, bias):
    window = torch.cat([state, x[..., None]], 2)
    return F.silu(F.conv1d(window, weight, bias, groups=C))[..., 0], window[..., 1:]


def step_in_place(x, state, weight, bias):
    """The state is a view, and what lies around it must keep its gradient."""
    around = F.pad(state, (1, 1))
    y, _ = pk.depthwise_conv_step(
        x, around[..., 1:-1], weight, bias, activation="silu", inplace=True
    )
    return y, around[..., 1:-1] + around[..., :1]


def activated(activation, stock):
    return (
        functools.partial(pk.depthwise_conv, padding=1, activation=activation),
        lambda *arrays: stock(F.conv2d(*arrays, padding=1, groups=C)),
        [(2, C, 4, 5), (C, 1, 3, 3), (C,)],
    )


def transposed(rank, multiplier, **options):
    return (
        functools.partial(pk.depthwise_conv_transpose, **options),
        functools.partial(getattr(F, f"conv_transpose{rank}d"), groups=C, **options),
        [(2, C, *[3] * rank), (C, multiplier, *[3] * rank), (C * multiplier,)],
    )


STEP_SHAPES = [(3, C), (3, C, 3), (2 * C, 1, 4), (2 * C,)]
# Ours, PyTorch's, and the shapes of their arguments.
FORMS = {
    "causal": (
        functools.partial(pk.depthwise_conv, padding="causal", dilation=2),
        lambda x, *rest: F.conv1d(F.pad(x, (4, 0)), *rest, dilation=2, groups=C),
        [(2, C, 9), (2 * C, 1, 3), (2 * C,)],
    ),
    "3-D": (
        functools.partial(pk.depthwise_conv, stride=(1, 2, 2), padding=1),
        functools.partial(F.conv3d, stride=(1, 2, 2), padding=1, groups=C),
        [(2, C, 3, 4, 5), (C, 1, 3, 3, 3), (C,)],
    ),
    "silu": activated("silu", F.silu),
    "hardswish": activated("hardswish", lambda z: z * F.relu6(z + 3) / 6),  # CUDA's has a float 1/6
    "elementwise": activated(mish, F.mish),
    "transposed 1-D": transposed(1, 3, stride=2, dilation=3, output_padding=2),
    "transposed 2-D": transposed(2, 1, stride=2, padding=1, output_padding=(0, 1)),
    "transposed 3-D": transposed(3, 1, stride=(1, 2, 2), padding=1),
    "step": (functools.partial(pk.depthwise_conv_step, activation="silu"), stock_step, STEP_SHAPES),
    "step in place": (step_in_place, stock_step, STEP_SHAPES),
}


def leaves(shapes, device, dtype=torch.float64):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def two_orders(function, arrays):
    """The results, the gradients of a loss, and those of a penalty on the first gradient."""
    results = function(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    wanted = [array for array in arrays if array.requires_grad]
    first = grad(sum(y.double().sin().sum() for y in results), wanted, create_graph=True)
    return *results, *first, *grad(first[0].double().square().sum(), wanted)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_agrees_with_pytorch_and_with_differences(form, device):
    ours, stock, shapes = FORMS[form]
    arrays = leaves(shapes, device)
    torch.testing.assert_close(two_orders(ours, arrays), two_orders(stock, arrays))
    assert gradcheck(ours, arrays, fast_mode=True)
    assert gradgradcheck(ours, arrays, fast_mode=True)


@pytest.mark.parametrize("form", ["silu", "transposed 1-D", "step"])
def test_one_argument_at_a_time_needs_gradients(form):
    ours, stock, shapes = FORMS[form]
    arrays = leaves(shapes, "cpu")
    for chosen in range(len(arrays)):
        arrays = [array.requires_grad_(at == chosen) for at, array in enumerate(arrays)]
        torch.testing.assert_close(two_orders(ours, arrays), two_orders(stock, arrays))


@pytest.mark.parametrize("form", ["silu", "transposed 1-D", "step"])
def test_a_form_under_autocast(form, device):
    ours, stock, shapes = FORMS[form]
    arrays = leaves(shapes, device, torch.float32)
    with torch.no_grad():
        for array in arrays:
            array.copy_((array / 2).bfloat16())
    exact = two_orders(stock, arrays)
    found = two_orders(torch.autocast(device, torch.bfloat16)(ours), arrays)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * (len(found) - 1)
    for actual, expected in zip(found, exact, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


def test_the_public_gradient_functions_have_gradients():
    dy, x, weight, bias = leaves([(2, C, 4, 5), *FORMS["silu"][2]], "cpu")
    for function, arrays in (
        (functools.partial(pk.depthwise_conv_grad_input, input_shape=x.shape), (dy, weight)),
        (functools.partial(pk.depthwise_conv_grad_weight, weight_shape=weight.shape), (x, dy)),
        (functools.partial(pk.depthwise_conv_backward, activation="silu"), (dy, x, weight, bias)),
    ):
        padded = functools.partial(function, padding=1)
        assert gradcheck(padded, arrays, fast_mode=True)
        assert gradgradcheck(padded, arrays, fast_mode=True)


def test_only_dy_needs_a_gradient():
    dy, *arrays = leaves([(2, C, 4, 5), *FORMS["silu"][2]], "cpu")
    constants, options = [array.detach() for array in arrays], {"padding": 1, "activation": "silu"}
    assert gradcheck(
        lambda dy: pk.depthwise_conv_backward(dy, *constants, **options), dy, fast_mode=True
    )


@pytest.mark.parametrize(("form", "count"), [("silu", 3), ("3-D", 2), ("transposed 1-D", 2)])
def test_only_the_arguments_are_saved(form, count):
    ours, _, shapes = FORMS[form]
    arrays, saved = leaves(shapes, "cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        ours(*arrays)
    assert [tensor.data_ptr() for tensor in saved] == [a.data_ptr() for a in arrays[:count]]


def test_a_step_in_place_is_noticed_by_an_earlier_graph():
    x, state, weight, bias = leaves(STEP_SHAPES, "cpu")
    state = state.detach()
    y = pk.depthwise_conv_step(x, state, weight, bias)[0]
    with torch.no_grad():
        pk.depthwise_conv_step(x, state, weight, bias, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_step_in_place_can_be_replayed_from_a_graph():
    x, state, weight, bias = (leaf.detach() for leaf in leaves(STEP_SHAPES, "cuda"))
    step = functools.partial(pk.depthwise_conv_step, activation="silu", inplace=True)
    step(x, state.clone(), weight, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(x, state, weight, bias)[0]
    for _ in range(5):
        expected = stock_step(x.normal_(), state, weight, bias)
        graph.replay()
        torch.testing.assert_close((y, state), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("taps", [4, 9])
def test_a_state_of_more_than_two_billion_elements(taps):
    rows, half = 2**31 // (4096 * (taps - 1)) + 2, {"dtype": torch.bfloat16, "device": "cuda"}
    state = torch.ones(rows, 4096, taps - 1, **half)
    x, weight = torch.full((1, 4096), 2, **half).expand(rows, -1), torch.ones(4096, 1, taps, **half)
    state[-1] = 3
    y, _ = pk.depthwise_conv_step(x, state, weight, inplace=True)
    assert [y[:-1].amin(), y[:-1].amax(), y[-1].amin()] == [taps + 1, taps + 1, 3 * taps - 1]
    assert state[-2:, -1, -2:].tolist() == [[1, 2], [3, 2]]
