"""`accelerate` on 1-D, 3-D and transposed convolutions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from polykern.torch import accelerate, report, restore
from tests.support.accelerate_checks import assert_taken_and_right, reasons
from tests.support.accelerated_models import CHANNELS, Causal, Filtered, image, other_forms, taken

pytestmark = pytest.mark.usefixtures("exact_float32")


def signal(rank, device="cpu", batch=2):
    return torch.randn(batch, CHANNELS, *(6, 5, 7)[-rank:]).to(device)


def layer(kind, rank, **options):
    options = {"out_channels": CHANNELS, "kernel_size": 3, "groups": CHANNELS, **options}
    return getattr(nn, f"{kind}{rank}d")(CHANNELS, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "valid", "stride": 2, "out_channels": 2 * CHANNELS, "bias": False},
        {"padding": "same", "kernel_size": 2, "dilation": 3},
        {"padding": "same", "padding_mode": "circular"},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 2, "padding_mode": "replicate"},
    ],
    ids=str,
)
def test_a_layer_of_another_rank(options, rank, device):
    assert_taken_and_right(layer("Conv", rank, **options).to(device), signal(rank, device))


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, {"kernel_size": 6, "stride": 3, "bias": False}),
        (1, {"dilation": 3, "output_padding": 2}),
        (2, {"stride": 2, "padding": (1, 3), "output_padding": (1, 0), "out_channels": 8}),
        (3, {"stride": 2, "padding": 1}),
    ],
    ids=str,
)
def test_a_transposed_layer(rank, options, device):
    model = layer("ConvTranspose", rank, **options).to(device)
    assert_taken_and_right(model, signal(rank, device))


@pytest.mark.parametrize("batched", [True, False])
def test_output_size(batched):
    model, x = layer("ConvTranspose", 2, stride=2), signal(2)[slice(None) if batched else 0]
    expected = model(x, output_size=(12, 15))
    assert taken(accelerate(model), x, (12, 15)) == 1
    torch.testing.assert_close(model(x, output_size=(12, 15)), expected)
    with pytest.raises(ValueError, match="requested an output size"):
        model(x, output_size=(20, 20))


@pytest.mark.parametrize(("kind", "rank"), [("Conv", 1), ("Conv", 3), ("ConvTranspose", 1)])
def test_unbatched_and_lazy(kind, rank):
    assert_taken_and_right(layer(kind, rank), signal(rank)[0])
    lazy = getattr(nn, f"Lazy{kind}{rank}d")(CHANNELS, 3, groups=CHANNELS)
    assert [taken(accelerate(lazy), signal(rank)), taken(lazy, signal(rank))] == [1, 1]
    assert type(restore(lazy)) is type(layer(kind, rank))


FORWARDS = {
    "conv1d": lambda w, x: F.conv1d(x[:, :, 0], w[:, :, 0], None, 1, "same", [2], CHANNELS),
    "conv3d": lambda w, x: torch.conv3d(x[:, :, None], w[:, :, None], stride=[2], groups=CHANNELS),
    "by position": lambda w, x: F.conv_transpose2d(x, w, w[:, 0, 0, 0], 2, 1, 1, CHANNELS, 2),
    "by name": lambda w, x: F.conv_transpose1d(
        dilation=2, groups=CHANNELS, output_padding=[1], weight=w[:, 0], input=x[:, :, 0]
    ),
    "NumPy's name": lambda w, x: F.conv_transpose3d(x=x[:, :, None], weight=w[:, None], groups=4),
}


def calling(function):
    return type("Calls", (Filtered,), {"forward": lambda self, x: function(self.weight, x)})()


@pytest.mark.parametrize("style", FORWARDS)
def test_a_functional_form(style):
    assert_taken_and_right(calling(FORWARDS[style]), image())


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: F.conv1d(x, w, groups=CHANNELS),
        lambda w, x: F.conv1d(x[:, :, 0], w[:, :, 0], None, 2, "same", 1, CHANNELS),
        lambda w, x: F.conv_transpose2d(x, w, output_padding=1, groups=CHANNELS),
        lambda w, x: F.conv_transpose2d(x, w, padding=6, groups=CHANNELS),
        lambda w, x: F.conv_transpose2d(x[:, :, :0], w, groups=CHANNELS),
        lambda w, x: F.conv_transpose2d(x, torch.cat([w, w]), groups=CHANNELS),
    ],
)
def test_a_faulty_form_raises_what_pytorch_raises(function):
    model = calling(function)
    with pytest.raises(RuntimeError) as stock:
        model(image())
    with pytest.raises(RuntimeError) as accelerated:
        accelerate(model)(image())
    assert str(accelerated.value) == str(stock.value)


def test_dense_layers_keep_their_class():
    dense = [layer(kind, 1, groups=1) for kind in ("Conv", "ConvTranspose")]
    model = accelerate(nn.Sequential(*dense, nn.ConvTranspose1d(CHANNELS, 1, 3)))
    assert [type(each) for each in model] == [nn.Conv1d, nn.ConvTranspose1d, nn.ConvTranspose1d]
    assert reasons(model) == ["not depthwise: it is dense"] * 3


def test_mamba_s_view(device):
    x = torch.randn(CHANNELS, 2, 11, device=device).transpose(0, 1)
    assert_taken_and_right(Causal().to(device), x)


def test_other_forms_under_autocast(device):
    model, x = other_forms().to(device), image(device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = model(x)
        y = accelerate(model)(x)
    assert [entry.calls for entry in report(model).taken] == [1] * 5
    torch.testing.assert_close(y, expected, rtol=0, atol=0.02)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_forms_can_be_scripted_and_traced():
    model = accelerate(other_forms())
    for converted in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(converted(image()), model(image()))
