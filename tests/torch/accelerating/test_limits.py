"""`accelerate` under faults, threads and checkpoints, and what it leaves to PyTorch."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykern as pk
from polykern.runtime import backend, frontend, hooks
from polykern.torch import accelerate, report, restore
from tests.support.accelerate_checks import SAME, helper, is_watched, reasons
from tests.support.accelerated_models import (
    CHANNELS,
    Causal,
    Filtered,
    depthwise,
    image,
    mixed,
    taken,
)

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: helper(x[:, :3], self.weight),
        lambda self, x: helper(x[0, 0], self.weight),
        lambda self, x: helper(x.bfloat16(), self.weight),
        lambda self, x: helper(x.double(), self.weight),
        lambda self, x: helper(x[:, :, :0], self.weight),
        lambda self, x: helper(x, self.weight[:3]),
        lambda self, x: F.conv2d(x[:, :, :2], self.weight, groups=CHANNELS),
        lambda self, x: F.conv2d(x, self.weight, stride=0, **SAME),
        lambda self, x: F.conv2d(x, self.weight, None, 2, "same", 1, CHANNELS),
        lambda self, x: F.conv2d(x, self.weight, None, 1, "causal", 1, CHANNELS),
    ],
)
def test_a_faulty_call_raises_what_pytorch_raises(forward):
    model = type("Faulty", (Filtered,), {"forward": forward})()
    with pytest.raises(RuntimeError) as stock:
        model(image())
    with pytest.raises(RuntimeError) as accelerated:
        accelerate(model)(image())
    assert str(accelerated.value) == str(stock.value)
    assert not is_watched()


def test_an_interrupt_ends_the_watch():
    class Interrupted(Filtered):
        def forward(self, x):
            helper(x, self.weight)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        accelerate(Interrupted())(image())
    assert not is_watched()


def test_threads_are_watched_separately():
    inside = threading.Barrier(3, timeout=60)

    class Waits(Filtered):
        def forward(self, x):
            inside.wait()
            inside.wait()
            return helper(x, self.weight)

    model = accelerate(Waits())
    with ThreadPoolExecutor(2) as pool:
        counts = [pool.submit(taken, model, image()) for _ in range(2)]
        inside.wait()
        bystander = taken(helper, image(), model.weight)
        inside.wait()
    assert (bystander, [count.result() for count in counts]) == (0, [1, 1])


class Checkpointed(Filtered):
    def __init__(self, reentrant):
        super().__init__()
        self.body = mixed()[:3]
        self.run = functools.partial(checkpoint, use_reentrant=reentrant)

    def blur(self, x):
        return helper(x, self.weight).tanh()

    def forward(self, x):
        x = self.run(self.blur, self.run(self.body, x))
        return self.run(lambda y: helper(y, self.weight).tanh(), x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_is_recomputed_on_the_same_path(reentrant, autocast, device):
    model = Checkpointed(reentrant).to(device)

    def step():
        x, choices = image(device=device).requires_grad_(), []
        with hooks.observe_calls(choices.append):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                y = model(x)
            y.sum().backward()
        return x.grad, sum(choice.operator == "depthwise_conv" for choice in choices)

    expected = step()[0]
    accelerate(model)
    gradient, calls = step()
    assert calls == 2 * 4
    assert (gradient - expected).norm() <= (0.1 if autocast else 1e-4) * expected.norm()
    assert "checkpointed function" in reasons(model)[0]


# What is left to PyTorch.


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (lambda item: item.to("meta"), "polykern has no kernels for meta"),
        (lambda item: item.to(torch.complex64), "polykern has no kernels for complex64"),
        (
            lambda item: item.as_subclass(Tagged) if torch.is_tensor(item) else item,
            "Tagged is not a plain tensor",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_other_tensors_are_left(convert, reason):
    model, x = convert(mixed()[:3]), convert(image())
    expected = model(x)
    assert taken(accelerate(model), x) == 0
    assert reasons(model) == [reason] * 3
    assert type(model(x)) is type(expected)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(("kind", "hip", "name"), [("cuda", "7.0", "ROCm"), ("mps", None, "mps")])
def test_other_devices_are_left(kind, hip, name, monkeypatch):
    model = accelerate(depthwise())
    expected = restore(copy.deepcopy(model))(image())
    monkeypatch.setattr(torch.version, "hip", hip)
    pretence = {"is_cpu": False, "is_cuda": kind == "cuda", "device": torch.device(kind)}
    x = image()
    for attribute, value in pretence.items():
        monkeypatch.setattr(torch.Tensor, attribute, value, raising=False)
    before = reasons(model)
    y = model(x)
    monkeypatch.undo()
    assert before == reasons(model) == [f"polykern has no kernels for {name}"]
    assert torch.equal(y, expected)


class ConvolvesInCall(Filtered):
    def __call__(self, x):
        return helper(x, self.weight)


class CallsAten(Filtered):
    def forward(self, x):
        return torch.convolution(x, self.weight, None, [1], [0], [1], False, [0], CHANNELS)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (ConvolvesInCall, "use forward"),
        (CallsAten, "beneath conv2d"),
    ],
)
def test_code_that_cannot_be_taken_over_is_left(make, reason):
    model = accelerate(make())
    assert taken(model, image()) == 0
    assert [reason in given for given in reasons(model)] == [True]


def test_a_missing_driver_warns_and_is_left(monkeypatch):
    def refuse(*_):
        raise pk.DeviceError("install the driver")

    frontend.forget_calls()
    monkeypatch.setattr(backend, "get", refuse)
    layer = depthwise()
    expected = layer(image())
    with pytest.warns(RuntimeWarning, match="to PyTorch: install the driver"):
        assert torch.equal(accelerate(layer)(image()), expected)
    assert reasons(layer) == ["install the driver"]


def test_the_report():
    others = [
        kind(CHANNELS, CHANNELS, 3, groups=CHANNELS)
        for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d)
    ]
    model = nn.ModuleDict({"net": mixed(), "others": nn.ModuleList([*others, Causal()])})
    assert reasons(model)[:3] == ["accelerate has not been called on it"] * 3

    before = report(accelerate(model))
    assert [entry.name for entry in before.taken] == [
        "net.0",
        "net.2",
        *(f"others.{n}" for n in range(3)),
    ]
    assert [entry.name for entry in before.watched] == ["net.1", "others.3"]
    model["net"](image())
    assert str(report(model)).splitlines() == [
        "Taken by polykern: 6",
        "  net.0 (Conv2d, 1 call)",
        "  net.1 (Functional, 1 call)",
        "  net.2 (PadsItself, 1 call)",
        "  others.0 (Conv1d)",
        "  others.1 (Conv3d)",
        "  others.2 (ConvTranspose2d)",
        "Watched, to be taken if they make depthwise calls: 1",
        "  others.3 (Causal)",
        "Left to PyTorch: 1",
        "  not depthwise: it is dense (net.3)",
        "Calls traced by torch.jit, or for ONNX, are left to PyTorch.",
    ]
