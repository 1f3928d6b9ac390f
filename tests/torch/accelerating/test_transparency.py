"""Everything but a depthwise convolution is as it is in the stock model."""

import copy
import functools
import inspect
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import prepare_fx
from torch.fx.experimental.optimization import fuse
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from polykern.bench.language_models import small_model
from polykern.torch import accelerate, report, restore
from tests.support.accelerate_checks import helper, reasons
from tests.support.accelerated_models import (
    CHANNELS,
    Causal,
    Filtered,
    Functional,
    depthwise,
    image,
    mixed,
    other_forms,
    taken,
)

pytestmark = pytest.mark.usefixtures("exact_float32")


def is_untouched(model):
    return b"polykern" not in pickle.dumps(model) and all(
        type(vars(module)) is dict for module in model.modules()
    )


class Dense(Filtered):
    def forward(self, x):
        x = F.conv2d(x, self.weight.transpose(0, 1), padding=1)
        return F.conv2d(F.conv2d(x, self.weight, groups=1), self.weight, None, 1, 0, 1, 1)


class Standardised(nn.Conv2d):
    def forward(self, x):
        weight = self.weight - self.weight.mean()
        return F.conv2d(x, weight, self.bias, self.stride, self.padding, 1, self.groups)


@pytest.mark.parametrize(
    "make",
    [
        Dense,
        lambda: Standardised(4, 4, 3),
        lambda: Standardised(4, 4, 3, groups=2),
        lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.ConvTranspose2d(4, 4, 3, groups=2)),
    ],
)
def test_a_model_with_no_depthwise_convolution_is_untouched(make):
    model = accelerate(make())
    assert is_untouched(model)
    assert {reason.partition(":")[0] for reason in reasons(model)} == {"not depthwise"}


def test_llama_is_untouched():
    model = accelerate(small_model("Llama", width=32))
    assert is_untouched(model)
    found = report(model)
    assert found.taken == found.left == found.watched == ()


@pytest.mark.parametrize("name", ["Mamba", "LFM2"])
def test_only_the_mixers_of_a_language_model_are_taken_over_and_counted(name):
    model, tokens = small_model(name, width=32), torch.arange(6)[None]
    generate = functools.partial(model.generate, tokens, max_new_tokens=3, min_new_tokens=3)
    expected = model(tokens).logits, generate()
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d)]
    assert report(accelerate(model)).taken == ()
    torch.testing.assert_close((model(tokens).logits, generate()), expected)
    assert [entry.calls for entry in report(model).taken] == [4] * len(layers)
    assert sum(type(vars(module)) is not dict for module in model.modules()) == 2 * len(layers)


def test_a_layer_that_the_model_passes_over_is_not_counted_as_taken():
    class Spare(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    model = accelerate(Spare(depthwise(), depthwise()))
    model(image())
    found = report(model)
    assert [[entry.name for entry in part] for part in (found.taken, found.watched)] == [
        ["0"],
        ["1"],
    ]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_keeps_its_fast_path():
    class Encodes(Causal):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(CHANNELS, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, x, mask):
            return self.encoder(super().forward(x).transpose(1, 2), src_key_padding_mask=mask)

    model, x = Encodes().eval(), torch.randn(2, CHANNELS, 5)
    mask = torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        expected = model(x, mask)
        assert taken(accelerate(model), x, mask) == 1
        torch.testing.assert_close(model(x, mask), expected)
    assert not expected[1, 2:].any()


def test_other_calls_in_a_watched_method_do_not_reach_python():
    class Adds(Filtered):
        def forward(self, x):
            x, frames = helper(x, self.weight), []
            sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name))
            x.add(x).relu().sum()
            sys.setprofile(None)
            return set(frames)

    assert accelerate(Adds())(image()) == {"forward"}


def doubled(function):
    return lambda *arguments, **named: 2 * function(*arguments, **named)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (F, "conv2d"),
        (nn.Conv2d, "_conv_forward"),
        (nn.Conv2d, "forward"),
        (Functional, "forward"),
        (F, "conv_transpose2d"),
        (nn.ConvTranspose2d, "forward"),
    ],
)
def test_a_patch_is_heeded_for_as_long_as_it_lasts(owner, name, is_first):
    def make():
        return mixed().append(nn.ConvTranspose2d(3, 3, 2, groups=3))

    stock, model, x = make(), make(), image()
    if not is_first:
        for _ in range(3):
            accelerate(model)(x)
    with mock.patch.object(owner, name, doubled(getattr(owner, name))):
        patched = stock(x)
        torch.testing.assert_close((accelerate(model) if is_first else model)(x), patched)
    assert not torch.allclose(stock(x), patched)
    for each in (model, accelerate(make())):
        torch.testing.assert_close(each(x), stock(x))
    assert taken(each, x) == 4


def test_a_patch_that_is_no_function_is_called_as_in_stock():
    model = accelerate(depthwise())
    with mock.patch.object(nn.Conv2d, "_conv_forward", return_value=7) as patch:
        assert model(image()) == 7
    assert len(patch.call_args.args) == 3


def block():
    torch.manual_seed(0)
    return nn.Sequential(depthwise(), nn.BatchNorm2d(CHANNELS), nn.ReLU()).eval()


def quantization_aware(model):
    model.train().qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


TOOLS = {
    "prepare_qat": quantization_aware,
    "prepare_fx": lambda m: prepare_fx(m, quantization.get_default_qconfig_mapping(), (image(),)),
    "fuse": fuse,
    "fuse_modules": lambda model: quantization.fuse_modules(model, [["0", "1", "2"]]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_that_matches_exact_types(tool):
    expected, found = TOOLS[tool](block()), TOOLS[tool](accelerate(block()))
    assert repr(found) == repr(expected) != repr(block())
    torch.testing.assert_close(found(image()), expected(image()))


def test_a_module_looks_as_it_did():
    for stock, module in zip(mixed(), accelerate(mixed()), strict=True):
        assert type(module) is type(stock)
        assert list(vars(module)) == list(vars(stock))
        assert inspect.signature(module.forward) == inspect.signature(stock.forward)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Operations, Functions])
@pytest.mark.parametrize("make", [mixed, other_forms])
def test_a_mode_sees_what_it_sees_in_stock(make, kind):
    seen = []
    for model in (make(), accelerate(make())):
        x, mode = image(), kind()
        mode.seen = []
        for _ in range(3):
            model(x)
        with mode:
            model(x).sum().backward()
        seen.append(mode.seen)
    assert seen[0] == seen[1]


def keep_forward(module):
    """As the hooks of Hugging Face Accelerate do."""
    module._old_forward = module.forward
    module.forward = functools.partial(call_old_forward, module)
    return module


def call_old_forward(module, x):
    return module._old_forward(x)


@pytest.mark.parametrize("make", [Functional, depthwise])
@pytest.mark.parametrize("steps", ["ak", "ka", "aka"])
def test_a_forward_that_is_kept_on_the_instance(make, steps):
    model = make()
    expected = model(image())
    for step in steps:
        {"a": accelerate, "k": keep_forward}[step](model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert taken(each, image()) == 1
        assert taken(restore(each), image()) == 0
        assert torch.equal(each(image()), expected)
        assert b"polykern" not in pickle.dumps(each)
