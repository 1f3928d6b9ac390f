"""What `accelerate` takes, and what it must not disturb."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import conv2d as renamed
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchvision.transforms import GaussianBlur

from polykern.torch import accelerate, report, restore
from tests.support.accelerate_checks import (
    SAME,
    assert_taken_and_right,
    helper,
    is_watched,
    reasons,
    results,
)
from tests.support.accelerated_models import (
    CHANNELS,
    Filtered,
    Functional,
    PadsItself,
    depthwise,
    image,
    mixed,
    taken,
)

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "stride": (2, 1), "padding": (0, 2)},
        {"padding": "valid", "stride": 2},
        {"padding": "same", "kernel_size": (4, 2), "dilation": (1, 3)},
        {"padding": "same", "kernel_size": 4, "padding_mode": "circular"},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "replicate"},
        {"out_channels": 3 * CHANNELS},
    ],
    ids=str,
)
def test_a_bare_layer(options, device):
    options = {"out_channels": CHANNELS, "kernel_size": 3, **options}
    layer = nn.Conv2d(CHANNELS, groups=CHANNELS, **options).to(device)
    assert_taken_and_right(layer, image(device=device))


@pytest.mark.parametrize("make", [depthwise, PadsItself])
def test_an_unbatched_image(make, device):
    assert_taken_and_right(make().to(device), image(device=device)[0])


def test_an_empty_batch():
    assert accelerate(depthwise())(image(0)).shape == (0, CHANNELS, 9, 8)


def test_one_channel_is_taken_unless_it_fans_out():
    model = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 8, 3))
    assert_taken_and_right(model, image()[:, :1])
    assert reasons(model) == ["not depthwise: it is dense"]


def test_autocast(device):
    model, x = mixed().to(device), image(device=device)
    exact = results(model, x)[0]
    with torch.autocast(device, torch.bfloat16):
        assert taken(accelerate(model), x) == 3
        y, gradients = results(model, x)
    assert y.dtype is torch.bfloat16
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    torch.testing.assert_close(y.float(), exact, rtol=0, atol=0.03)


@pytest.mark.parametrize("make", [depthwise, Functional, lambda: depthwise().requires_grad_(False)])
def test_autocast_keeps_no_more_for_the_backward_pass_than_stock(make, device):
    model, x = make().to(device), image(device=device).requires_grad_()

    def bytes_kept():
        kept = []
        with torch.autocast(device, torch.bfloat16):
            for grad in (False, False, True, True):  # a call that repeats takes a shorter path
                hooks = torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None)
                with torch.set_grad_enabled(grad), hooks:
                    model(x)
        return [tensor.nbytes for tensor in kept if tensor.shape == x.shape]

    stock = bytes_kept()
    accelerate(model)
    assert stock and bytes_kept() == stock


def test_second_derivatives():
    x = image(1)[..., :4, :3].double().requires_grad_()
    assert torch.autograd.gradgradcheck(accelerate(Functional().double()), x, fast_mode=True)


# Ways for a module to come by conv2d.


def imports_locally(self, x):
    from torch.nn.functional import conv2d

    return conv2d(x, self.weight, **SAME)


def with_a_default(self, x, convolve=F.conv2d):
    return convolve(x, self.weight, **SAME)


def with_a_closure(convolve):
    return lambda self, x: convolve(x, self.weight, **SAME)


class Strategy:
    __slots__ = ("convolve",)

    def __init__(self):
        self.convolve = functools.partial(F.conv2d, **SAME)

    def __call__(self, x, weight):
        return self.convolve(x, weight)


class Static:
    @staticmethod
    def convolve(x, weight):
        return helper(x, weight)


HELPERS = types.ModuleType("helpers")
HELPERS.blur = helper
BY_RANK = {4: F.conv2d}
FORWARDS = {
    "torch.conv2d": lambda self, x: torch.conv2d(x, self.weight, None, 1, 1, 1, CHANNELS),
    "in full": lambda self, x: torch.nn.functional.conv2d(x, self.weight, **SAME),
    "aten": lambda self, x: torch.ops.aten.conv2d(x, self.weight, None, [1], [1], [1], CHANNELS),
    "renamed": lambda self, x: renamed(x, self.weight, **SAME),
    "keywords": lambda self, x: F.conv2d(weight=self.weight, input=x, **SAME),
    "lists of one": lambda self, x: F.conv2d(x, self.weight, None, [1], (1,), [1], CHANNELS),
    "helper": lambda self, x: HELPERS.blur(x, self.weight),
    "static method": lambda self, x: Static.convolve(x, self.weight),
    "table": lambda self, x: BY_RANK[x.dim()](x, self.weight, **SAME),
    "built name": lambda self, x: getattr(F, f"conv{x.dim() - 2}d")(x, self.weight, **SAME),
    "attribute": lambda self, x: self.function(x, self.weight, **SAME),
    "attribute by name": lambda self, x: getattr(self, self.choice)(x, self.weight, **SAME),
    "callable object": lambda self, x: self.strategy(x, self.weight),
    "comprehension": lambda self, x: torch.cat([helper(part, self.weight) for part in [x]]),
    "local import": imports_locally,
    "default": with_a_default,
    "closure": with_a_closure(F.conv2d),
    "decorated": torch.enable_grad()(lambda self, x: helper(x, self.weight)),
}


@pytest.mark.parametrize("style", FORWARDS)
def test_a_functional_call_in_any_style(style):
    model = type("Styled", (Filtered,), {"forward": FORWARDS[style]})()
    model.function, model.choice, model.strategy = F.conv2d, "function", Strategy()
    assert_taken_and_right(model, image())


class Inherits(Functional):
    def forward(self, x):
        return super().forward(x) + 1


class SuperOfType(Functional):
    def forward(self, x):
        return super(type(self), self).forward(x)


class PadsThenDelegates(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0, 1, 0)))


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class BlursThenMixes(nn.Conv2d):
    def forward(self, x):
        return super().forward(helper(x, x.new_ones(CHANNELS, 1, 3, 3)))


@pytest.mark.parametrize(
    "make",
    [
        Inherits,
        SuperOfType,
        lambda: PadsThenDelegates(CHANNELS, CHANNELS, 3, **SAME),
        lambda: Standardised(CHANNELS, CHANNELS, 3, **SAME),
        lambda: BlursThenMixes(CHANNELS, 2, 1),
        lambda: GaussianBlur(3, 1.0),
    ],
)
def test_subclasses_and_other_libraries(make):
    assert_taken_and_right(make(), image())


def test_a_forward_set_on_the_instance():
    model = Filtered()
    model.forward = types.MethodType(FORWARDS["helper"], model)
    assert_taken_and_right(model, image())


def test_a_branch_that_is_not_run_at_first():
    class Late(Filtered):
        def forward(self, x, blur):
            return self.encode(x) if blur else x

        def encode(self, x):
            return helper(x, self.weight)

    model = accelerate(Late())
    assert [taken(model, image(), blur) for blur in (False, False, True)] == [0, 0, 1]
    assert taken(model.encode, image()) == taken(model.forward, image(), True) == 1


def test_watch_covers_a_function_that_is_passed_in():
    class Given(Filtered):
        def forward(self, x, convolve):
            return convolve(x, self.weight, **SAME)

    model = Given()
    assert taken(accelerate(model, watch=[model]), image(), F.conv2d) == 1
    with pytest.raises(ValueError, match="watch must hold modules of the model"):
        accelerate(model, watch=[Given()])


def test_code_that_cannot_convolve_is_not_watched():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv2d, self.blur = depthwise(), Functional()

        def forward(self, x):
            x = F.relu(self.blur(self.conv2d(x)))
            return is_watched()

    model = accelerate(Block())
    assert model(image()) is False
    assert taken(model, image()) == 2


def test_an_import_that_has_not_happened_yet(tmp_path, monkeypatch):
    class Deferred(Filtered):
        def forward(self, x):
            return self.blur(x)

        def blur(self, x):
            from deferred_filters import blur

            return blur(x, self.weight, **SAME)

    (tmp_path / "deferred_filters.py").write_text("from torch import conv2d as blur")
    monkeypatch.syspath_prepend(tmp_path)
    assert taken(accelerate(Deferred()), image()) == 1


def test_a_watched_parent_does_not_take_the_credit():
    class Parent(Filtered):
        def __init__(self):
            super().__init__()
            self.child = mixed()

        def forward(self, x):
            return self.child(helper(x, self.weight))

    model = Parent()
    assert_taken_and_right(model, image(), calls=4)
    calls = {entry.name: entry.calls for entry in report(model).taken}
    assert calls == {"": 2, "child.0": 2, "child.1": 2, "child.2": 2}


# Layers that change their own class.


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm(normalise):
    assert_taken_and_right(normalise(depthwise()), image())
    assert taken(normalise(accelerate(depthwise())), image()) == 1


@pytest.mark.parametrize("first", [True, False])
def test_parametrizations_come_and_go(first):
    layer = accelerate(depthwise()) if first else depthwise()
    parametrizations.weight_norm(layer)
    twin, expected = copy.deepcopy(layer), layer(image())
    accelerate(layer)
    assert taken(twin, image()) == first
    assert taken(restore(copy.deepcopy(layer)), image()) == 0
    torch.testing.assert_close(twin(image()), expected)
    parametrize.remove_parametrizations(layer, "weight")
    assert taken(layer, image()) == 1
    assert type(restore(layer)) is nn.Conv2d
    torch.testing.assert_close(layer(image()), expected)


def test_lazy_layers():
    model = nn.Sequential(nn.LazyConv2d(8, 3, groups=CHANNELS), nn.LazyConv2d(8, 1, groups=2))
    assert [taken(accelerate(model), image()), taken(model, image())] == [1, 1]
    assert reasons(model) == ["not depthwise: a group has several input channels"]
    y = model(image())
    assert [type(layer) for layer in restore(model)] == [nn.Conv2d, nn.Conv2d]
    torch.testing.assert_close(y, model(image()))


# What stays as it was.


def test_state_parameters_and_hooks_are_unchanged():
    model, seen = mixed(), []
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: seen.append("before"))
        layer.register_forward_hook(lambda *_: seen.append("after"))
        layer.register_full_backward_hook(lambda *_: seen.append("backward"))

    def snapshot():
        seen.clear()
        results(model, image())
        attributes = [
            {name: len(v) if isinstance(v, dict) else v for name, v in vars(module).items()}
            for module in model.modules()
        ]
        tensors = {name: id(value) for name, value in model.state_dict(keep_vars=True).items()}
        return repr(model), tensors, list(map(id, model.modules())), attributes, list(seen)

    before, classes = snapshot(), list(map(type, model))
    accelerate(model)
    assert snapshot() == before
    assert list(map(type, model)) == classes
    assert restore(model) is model
    assert snapshot() == before
    assert list(map(type, model)) == classes
    assert taken(model, image()) == 0


def test_other_models_are_untouched():
    accelerate(mixed())(image())
    assert taken(mixed(), image()) == 0


def test_shared_modules_and_accelerating_twice():
    layer, blur = depthwise(), Functional()
    model = nn.Sequential(layer, blur, layer, blur)
    assert_taken_and_right(model, image(), calls=4)
    model.append(depthwise())
    assert taken(accelerate(model), image()) == 5
    assert list(map(type, restore(model)))[:2] == [nn.Conv2d, Functional]


def test_a_replica_uses_its_own_weights():
    replica = accelerate(depthwise(bias=False))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(CHANNELS, 1, 3, 3), None
    assert taken(replica, image()) == 1
    assert not replica(image()).any()


def test_a_deleted_model_is_freed_at_once():
    model = accelerate(mixed())
    model(image())
    gc.collect()
    model(image())
    weights = [weakref.ref(layer.weight) for layer in model]
    del model
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("function", [accelerate, restore, report])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: model must be .* got OrderedDict"):
        function(mixed().state_dict())
