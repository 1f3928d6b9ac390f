"""The first stage of `polykern compare`: from decoded photos to a batch on the device."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import PIL
import torch
from timm.data.transforms_factory import create_transform

from polykern.bench.models.agreement import relative_error
from polykern.bench.timing import wall_times
from polykern.cli.subjects import Subject
from polykern.transforms import Preprocess

# One level of one pixel is a thousand times as much.
TOLERANCE = 1e-6

_SECONDS = 0.3


class Outcome(NamedTuple):
    error: float
    """Of polykern's batch, relative to that of timm's own transform."""
    times: dict[str, float]


def run(subject: Subject) -> tuple[Outcome, list[torch.Tensor]]:
    """The outcome, and the batch of each side."""
    device = subject.request.device
    cycle = itertools.cycle(photo.image for photo in subject.photos)
    images = list(itertools.islice(cycle, subject.batch_size))
    stock = create_transform(**subject.data_config)
    # Pillow 13 changed the order of its two passes, and with it some pixels.
    convention = "pillow" if int(PIL.__version__.partition(".")[0]) >= 13 else "pillow12"
    fused = Preprocess.from_timm(subject.data_config, convention=convention)

    def with_pytorch() -> torch.Tensor:
        return torch.stack([stock(image) for image in images]).to(device)

    def with_polykern() -> torch.Tensor:
        moved = (torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1) for image in images)
        batch: torch.Tensor = fused(images if device == "cpu" else list(moved))
        return batch

    batches = [with_pytorch(), with_polykern()]
    # Reading a value waits for a GPU, so the host's clock will do.
    jobs = {
        "PyTorch": lambda: float(with_pytorch()[0, 0, 0, 0]),
        "polykern": lambda: float(with_polykern()[0, 0, 0, 0]),
    }
    times = wall_times(jobs, "cpu", _SECONDS)
    return Outcome(relative_error(batches[1], batches[0].double()), times), batches
