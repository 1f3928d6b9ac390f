"""Copies and pickles of accelerated models."""

import copy
import gc
import io
import pickle
import pickletools
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import polykern.torch
from polykern.torch import accelerate, report, restore, unpickle_module
from tests.support import accelerated_models, paths
from tests.support.accelerated_models import (
    Functional,
    PadsItself,
    depthwise,
    image,
    mixed,
    other_forms,
    taken,
)

TESTS = paths.ROOT / "tests"


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "pickle 1": lambda model: pickle.loads(pickle.dumps(model, protocol=1)),
    "torch.save": saved_and_loaded,
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_accelerated_and_trains_its_own_weights(copier):
    model, stock = accelerate(mixed()), mixed()
    twin = COPIERS[copier](model)
    assert taken(twin, image()) == 3
    for trained in (twin, stock):
        trained(image()).square().mean().backward()
        torch.optim.SGD(trained.parameters(), lr=0.1).step()
    torch.testing.assert_close(twin.state_dict(), stock.state_dict())
    torch.testing.assert_close(model.state_dict(), mixed().state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert list(map(type, restore(twin))) == list(map(type, stock))
    assert taken(model, image()) == 3


class Rebuilt(Functional):
    def __reduce__(self):
        return type(self), (), {"_parameters": self._parameters}


class HooksItself(Functional):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(self.double_output)

    def double_output(self, module, arguments, output):
        return 2 * self.forward(*arguments)


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(("make", "calls"), [(Rebuilt, 1), (HooksItself, 2)])
def test_a_class_with_its_own_recipe_or_a_cycle(copier, make, calls):
    model = accelerate(make())
    twin = COPIERS[copier](model)
    assert taken(twin, image()) == calls
    assert torch.equal(twin(image()), model(image()))


def sharing(module):
    twin = object.__new__(type(module))
    twin.__dict__ = module.__dict__
    return twin


def from_attributes(collect):
    def copier(module):
        twin = object.__new__(type(module))
        vars(twin).update(collect(vars(module)))
        return twin

    return copier


@pytest.mark.parametrize("make", [Functional, depthwise])
@pytest.mark.parametrize(
    "copier",
    [
        copy.copy,
        sharing,
        lambda module: module._replicate_for_data_parallel(),
        *map(from_attributes, [lambda d: d, dict.copy, copy.copy, copy.deepcopy]),
        from_attributes(lambda d: {name: value for name, value in d.items()}),
    ],
)
def test_no_kind_of_copy_uses_the_original_s_weights_or_settings(copier, make):
    found = []
    for original in (make(), accelerate(make())):
        twin = copier(original)
        twin._parameters = {"weight": torch.ones(4, 1, 3, 3), "bias": None}
        twin.stride = (2, 2)
        found.append(twin(image()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_method_or_a_dictionary_may_outlive_its_module(in_a_cycle):
    model = accelerate(Functional())
    model.cycle = [model] * in_a_cycle
    expected, forward, weight = model(image()).detach(), model.forward, weakref.ref(model.weight)
    del model
    gc.collect(0 if not in_a_cycle else 2)
    torch.testing.assert_close(forward(image()), expected)
    del forward
    assert in_a_cycle or weight() is None
    assert sharing(accelerate(Functional()))(image()).shape == expected.shape


def test_shared_modules_stay_shared_and_lazy_ones_lazy():
    layer = nn.LazyConv2d(4, 3, groups=4)
    twin = copy.deepcopy(accelerate(nn.Sequential(layer, layer)))
    assert twin[0] is twin[1]
    assert taken(twin, image()) == 2
    assert taken(saved_and_loaded(twin), image()) == 2


def test_a_fresh_process_needs_no_import_of_polykern(tmp_path):
    model = accelerate(mixed())
    torch.save((model, image(), model(image()).detach()), tmp_path / "model.pt")
    script = (
        "import sys, torch\n"
        "model, x, y = torch.load(sys.argv[1], weights_only=False)\n"
        "assert torch.equal(model(x), y)\n"
        "print([e.calls for e in sys.modules['polykern.torch'].report(model).taken])"
    )
    source = Path(polykern.__file__).parents[1]
    script = f"import sys; sys.path[:0] = {[str(paths.ROOT), str(source)]}\n{script}"
    command = [sys.executable, "-c", script, tmp_path / "model.pt"]
    assert subprocess.check_output(command, text=True).strip() == "[1, 1, 1]"


def test_a_pickle_names_one_public_function_of_polykern():
    data = pickle.dumps(accelerate(mixed()), protocol=2)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {name for name in names if "polykern" in name} == {"polykern.torch unpickle_module"}
    assert b"polykern" not in pickle.dumps(restore(accelerate(mixed())))


@pytest.fixture
def old_module_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerated_models", accelerated_models)


def test_the_stored_pickle_of_format_1(old_module_name):
    """Never write this file again: it stands for the models that users have saved."""
    model, x, y = torch.load(TESTS / "data" / "models" / "format-1.pt", weights_only=False)
    assert taken(model, x) == 3
    torch.testing.assert_close(model(x), y)
    assert list(map(type, restore(model))) == [nn.Conv2d, Functional, PadsItself, nn.Conv2d]


def test_the_stored_pickle_of_other_ranks_and_transposed_layers(old_module_name):
    """Never write this file again either."""
    path = TESTS / "data" / "models" / "format-1-other-forms.pt"
    model, x, y = torch.load(path, weights_only=False)
    assert taken(model, x) == taken(saved_and_loaded(model), x) == 5
    torch.testing.assert_close(model(x), y)
    assert list(map(type, restore(model))) == list(map(type, other_forms()))


def test_a_method_that_has_since_gone_is_ignored():
    assert taken(unpickle_module(1, ("forward", "gone"), Functional, ()), image()) == 1


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"later polykern, in format 2.*upgrade"):
        unpickle_module(2, "anything")


def test_a_report_can_be_pickled():
    found = report(accelerate(mixed()))
    assert b"accelerating" not in pickle.dumps(found)
    assert pickle.loads(pickle.dumps(found)) == found
