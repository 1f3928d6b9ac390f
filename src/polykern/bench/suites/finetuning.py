"""Training from decoded photos in host memory: timm's loader and model beside polykern's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torch.utils.data import DataLoader, Dataset

from polykern.bench import augmentation
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.runtime.threads import available_cores
from polykern.transforms import Augment, collate

_PHOTOS, _CLASSES = 256, 10
_MOST_WORKERS = 12
_WARM_UP_STEPS = 4
_PREFETCHED = 2
"""A DataLoader's default, for each worker."""


class _Photos(Dataset[Any]):
    def __init__(self, photos: list[Any], length: int, transform: Any = None) -> None:
        self._photos, self._length, self._transform = photos, length, transform

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        photo = self._photos[index % len(self._photos)]
        return self._transform(photo) if self._transform else photo, index % _CLASSES


def _trainer(name: str, device: str, *, compiled: bool) -> Callable[[Any, Any], torch.Tensor]:
    """A step of examples/finetune.py."""
    torch.manual_seed(0)
    model: Any = timm.create_model(name, num_classes=_CLASSES)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    run = torch.compile(model, backend="polykern", mode="reduce-overhead") if compiled else model

    def step(x: Any, labels: Any) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(run(x), labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _rate(loader: DataLoader[Any], step: Callable[[Any, Any], Any], skipped: int) -> float:
    """Photos a second, from when the batches of the warm-up are used up until the workers stop."""
    last, marks = len(loader) - 1 - _PREFETCHED * loader.num_workers, []
    for number, (photos, labels) in enumerate(loader):
        result = step(photos, labels)
        if number in (skipped, last):
            if not result.isfinite().all():
                raise WrongResultError("a step of training gave a result that is not finite")
            marks.append(time.perf_counter())
    return (last - skipped) * len(labels) / (marks[1] - marks[0])


def run(settings: Settings) -> Iterator[Table]:
    device, on_gpu = settings.device, settings.device == "cuda"
    workers = 0 if settings.quick else min(available_cores() - 1, _MOST_WORKERS)
    size = (settings.batch_sizes or (2 if settings.quick else 128 if on_gpu else 8,))[0]
    skipped = 1 if settings.quick else _WARM_UP_STEPS + _PREFETCHED * workers
    timed = 1 if settings.quick else 4 * max(workers, 2)
    length = size * (skipped + 1 + timed + _PREFETCHED * workers)
    photos = augmentation.photos(2 if settings.quick else _PHOTOS)
    precision = "bfloat16" if on_gpu else "float32"
    table = Table(f"Fine-tuning from decoded photos, batch {size}, {precision}, {workers} workers")
    for name in settings.models or ("test_efficientnet" if settings.quick else "efficientnet_b0",):
        settings.progress(name)
        config = resolve_model_data_config(timm.create_model(name))
        augment = Augment.from_timm(config, dtype=precision, channels_last=True)
        options: dict[str, Any] = {"num_workers": workers, "pin_memory": on_gpu}
        transform = create_transform(**config, is_training=True)
        stock = DataLoader(_Photos(photos, length, transform), size, **options)
        ours = DataLoader(_Photos(photos, length), size, collate_fn=collate, **options)

        def moved(x: Any) -> Any:
            return x.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)

        def augmented(packed: Any, augment: Augment = augment) -> Any:
            return augment(packed.to(device, non_blocking=True))

        rates: dict[str, dict[str, float]] = {"loading alone": {}, f"training {name}": {}}
        for side, loader, prepare in ("stock", stock, moved), ("polykern", ours, augmented):
            train = _trainer(name, device, compiled=loader is ours)
            steps = (lambda x, _, f=prepare: f(x)), (lambda x, y, f=prepare, g=train: g(f(x), y))
            for found, step in zip(rates.values(), steps, strict=True):
                found[side] = _rate(loader, step, skipped)
        for work, found in rates.items():
            row = {f"{side} photos/s": rate for side, rate in found.items()}
            table.rows.append({"work": work, **row, "speed-up": found["polykern"] / found["stock"]})
    table.notes.append(
        "Stock is timm's training transform in the workers, and the eager model in channels-last "
        "order. polykern is collate, Augment and the compiled model, as in examples/finetune.py. "
        "A step includes AdamW."
    )
    yield table
