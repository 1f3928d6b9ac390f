"""The first stage of `polykern compare`: from decoded photos to a normalised batch."""

from __future__ import annotations

import itertools

import timm
import torch

from polykern.cli.subjects import Subject

Outcome = dict[str, float]


def run(subject: Subject) -> tuple[Outcome | None, list[torch.Tensor]]:
    photos = itertools.islice(itertools.cycle(subject.photos), subject.batch_size)
    transform = timm.data.create_transform(**subject.data_config)
    return None, [torch.stack([transform(p.image) for p in photos]).to(subject.request.device)]
