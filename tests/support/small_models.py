"""Models for the command line, as MODULE:NAME. They compile in a fraction of a second."""

import torch
from timm.models import _efficientnet_blocks as blocks
from torch import nn


def mobile():
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 4),
        nn.Conv2d(8, 8, 3, groups=8, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(8, 5),
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        y = self.layer(x)
        return {"frames": y, "best": y.argmax(1), "pooled": [y.sum(2)]}


class Flattener(nn.Module):
    """It works only in NCHW."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 2, 8, 8)

    def forward(self, x):
        return self.layer(x).view(len(x), -1)


def gated():
    """A stem, gates, a stride, drop path and both sizes of filter."""
    torch.manual_seed(0)
    options = {"exp_ratio": 2, "se_layer": blocks.SqueezeExcite, "act_layer": nn.SiLU}
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        blocks.InvertedResidual(16, 16, drop_path_rate=0.3, **options),
        blocks.InvertedResidual(16, 24, 5, stride=2, **options),
    )
