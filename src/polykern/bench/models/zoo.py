"""The suites' models: any of timm's, a detector and a Conformer. Each is made from a seed."""

from __future__ import annotations

from typing import Any, NamedTuple

import timm
import torch
from torch import nn

from polykern.bench.models import weights
from polykern.bench.models.networks import Task

DETECTOR, CONFORMER = "ssdlite", "conformer"

_CALIBRATION_IMAGES = 4
_SPEECH_CHANNELS, _SPEECH_LAYERS, _SPEECH_TAPS, _SPEECH_HEADS = 256, 8, 31, 4


class Workload(NamedTuple):
    """Enough for another process to make the same task."""

    model: str
    batch_size: int
    size: int
    """An image's side in pixels, or a sequence's length."""
    dtype: torch.dtype
    device: str
    threads: int
    training: bool

    def task(self) -> Task:
        torch.manual_seed(0)
        model, shape = _build(self.model, self.size)
        batch = torch.randn(self.batch_size, *shape)
        batch += torch.randn(self.batch_size, shape[0], *[1] * len(shape[1:]))
        weights.perturb(model)
        if not self.training:
            weights.calibrate(model, torch.randn(_CALIBRATION_IMAGES, *shape) * 2**0.5)
        # Whoever serves a model casts its weights once.
        return Task(model, batch, self.dtype, self.device, self.training, autocast=self.training)


def is_known(name: str) -> bool:
    return name in (DETECTOR, CONFORMER) or timm.is_model(name)


def _build(name: str, size: int) -> tuple[nn.Module, tuple[int, ...]]:
    if name == DETECTOR:
        return _Detector(), (3, size, size)
    if name == CONFORMER:
        layers = [_ConformerLayer(_SPEECH_CHANNELS) for _ in range(_SPEECH_LAYERS)]
        return nn.Sequential(*layers), (size, _SPEECH_CHANNELS)
    config = timm.get_pretrained_cfg(name)
    sized: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    model = timm.create_model(name, drop_rate=0.0, **sized)
    return model, (3, size, size)


class _Detector(nn.Module):
    """torchvision's SSDLite as far as its boxes' scores and offsets, before they are matched."""

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models.detection import ssdlite320_mobilenet_v3_large

        whole = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, images: torch.Tensor) -> Any:
        return self.head(list(self.backbone(images).values()))


class _ConformerLayer(nn.Module):
    """A speech encoder's layer, on (batch, time, channels), with no positional encoding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.SiLU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(2)
        )
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.convolution_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.convolution = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(dim=1),
            nn.Conv1d(width, width, _SPEECH_TAPS, padding=_SPEECH_TAPS // 2, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, x: torch.Tensor) -> Any:
        x = x + 0.5 * self.first(x)
        heads = self.attention_in(x).unflatten(2, (3, _SPEECH_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        x = x + self.convolution(self.convolution_norm(x).transpose(1, 2)).transpose(1, 2)
        return self.last_norm(x + 0.5 * self.second(x))
