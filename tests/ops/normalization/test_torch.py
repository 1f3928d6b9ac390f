"""The norms under PyTorch's autograd, transforms and compilers."""

import pickle

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import polykern as pk
from polykern.ops.normalization import op
from tests.support import torch_norms as references


def calls(source, **options):
    """Functions of (x, weight, bias, residual), for x of (N, 4, H, W)."""
    statistics = torch.tensor([0.5, -1, 0, 2]), torch.tensor([1.0, 2, 0.5, 3])
    return {
        "layer": lambda x, w, b, r: source.layer_norm(x, w, b, axis=1, residual=r, **options),
        "rms": lambda x, w, b, r: source.rms_norm(x, w, axis=1, residual=r, **options) + b[0],
        "group": lambda x, w, b, r: source.group_norm(x, 2, w, b, residual=r, **options),
        "batch": lambda x, w, b, r: source.batch_norm(
            x, None, None, w, b, training=True, residual=r, **options
        ),
        "frozen": lambda x, w, b, r: source.batch_norm(
            x, statistics[0].to(x), statistics[1].to(x), w, b, residual=r, **options
        ),
    }


KINDS = list(calls(pk))


def leaves(device="cpu", dtype=torch.float64):
    x, residual = (torch.randn(2, 3, 2, 4).movedim(-1, 1) for _ in range(2))
    arrays = x, torch.randn(4), torch.randn(4), residual
    return [array.to(device, dtype).requires_grad_() for array in arrays]


def with_gradients(function, arguments):
    y = function(*arguments)
    dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) ** 3
    return y, torch.autograd.grad(y, arguments, dy)


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("layer", None), ("rms", "relu"), ("group", "silu"), ("batch", None), ("frozen", None)],
)
def test_first_and_second_derivatives(device, kind, activation):
    ours, theirs = (calls(each, activation=activation)[kind] for each in (pk, references))
    arguments = leaves(device)
    for _ in range(2):  # the second call takes the short path
        found, expected = with_gradients(ours, arguments), with_gradients(theirs, arguments)
        torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
    assert gradgradcheck(ours, arguments, fast_mode=True)


def test_forward_mode_third_derivatives_and_frozen_arguments():
    function, (x, weight, bias, residual) = calls(pk)["batch"], leaves()
    assert gradcheck(function, (x, weight, bias, residual), fast_mode=True, check_forward_ad=True)
    assert gradcheck(function, (x.detach(), weight, bias.detach(), None), fast_mode=True)

    def slope(x):
        y = pk.rms_norm(x, axis=1)
        return torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)[0]

    assert gradgradcheck(slope, (x,), fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_of_values_and_gradients(kind):
    x, weight, bias, _ = (leaf.detach() for leaf in leaves())
    many = torch.stack([x, x * 2 + 1, x.flip(1)])

    def mapped(source):
        def loss(weight, x):
            y = calls(source)[kind](x, weight, bias, None)
            return y.pow(3).sum(), y

        return torch.func.grad(loss, (0, 1), has_aux=True)

    found = torch.vmap(mapped(pk), (None, 0))(weight, many)
    for number, example in enumerate(many):
        (dweight, dx), y = mapped(references)(weight, example)
        torch.testing.assert_close(
            [part[number] for part in (*found[0], found[1])], [dweight, dx, y]
        )


class Block(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.norm = source, torch.nn.BatchNorm2d(4)

    def forward(self, x):
        norm, source = self.norm, self.source
        terms = norm.running_mean, norm.running_var, norm.weight, norm.bias
        y = source.batch_norm(x, *terms, training=self.training, activation="relu", residual=x)
        y = source.group_norm(y, 2, norm.weight, residual=x)
        return source.rms_norm(source.layer_norm(y, norm.weight, axis=1), axis=(2, 3))


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_training_steps_and_then_inference(way):
    ours, theirs, x = Block(pk), Block(references), leaves(dtype=torch.float32)[0]
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if way == "compiled" else ours
    if way == "exported":
        run = ours = torch.export.export(ours, (x,)).module()
    for step in range(2 if way == "exported" else 3):
        if step == 2:
            ours.eval(), theirs.eval()
        found, expected = (with_gradients(model, [x]) for model in (run, theirs))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_input_and_small_arrays_are_saved(kind):
    arguments, saved = leaves(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        calls(pk)[kind](*arguments)
    assert [each.data_ptr() for each in saved if each.numel() > 4] == [arguments[0].data_ptr()]


def test_a_function_as_the_activation():
    x = torch.randn(3, 8)
    found = pk.layer_norm(x, activation=pk.elementwise(lambda z: z * z))
    torch.testing.assert_close(found, references.layer_norm(x) ** 2)


def test_the_operator_stores_another_dtype_and_takes_its_gradient(device):
    x, weight, bias, _ = leaves(device, torch.float32)
    y = op.layer_norm(x, weight, bias, None, 1e-5, form=1, dtype="bfloat16")
    exact, dy = references.layer_norm(x, weight, bias, axis=1), torch.randn_like(y)
    torch.testing.assert_close(y, exact.bfloat16())
    found, expected = (torch.autograd.grad(z, (x, weight), dy.to(z)) for z in (y, exact))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_operators_pickle_by_name():
    assert pickle.loads(pickle.dumps(op.BATCH.added)) is op.BATCH.added
