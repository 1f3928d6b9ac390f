"""Checks that the tests of `accelerate` share."""

import torch
import torch.nn.functional as F

from polykern.torch import accelerate, report
from tests.support.accelerated_models import (
    CHANNELS,
    taken,
)

SAME = {"padding": 1, "groups": CHANNELS}


def results(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    dy = torch.linspace(-1, 1, y.numel()).view(y.shape).to(y)
    return y, torch.autograd.grad(y, [x, *model.parameters()], dy)


def assert_taken_and_right(model, x, calls=1):
    expected = results(model, x)
    assert accelerate(model) is model
    assert taken(model, x) == calls
    torch.testing.assert_close(results(model, x), expected, rtol=1e-4, atol=1e-4)


def reasons(model):
    return [entry.reason for entry in report(model).left]


def is_watched():
    key = torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode")
    return torch._C._dispatch_tls_is_dispatch_key_included(key)


def helper(x, weight):
    return F.conv2d(x, weight, **SAME)
