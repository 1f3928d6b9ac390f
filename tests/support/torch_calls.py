"""A call of each operator beside the same thing in PyTorch, for tests that trace or transform it.

Arrays are float64. The first has the batch along axis 0, as has any other with that length.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import polykern as pk
from polykern import lang as kl
from tests.support.processes import LONG

BATCH = 7
MEAN, STD = (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
CORNERS = {"convention": "corners"}


@pk.elementwise
def gate(x, y, scale=1):
    return kl.tanh(x) * y * scale


@pk.elementwise
def split(x, y):
    return x * y, kl.sin(x), x > y


@pk.elementwise
def softsign(z):
    return z / kl.sqrt(1 + z * z)


@pk.operator
def scale_rows(x, weight, *, power=1):
    """A user's operator, whose declaration was written with no thought of tracing."""
    if x.ndim != 2 or weight.shape != x.shape[1:]:
        raise ValueError(f"scale_rows: needs shapes (N, C) and (C,), got {x.shape}, {weight.shape}")
    y = pk.View.dense("y", x.dtype, x.shape, x.order)
    return pk.Call(y, x=x, weight=weight, power=power, rows=x.shape[0])


@kl.kernel
def scale_each(x, weight, y, size, *, power):
    for item in kl.each(size):
        row, column = kl.unravel(item, *x.shape)
        y.store(row, column, x.load(row, column) * weight.load(column) ** power)


@scale_rows.planner()
def plan_scale_rows(call, target):
    kernel = scale_each(call.x, call.weight, call.outputs, call.x.size, power=call.power)
    return pk.Plan([pk.Launch.over(call.x.size, kernel, target)])


@scale_rows.gradient()
def scale_rows_gradient(backward, dy):
    (x, weight), power = backward.arguments, backward.call.power
    mean = (dy * x).reshape(backward.call.x.shape).mean(0)
    return scale_rows(dy, weight, power=power), mean * backward.call.rows * power * weight ** (
        power - 1
    )


class Case(NamedTuple):
    ours: Callable
    reference: Callable
    shapes: tuple
    """None stands for the batch."""

    def arrays(self, batch=BATCH, device="cpu", *, grad=True):
        generator = torch.Generator().manual_seed(batch)
        shapes = [[batch if size is None else size for size in shape] for shape in self.shapes]
        made = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
        return tuple(each.to(device).requires_grad_(grad) for each in made)


def conv(x, weight, bias=None, **how):
    return F.conv2d(x, weight, bias, groups=x.shape[1], **how)


def conv_backward(dy, x, weight, bias):
    return torch.func.vjp(lambda *a: conv(*a, padding=1), x, weight, bias)[1](dy)


def channels_last_1d(x, weight):
    filters = weight.flatten(1).T.unsqueeze(1)
    return F.conv1d(F.pad(x.mT, (2, 0)), filters, groups=x.shape[-1]).mT


def transposed(x, weight, bias=None):
    return F.conv_transpose2d(x, weight, bias, padding=1, groups=3)


def step(x, state, weight, activation=F.silu):
    window = torch.cat([state, x.unsqueeze(-1)], -1)
    return activation((window * weight[:, 0]).sum(-1)), window[..., 1:]


def resized(images, size=(4, 3)):
    planes = F.interpolate(images.movedim(-1, 1), size, mode="bilinear", align_corners=True)
    return planes.movedim(1, -1)


def resize_grad(dy):
    return torch.func.vjp(resized, dy.new_zeros(dy.shape[0], 5, 6, 3))[1](dy)[0]


def normalized(x, mean=MEAN):
    return (x - x.new_tensor(mean).view(3, 1, 1)) / x.new_tensor(STD).view(3, 1, 1)


def preprocess(images, **how):
    how |= {"scale": 1 / 255, "mean": MEAN, "std": STD, "dtype": "float64"}
    return pk.preprocess(images, (4, 3), **CORNERS, **how)


def preprocessed(images):
    return normalized(resized(images).movedim(-1, 1) / 255)


def counts(like):
    """2, 0, 1, 2, made on the device."""
    return (torch.arange(4, device=like.device) + 2) % 3


def summed(dy):
    return torch.stack([dy[:, :2].sum(1), dy[:, 0] * 0, dy[:, 2], dy[:, 3:].sum(1)], 1)


IMAGE, PHOTO, FILTER, ROWS = (None, 3, 5, 6), (None, 5, 6, 3), (3, 1, 3, 3), (None, 4)

CASES = {
    "depthwise_conv": Case(
        lambda x, w, b: pk.depthwise_conv(x, w, b, padding=1),
        lambda x, w, b: conv(x, w, b, padding=1),
        (IMAGE, FILTER, (3,)),
    ),
    "causal 1-D with a multiplier, channels last": Case(
        lambda x, w: pk.depthwise_conv(x, w, padding="causal", data_format="channels_last"),
        channels_last_1d,
        ((None, 5, 3), (3, 3, 2)),
    ),
    "3-D with an activation": Case(
        lambda x, w: pk.depthwise_conv(x, w, stride=[1, 2, 1], activation=softsign),
        lambda x, w: (z := F.conv3d(x, w, stride=[1, 2, 1], groups=2)) / (1 + z * z).sqrt(),
        ((None, 2, 3, 4, 3), (2, 1, 2, 2, 2)),
    ),
    "depthwise_conv_grad_input": Case(
        lambda dy, w: pk.depthwise_conv_grad_input(dy, w, dy.shape, padding=1),
        lambda dy, w: F.conv_transpose2d(dy, w, padding=1, groups=3),
        (IMAGE, FILTER),
    ),
    "depthwise_conv_grad_weight": Case(
        lambda x, dy: pk.depthwise_conv_grad_weight(x, dy, FILTER, padding=1),
        lambda x, dy: conv_backward(dy, x, x.new_zeros(FILTER), x.new_zeros(3))[1],
        (IMAGE, IMAGE),
    ),
    "depthwise_conv_backward": Case(
        lambda *arrays: pk.depthwise_conv_backward(*arrays, padding=1),
        conv_backward,
        (IMAGE, IMAGE, FILTER, (3,)),
    ),
    "depthwise_conv_transpose": Case(
        lambda x, w, b: pk.depthwise_conv_transpose(x, w, b, padding=1),
        transposed,
        (IMAGE, FILTER, (3,)),
    ),
    "depthwise_conv_step": Case(
        lambda *arrays: pk.depthwise_conv_step(*arrays, activation="silu"),
        step,
        (ROWS, (None, 4, 2), (4, 1, 3)),
    ),
    "depthwise_conv_transpose_backward": Case(
        lambda *arrays: pk.depthwise_conv_transpose_backward(*arrays, padding=1)[:2],
        lambda dy, *arrays: torch.func.vjp(transposed, *arrays)[1](dy),
        (IMAGE, IMAGE, FILTER),
    ),
    "depthwise_conv_step_backward": Case(
        lambda dy, *arrays: pk.depthwise_conv_step_backward(dy, None, *arrays)[:3],
        lambda dy, *arrays: torch.func.vjp(lambda *a: step(*a, torch.clone)[0], *arrays)[1](dy),
        (ROWS, ROWS, (None, 4, 2), (4, 1, 3)),
    ),
    "depthwise_conv_step in place": Case(
        lambda x, state, w: pk.depthwise_conv_step(
            x, state + (x.sum() + w.sum()) * 0, w, inplace=True
        ),
        lambda *arrays: step(*arrays, torch.clone),
        (ROWS, (None, 4, 2), (4, 1, 3)),
    ),
    "to_tensor": Case(
        lambda x: pk.to_tensor(x, dtype=torch.float64), lambda x: x.movedim(-1, 1) / 255, (PHOTO,)
    ),
    "normalize": Case(lambda x: pk.normalize(x, MEAN, list(STD)), normalized, (IMAGE,)),
    "normalize_grad": Case(
        lambda dy: pk.normalize_grad(dy, STD), lambda dy: normalized(dy, [0] * 3), (IMAGE,)
    ),
    "resize": Case(lambda x: pk.resize(x, (4, 3), **CORNERS), resized, (PHOTO,)),
    "resize_grad": Case(
        lambda dy: pk.resize_grad(dy, (dy.shape[0], 5, 6, 3), **CORNERS),
        resize_grad,
        ((None, 4, 3, 3),),
    ),
    "preprocess": Case(preprocess, preprocessed, (PHOTO,)),
    "preprocess with a box": Case(
        lambda x: preprocess(x, boxes=[1, 0, 3, 5], flip=True),
        lambda x: preprocessed(x[:, 1:4, :5]).flip(-1),
        (PHOTO,),
    ),
    "preprocess of a list": Case(
        lambda x, y: preprocess([x[0], y], flip=torch.arange(2, device=x.device)),
        lambda x, y: torch.cat([preprocessed(x[:1]), preprocessed(y[None]).flip(-1)]),
        (PHOTO, (4, 4, 3)),
    ),
    "elementwise": Case(
        lambda x, y: gate(x, y, scale=0.5), lambda x, y: x.tanh() * y * 0.5, (ROWS, (4,))
    ),
    "elementwise with three results": Case(
        split, lambda x, y: (x * y, x.sin(), x > y), (ROWS, (1,))
    ),
    "elementwise backward": Case(
        gate.backward,
        lambda dy, x, y: (dy * y * (1 - x.tanh() ** 2), (dy * x.tanh()).sum(0)),
        (ROWS, ROWS, (4,)),
    ),
    "logical": Case(
        lambda x, y: x * pk.logical_xor(x > 0, pk.logical_not(y.relu())),
        lambda x, y: x * ((x > 0) ^ (y <= 0)),
        (ROWS, (4,)),
    ),
    "repeat by a number": Case(
        lambda x: pk.repeat_interleave(x, 2), lambda x: x.flatten().repeat_interleave(2), (ROWS,)
    ),
    "repeat by a list": Case(
        lambda x: pk.repeat_interleave(x, [2, 0, 1, 2], -1),
        lambda x: x[:, [0, 0, 2, 3, 3]],
        (ROWS,),
    ),
    "repeat unchecked": Case(
        lambda x: pk.repeat_interleave(x, counts(x), 1, output_size=5, check=False),
        lambda x: x[:, [0, 0, 2, 3, 3]],
        (ROWS,),
    ),
    "repeat to a size that the data decide": Case(
        lambda x: gate(pk.repeat_interleave(x, counts(x), 1), 2.0),
        lambda x: x[:, [0, 0, 2, 3, 3]].tanh() * 2,
        (ROWS,),
    ),
    "repeat_interleave_grad": Case(
        lambda dy: pk.repeat_interleave_grad(dy, counts(dy), 1), summed, ((None, 5),)
    ),
    "repeats_to_index": Case(
        lambda x: x[:, pk.repeats_to_index(counts(x), output_size=5)],
        lambda x: x[:, [0, 0, 2, 3, 3]],
        (ROWS,),
    ),
    "categorical": Case(
        lambda x: x.gather(1, pk.categorical(x, logits=True, top_k=1, seed=3)),
        lambda x: x.amax(1, keepdim=True),
        (ROWS,),
    ),
    "multinomial": Case(
        lambda x: x * pk.multinomial(9, (x == x.amax(1, keepdim=True)).double(), check=False),
        lambda x: x * 9 * (x == x.amax(1, keepdim=True)),
        (ROWS,),
    ),
    "a user's operator": Case(
        lambda x, w: scale_rows(x, weight=w, power=3), lambda x, w: x * w**3, (ROWS, (4,))
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

_ONE_OF_EACH_KIND = [
    "depthwise_conv",
    "depthwise_conv_step in place",
    "resize_grad",
    "preprocess of a list",
    "elementwise with three results",
    "repeat to a size that the data decide",
    "categorical",
    "a user's operator",
]
_SOME = list(CASES) if LONG else _ONE_OF_EACH_KIND
some_cases = pytest.mark.parametrize("case", [CASES[name] for name in _SOME], ids=_SOME)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


def floats_of(results):
    results = results if isinstance(results, tuple | list) else [results]
    return [each for each in results if each.is_floating_point()]


def loss_of(function):
    """A number whose derivatives of every order depend on each result."""
    return lambda *arrays: sum(each.sin().sum() for each in floats_of(function(*arrays)))


def results_and_gradients(function, arrays):
    results = function(*arrays)
    loss = loss_of(lambda: results)()
    return results, torch.autograd.grad(loss, arrays, materialize_grads=True)


def assert_agree(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def our_nodes(graph):
    return [node for node in graph.nodes if str(node.target).startswith("polykern.")]
