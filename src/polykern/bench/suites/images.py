"""preprocess beside torchvision, Pillow and OpenCV, and the other operators beside PyTorch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as vision

from polykern.bench import augmentation, timing
from polykern.bench.augmentation import CONVENTION, MEAN, STD
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.ops.images import api

SIZE = (224, 224)

_LEVEL = 1 / 255 / min(STD)
_BOX_SETS = 64


class Workload(NamedTuple):
    images: int
    height: int
    width: int
    method: str = "bilinear"
    boxes: bool = False
    """Whether the images come as a list, with new boxes and flips at every call."""
    pillow: bool = False
    """Whether polykern is given Pillow images."""

    def __str__(self) -> str:
        form = ", list, new boxes" * self.boxes + ", Pillow image" * self.pillow
        return f"{self.images} of {self.width}x{self.height}, {self.method}{form}"


_WORKLOADS = {
    "cpu": [
        Workload(1, 1080, 1920),
        Workload(1, 1080, 1920, "bicubic"),
        Workload(1, 375, 500),
        Workload(1, 375, 500, "bicubic"),
        Workload(1, 375, 500, pillow=True),
        Workload(1, 375, 500, boxes=True),
        Workload(32, 375, 500, boxes=True),
    ],
    "cuda": [
        Workload(32, 1080, 1920),
        Workload(32, 1080, 1920, "bicubic"),
        Workload(256, 375, 500),
        Workload(256, 375, 500, "bicubic"),
        Workload(256, 375, 500, boxes=True),
    ],
}


def run(settings: Settings) -> Iterator[Table]:
    makers = _preprocess_table, augmentation.augment_table, augmentation.letterbox_table
    for make in (*makers, _operator_table):
        with _one_thread():
            table = make(settings)
        yield table


@contextmanager
def _one_thread() -> Iterator[None]:
    """As in a DataLoader worker, and as Pillow always runs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _random_cuts(work: Workload) -> list[tuple[Any, Any]]:
    """Sets of boxes and flips, with areas and ratios like RandomResizedCrop's."""
    rng, shape = np.random.default_rng(0), (_BOX_SETS, work.images)
    area = rng.uniform(0.08, 1, shape) * work.height * work.width
    ratio = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), shape))
    sides = np.sqrt(np.stack([area / ratio, area * ratio], -1)).astype(int)
    sides = np.minimum(sides, (work.height, work.width))
    corners = rng.integers(0, np.subtract((work.height, work.width), sides) + 1)
    return list(zip(np.concatenate([corners, sides], -1), rng.random(shape) < 0.5, strict=True))


def _cut(images: Any, boxes: Any, flips: Any) -> Iterator[tuple[Any, bool]]:
    if boxes is None:
        return zip(images, itertools.repeat(False))
    return (
        (image[top : top + height, left : left + width], flip)
        for image, (top, left, height, width), flip in zip(
            images, boxes.tolist(), flips.tolist(), strict=False
        )
    )


def _with_numpy(resize: Callable[[Any], Any], images: Any, boxes: Any, flips: Any) -> Any:
    pixels = [resize(image)[:, :: -1 if flip else 1] for image, flip in _cut(images, boxes, flips)]
    planes = np.stack(pixels).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    planes /= 255
    planes -= np.array(MEAN, np.float32)[:, None, None]
    planes /= np.array(STD, np.float32)[:, None, None]
    return planes


class _Picture:
    """A Pillow image that is cut like an array, so that converting it is not timed."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image

    def __getitem__(self, box: tuple[slice, slice]) -> _Picture:
        return _Picture(self.image.crop((box[1].start, box[0].start, box[1].stop, box[0].stop)))

    def resized(self, method: str) -> Any:
        return np.asarray(self.image.resize(SIZE[::-1], Image.Resampling[method.upper()]))


def _contenders(work: Workload, batch: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Functions of (boxes, flips). On a GPU, Pillow takes two images, to check the others by."""
    images = [image.clone() for image in batch] if work.boxes else batch
    arrays = batch[: 2 if batch.is_cuda else None].cpu().numpy()
    pictures = [_Picture(Image.fromarray(array)) for array in arrays]
    mode = vision.InterpolationMode(work.method)
    options: dict[str, Any] = {"method": work.method, "convention": CONVENTION, "dtype": dtype}

    def with_torchvision(boxes: Any, flips: Any) -> Any:
        if boxes is None:
            pixels = vision.resize(batch.permute(0, 3, 1, 2), SIZE, mode)
        else:
            cuts = _cut(images, boxes, flips)
            parts = [(vision.resize(x.permute(2, 0, 1), SIZE, mode), flip) for x, flip in cuts]
            pixels = torch.stack([x.flip(-1) if flip else x for x, flip in parts])
        scaled = vision.to_dtype(pixels, torch.float32, scale=True)
        return vision.normalize(scaled, MEAN, STD).to(dtype)

    contenders = {
        "Pillow": functools.partial(_with_numpy, lambda p: p.resized(work.method), pictures),
        "torchvision": with_torchvision,
    }
    if not batch.is_cuda and importlib.util.find_spec("cv2"):
        cv2 = importlib.import_module("cv2")
        cv2.setNumThreads(1)
        plain = cv2.INTER_LINEAR if work.method == "bilinear" else cv2.INTER_CUBIC
        for name, flag in ("OpenCV area", cv2.INTER_AREA), ("OpenCV aliased", plain):
            resize = functools.partial(cv2.resize, dsize=SIZE[::-1], interpolation=flag)
            contenders[name] = functools.partial(_with_numpy, resize, arrays)
    given = [picture.image for picture in pictures] if work.pillow else images
    contenders["polykern"] = lambda boxes, flips: api.preprocess(
        given, SIZE, boxes=boxes, flip=flips, mean=MEAN, std=STD, **options
    )
    return contenders


def _preprocess_row(work: Workload, device: str, dtype: torch.dtype) -> dict[str, Any]:
    shape = (work.images, work.height, work.width, 3)
    batch = torch.randint(64, 192, shape, dtype=torch.uint8, device=device)
    cuts: Any = _random_cuts(work) if work.boxes else [(None, None)]
    contenders = _contenders(work, batch, dtype)
    expected = torch.from_numpy(contenders["Pillow"](*cuts[0]))
    ours, theirs = (
        torch.as_tensor(contenders[n](*cuts[0])[: len(expected)]).cpu()
        for n in ("polykern", "torchvision")
    )
    if dtype is not torch.float64 and not torch.equal(ours, expected.to(dtype)):
        raise WrongResultError(f"preprocess of {work} does not have Pillow's pixels")
    if max((result - expected).abs().max() for result in (ours, theirs)) > 3 * _LEVEL:
        raise WrongResultError(f"torchvision and preprocess disagree on {work}")

    def job(contender: Any) -> timing.Job:
        # A race keeps the least time, which for one image would be that of the smallest box.
        turns = itertools.cycle(cuts if batch.is_cuda else cuts[:1])
        return lambda: contender(*next(turns))

    if batch.is_cuda:
        calls = {"torchvision": 2 if work.boxes else 10, "polykern": 50}
        times = {n: timing.synchronised_time(job(contenders[n]), calls[n]) for n in calls}
    else:
        times = timing.race({name: job(each) for name, each in contenders.items()}, rounds=15)
    read = 3 * int(cuts[0][0][:, 2:].prod(axis=1).sum()) if work.boxes else batch.nbytes
    row: dict[str, Any] = {
        "images": str(work),
        "floor us": timing.memory_floor(read + work.images * ours[0].nbytes, device),
        **{f"{name} us": taken for name, taken in times.items()},
    }
    for name in times.keys() & {"Pillow"}:
        row[f"{name} speed-up"] = times[name] / times["polykern"]
    return row | {"torchvision speed-up": times["torchvision"] / times["polykern"]}


def _preprocess_table(settings: Settings) -> Table:
    on_gpu = settings.device == "cuda"
    dtype = (settings.dtypes or ("bfloat16" if on_gpu else "float32",))[0]
    clock = "host clock, synchronised" if on_gpu else "one thread"
    table = Table(f"preprocess: uint8 to 224x224, normalised {dtype}, {clock}")
    quick = [Workload(2, 240, 320), Workload(2, 240, 320, boxes=True)]
    for work in quick if settings.quick else _WORKLOADS[settings.device]:
        if work.pillow and dtype == "bfloat16":  # a NumPy result, which PyTorch cannot take
            continue
        settings.progress(f"preprocess {work}")
        table.rows.append(_preprocess_row(work, settings.device, getattr(torch, dtype)))
    table.notes.append("Only Pillow and polykern give Pillow's pixels.")
    return table


class Step(NamedTuple):
    """An operator and PyTorch's way of doing the same, on an (N, C, H, W) tensor."""

    name: str
    dtype: torch.dtype
    layout: str
    ours: Callable[[Any], Any]
    theirs: Callable[[Any], Any]


def _steps() -> list[Step]:
    def to_tensor(dtype: torch.dtype) -> Step:
        return Step(
            f"to_tensor to {str(dtype).removeprefix('torch.')}",
            torch.uint8,
            "NHWC",
            lambda x: api.to_tensor(x.permute(0, 2, 3, 1), dtype=dtype),
            lambda x: x.to(dtype, memory_format=torch.contiguous_format).div_(255),
        )

    def normalize(dtype: torch.dtype, layout: str) -> Step:
        def theirs(x: Any) -> Any:
            mean, std = _statistics(x.dtype, x.device)
            return (x - mean).div_(std)

        return Step("normalize", dtype, layout, lambda x: api.normalize(x, MEAN, STD), theirs)

    resize = Step(
        "resize to 224x224",
        torch.float32,
        "NCHW",
        lambda x: api.resize(x, SIZE, data_format="channels_first"),
        lambda x: torch.nn.functional.interpolate(x, SIZE, mode="bilinear", antialias=True),
    )
    floats = torch.float32, torch.bfloat16
    normalizers = [normalize(dtype, layout) for dtype in floats for layout in ("NCHW", "NHWC")]
    return [*map(to_tensor, floats), *normalizers, resize]


@functools.cache
def _statistics(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor([MEAN, STD], dtype=dtype, device=device)[..., None, None]


def _operator_table(settings: Settings) -> Table:
    on_gpu = settings.device == "cuda"
    count = 1 if settings.quick else 256 if on_gpu else 8
    table = Table(
        f"Image operators: {count} of 500x375, {'device time' if on_gpu else 'one thread'}"
    )
    pixels = torch.randint(256, (count, 3, 375, 500), dtype=torch.uint8, device=settings.device)
    for step in _steps()[:: 3 if settings.quick else 1]:
        settings.progress(step.name)
        layout = torch.channels_last if step.layout == "NHWC" else torch.contiguous_format
        x = (pixels if step.dtype is torch.uint8 else pixels / 255).to(
            step.dtype, memory_format=layout
        )
        y = step.ours(x)
        if not torch.allclose(y, step.theirs(x), rtol=0, atol=0.05 if y.itemsize == 2 else 1e-4):
            raise WrongResultError(f"{step.name} disagrees with PyTorch")
        jobs = {
            "PyTorch": functools.partial(step.theirs, x),
            "polykern": functools.partial(step.ours, x),
        }
        if on_gpu:
            times = {name: timing.graph_time([job] * 3) for name, job in jobs.items()}
        else:
            times = timing.race(jobs)
        floor = timing.memory_floor(x.nbytes + y.nbytes, settings.device)
        table.rows.append(
            {
                "operator": step.name,
                "input": f"{str(step.dtype).removeprefix('torch.')} {step.layout}",
                "floor us": floor,
                **{f"{name} us": taken for name, taken in times.items()},
                "% of floor": 100 * floor / times["polykern"],
                "speed-up": times["PyTorch"] / times["polykern"],
            }
        )
    return table
