"""Small models for the tests of `accelerate`. Stored pickles name this module and its classes."""

import torch
import torch.nn.functional as F
from torch import nn

import polykern as pk

CHANNELS = 4
FORWARD = "depthwise_conv", "depthwise_conv_transpose"


def depthwise(**options):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, groups=CHANNELS, **{"padding": 1, **options})


def image(*batch, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(*(batch or (2,)), CHANNELS, 9, 8, generator=generator).to(device)


def taken(function, *arguments):
    """How many depthwise convolutions polykern runs for this call."""
    choices = pk.explain(function, *arguments).choices
    return sum(c.operator in FORWARD and c.planner != "copy_or_sum" for c in choices)


class Filtered(nn.Module):
    """A module with a depthwise filter, and no Conv2d."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CHANNELS, 1, 3, 3))


class Functional(Filtered):
    def forward(self, x):
        return F.conv2d(x, self.weight, padding=1, groups=x.shape[1]).tanh()


class PadsItself(nn.Conv2d):
    def __init__(self):
        super().__init__(CHANNELS, CHANNELS, 3, groups=CHANNELS)

    def forward(self, x):
        return F.conv2d(F.pad(x, [0, 2, 0, 2]), self.weight, self.bias, groups=self.groups)


def mixed():
    """Three depthwise calls, one of each kind, and a dense layer."""
    torch.manual_seed(0)
    return nn.Sequential(depthwise(), Functional(), PadsItself(), nn.Conv2d(CHANNELS, 3, 1))


class Causal(nn.Module):
    """Mamba's convolution: tokens come last, and the padding's far end is cropped."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CHANNELS, 1, 4))

    def forward(self, x):
        return F.conv1d(x, self.weight, padding=3, groups=x.shape[1])[..., : x.shape[-1]]


def other_forms():
    """Five depthwise calls on an `image`, none of them an ordinary 2-D one."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, stride=2, groups=CHANNELS),
        nn.Unflatten(2, (3, -1)),
        nn.Conv3d(CHANNELS, CHANNELS, 3, groups=CHANNELS),
        nn.Flatten(2),
        nn.Conv1d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="reflect", groups=CHANNELS),
        Causal(),
        nn.ConvTranspose1d(CHANNELS, 2 * CHANNELS, 3, groups=CHANNELS),
    )
