"""The tables of the images suite for training and detection: Augment, and letterbox."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL import __version__ as pillow_version
from timm.data.transforms_factory import create_transform
from torch.nn import functional
from torchvision.transforms import v2

from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.ops.images import api
from polykern.transforms import Augment, collate

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CONVENTION = "pillow" if int(pillow_version.split(".")[0]) >= 13 else "pillow12"

_JITTERS = {"timm's": (0.4, 0.4, 0.4), "with hue": (0.4, 0.4, 0.4, 0.1)}
_DRAWS_A_TURN = 16
_GREY = 114


@functools.lru_cache(2)
def photos(count: int, varied: bool = True) -> list[Image.Image]:
    """Smooth pictures of about 500x375."""
    rng = np.random.default_rng(0)
    sizes = np.array([500, 375]) + rng.integers(-40, 41, (count, 2)) * varied
    coarse = rng.integers(256, size=(count, 12, 16, 3), dtype=np.uint8)
    return [
        Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)
        for pixels, (width, height) in zip(coarse, sizes.tolist(), strict=True)
    ]


def _seeded(job: Any) -> Any:
    random.seed(0)
    torch.manual_seed(0)
    return job()


def _kornia(jitter: tuple[float, ...], batch: torch.Tensor, dtype: torch.dtype) -> timing.Job:
    steps = importlib.import_module("kornia.augmentation")
    pipeline = torch.nn.Sequential(
        steps.RandomResizedCrop((224, 224), cropping_mode="resample"),
        steps.RandomHorizontalFlip(),
        steps.ColorJitter(*jitter),
        steps.Normalize(MEAN, STD),
    )
    return lambda: pipeline(batch / 255).to(dtype)


def _augment_row(count: int, name: str, device: str) -> dict[str, Any]:
    on_gpu, jitter = device == "cuda", _JITTERS[name]
    pictures, dtype = photos(count, varied=on_gpu), torch.bfloat16 if on_gpu else torch.float32
    config = {"input_size": 224, "interpolation": "bilinear", "mean": MEAN, "std": STD}
    stock = create_transform(**config, is_training=True, color_jitter=jitter)  # type: ignore[arg-type]
    ours = Augment.from_timm(config, jitter, convention=CONVENTION, dtype=dtype)
    packed = collate(pictures).to(device)
    tensors = [image.clone() for image in packed]
    expected = _seeded(lambda: torch.stack([stock(picture) for picture in pictures[:8]]))
    for images in packed, tensors:
        if not torch.equal(_seeded(lambda x=images: ours(x))[:8].cpu(), expected.to(dtype)):
            raise WrongResultError("Augment does not have the bits of timm's transform")

    geometric = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ColorJitter(*jitter)]
    each = v2.Compose(geometric)
    finish = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    jobs: dict[str, timing.Job] = {} if on_gpu else {"timm": lambda: stock(pictures[0])}
    jobs["torchvision"] = lambda: finish(torch.stack([*map(each, tensors)])).to(dtype)
    if importlib.util.find_spec("kornia"):
        alike = torch.stack([*collate(photos(count, varied=False))]).to(device)
        jobs["Kornia"] = _kornia(jitter, alike, dtype)
    jobs["polykern"] = lambda: ours(tensors if on_gpu else pictures[0])
    if on_gpu:
        jobs["collated"] = lambda: ours(packed)
        turns = {"torchvision": (1, 1), "Kornia": (2, 3)}
        times = {
            n: timing.synchronised_time(job, *turns.get(n, (30, 3))) for n, job in jobs.items()
        }
        times["collated, one call"] = timing.synchronised_time(jobs["collated"], 1, 30)
    else:  # a race keeps the least time, which for one image would be that of the smallest box
        batches = {
            n: lambda job=job: _seeded(lambda: [job() for _ in range(_DRAWS_A_TURN)])
            for n, job in jobs.items()
        }
        times = {n: taken / _DRAWS_A_TURN for n, taken in timing.race(batches, 0.5).items()}
    peers = [peer for peer in times if not peer.startswith(("polykern", "collated"))]
    return {
        "images": count,
        "jitter": name,
        "floor us": timing.memory_floor(
            packed.data.nbytes // 2 + count * expected[0].nbytes, device
        ),
        **{f"{n} us": taken for n, taken in times.items()},
        **{f"{peer} speed-up": times[peer] / times["polykern"] for peer in peers},
    }


def augment_table(settings: Settings) -> Table:
    on_gpu = settings.device == "cuda"
    how = "bfloat16, host clock, synchronised" if on_gpu else "float32, one thread"
    table = Table(f"Augment: about 500x375 to 224x224 with new boxes, flips and jitter, {how}")
    for name in [*_JITTERS][: 1 if settings.quick else None]:
        settings.progress(f"Augment, jitter {name}")
        count = 256 if on_gpu and not settings.quick else 1
        table.rows.append(_augment_row(count, name, settings.device))
    table.notes.append(
        "The times include the draws. torchvision is its v2 transforms on uint8 tensors. Kornia, "
        "where it is installed, is given a batch of one size, and does not antialias."
    )
    if on_gpu:
        table.notes.append(
            "polykern is given a list of tensors. Calls are queued, as in a training loop, except "
            "that one call starts on an idle GPU and is waited for."
        )
    return table


def _margins(frames: Any, stride: int | None) -> tuple[int, int, int]:
    """For frames that are wider than tall: the resized height, and the rows above and below."""
    height = round(frames.shape[1] * 640 / frames.shape[2])
    spare = (640 - height) % (stride or 640)
    return height, spare // 2, spare - spare // 2


def _with_opencv(frames: Any, stride: int | None) -> torch.Tensor:
    """The steps of ultralytics' predictor."""
    cv2, (height, above, below) = importlib.import_module("cv2"), _margins(frames, stride)
    cv2.setNumThreads(1)
    boxed = [
        cv2.copyMakeBorder(cv2.resize(x, (640, height)), above, below, 0, 0, 0, value=[_GREY] * 3)
        for x in frames
    ]
    planes = np.ascontiguousarray(np.stack(boxed).transpose(0, 3, 1, 2))
    return torch.from_numpy(planes).float().div_(255)


def _with_pytorch(frames: torch.Tensor, stride: int | None) -> torch.Tensor:
    height, above, below = _margins(frames, stride)
    planes = frames.permute(0, 3, 1, 2)
    planes = planes.float() if frames.is_cuda else planes  # only the CPU has a uint8 kernel
    resized = functional.interpolate(planes, (height, 640), mode="bilinear")
    boxed = functional.pad(resized, (0, 0, above, below), value=_GREY)
    return boxed.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def _letterbox_row(
    shape: tuple[int, int, int], stride: int | None, listed: bool, device: str
) -> dict[str, Any]:
    frames = torch.randint(256, (*shape, 3), dtype=torch.uint8, device=device)
    given: Any = (
        [x.clone() for x in frames] if listed else frames if frames.is_cuda else frames.numpy()
    )
    jobs: dict[str, timing.Job] = {
        "PyTorch": lambda: _with_pytorch(torch.stack(given) if listed else frames, stride)
    }
    if not frames.is_cuda and importlib.util.find_spec("cv2"):
        jobs["OpenCV"] = lambda: _with_opencv(given, stride)
    jobs["polykern"] = lambda: api.letterbox(given, 640, stride=stride)[0]
    ours = torch.as_tensor(jobs["polykern"]())
    for name, job in jobs.items():
        if (torch.as_tensor(job()) - ours).abs().max() > 1.01 / 255:
            raise WrongResultError(f"letterbox and {name} disagree")
    times = timing.synchronised_race(jobs) if frames.is_cuda else timing.race(jobs, rounds=15)
    read = min(2 * _margins(frames, stride)[0] / shape[1], 1) * frames.nbytes
    form = f", stride {stride}" * bool(stride) + ", list" * listed
    return {
        "frames": f"{shape[0]} of {shape[2]}x{shape[1]}{form}",
        "floor us": timing.memory_floor(int(read) + ours.nbytes, device),
        **{f"{name} us": taken for name, taken in times.items()},
        **{f"{n} speed-up": t / times["polykern"] for n, t in times.items() if n != "polykern"},
    }


def letterbox_table(settings: Settings) -> Table:
    on_gpu = settings.device == "cuda"
    clock = "host clock, synchronised" if on_gpu else "one thread"
    table, count = Table(f"letterbox: uint8 to 640x640 float32, {clock}"), 32 if on_gpu else 1
    video, photo = (count, 1080, 1920), (count, 375, 500)
    rows = [(video, None, False), (video, 32, False), (photo, None, False)]
    rows += [(video, None, True)] * on_gpu
    for shape, stride, listed in [((1, 90, 160), 32, False)] if settings.quick else rows:
        settings.progress(f"letterbox {shape}")
        table.rows.append(_letterbox_row(shape, stride, listed, settings.device))
    if not on_gpu:
        table.notes.append("OpenCV does what ultralytics does, with its transpose and its scaling.")
    return table
