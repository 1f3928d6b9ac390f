"""Every depthwise layer of real networks, accelerated, beside the same layer in stock PyTorch."""

import copy
import functools

import pytest
import timm
import torch
import torchvision

from polykern.runtime import hooks
from polykern.torch import accelerate, report, restore

# Each model, and how many depthwise calls it makes.
MODELS = {
    "mobilenetv2_100": 17,
    "mobilenetv2_100 at output stride 8": 17,
    "torchvision mobilenet_v2": 17,
    "mobilenetv3_large_100": 15,
    "mobilenetv4_conv_small": 15,
    "mobilenetv4_hybrid_medium": 39,
    "efficientnet_b0": 16,
    "tf_efficientnet_b0": 16,
    "tf_mobilenetv3_small_100": 11,
    "convnext_tiny": 18,
    "torchvision convnext_tiny": 18,
    "convnextv2_atto": 12,
    "mixnet_s": 43,
    "tf_mixnet_s": 43,
    "fastvit_t8": 40,
    "inception_next_atto": 36,
    "edgenext_xx_small": 15,
    "repvit_m0_9": 49,
    "legacy_xception": 34,
    "xception41": 39,
    "torchvision deeplabv3_mobilenet_v3_large": 15,
    "torchvision shufflenet_v2_x1_0": 19,
    "efficientnet_cc_b0_4e": 16,
    "efficientnet_blur_b0": 20,
}


def build(name):
    torch.manual_seed(0)
    if name.startswith("torchvision "):
        options = {"weights_backbone": None} if "deeplab" in name else {}
        return torchvision.models.get_model(name.split()[1], **options)
    return timm.create_model(name.split()[0], **({"output_stride": 8} if " " in name else {}))


def train_and_capture(model, x, autocast):
    """For each depthwise layer: its arguments, its output, and the gradient that came back."""
    found, handles, choices = {}, [], []

    def capture(name, module, arguments, y):
        found[name] = layer = {
            "arguments": [a.detach() for a in arguments],
            "y": y.detach().clone(),
        }
        y.register_hook(functools.partial(layer.__setitem__, "dy"))

    expected = report(model)
    for entry in (*expected.taken, *expected.watched):
        hook = functools.partial(capture, entry.name)
        handles.append(model.get_submodule(entry.name).register_forward_hook(hook))
    with autocast(), hooks.observe_calls(choices.append):
        y = model(x)
    (y["out"] if isinstance(y, dict) else y).float().square().mean().backward()
    for handle in handles:
        handle.remove()
    layers = {entry.name: found[entry.name] for entry in report(model).taken}
    assert len(layers) == sum(choice.operator != "transposing_copy" for choice in choices)
    return layers


def output_and_gradients(layer, arguments, dy):
    arguments = [argument.detach().requires_grad_() for argument in arguments]
    y = layer(*arguments)
    return y, *torch.autograd.grad(y, [arguments[0], *layer.parameters()], dy)


def check(name, device, dtype, order, size):
    model = accelerate(build(name).to(device, memory_format=order))
    x = torch.randn(2, 3, size, size, device=device).contiguous(memory_format=order)
    half = dtype is not torch.float32
    autocast = functools.partial(torch.autocast, device, dtype if half else None, enabled=half)
    layers = train_and_capture(model, x, autocast)
    assert len(layers) == MODELS[name]

    # On a GPU PyTorch's float32 may be TF32; on a CPU its float64 is slow.
    exact = torch.float64 if device == "cuda" else torch.float32
    tolerance = 4 * torch.finfo(dtype).eps if half else 5e-5
    for path, captured in layers.items():
        layer, arguments = model.get_submodule(path), captured["arguments"]
        # Before a batch norm, the real gradient's sums cancel to rounding noise.
        real = captured["dy"]
        noise = torch.randn(real.untyped_storage().nbytes() // real.itemsize, device=device)
        dy = noise.to(real.dtype).as_strided(real.shape, real.stride(), real.storage_offset())
        with autocast():
            y, *gradients = output_and_gradients(layer, arguments, dy)
        stock = restore(copy.deepcopy(layer)).to(exact)
        references = output_and_gradients(stock, [a.to(exact) for a in arguments], dy.to(exact))
        assert y.dtype is dtype
        for result, reference in zip([captured["y"], *gradients], references, strict=True):
            assert result.shape == reference.shape
            assert (result - reference).abs().max() <= tolerance * reference.abs().max(), path


@pytest.mark.parametrize(
    "name", ["tf_mobilenetv3_small_100", "efficientnet_cc_b0_4e", "efficientnet_blur_b0"]
)
def test_every_call_of_a_model_with_functional_ones_is_found(name):
    found = report(accelerate(build(name)))
    assert len(found.taken) + len(found.watched) == MODELS[name]


def test_channels_last_under_autocast():
    """It has float32 input under autocast, and channel slices."""
    check("edgenext_xx_small", "cpu", torch.bfloat16, torch.channels_last, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_float32_on_the_gpu(name):
    check(name, "cuda", torch.float32, torch.contiguous_format, 224)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_autocast_on_the_gpu(name, order):
    check(name, "cuda", torch.bfloat16, order, 224)
