"""Bringing images of different sizes from DataLoader workers to a GPU, in one copy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from polykern.core import options
from polykern.frontends.torch import private
from polykern.ops.images import pictures
from polykern.ops.images.gathering import Packed
from polykern.ops.images.op import puts_channels_last

_PREFETCHED = 2  # a DataLoader's default, for each worker
_sent: list[torch.UntypedStorage] = []
"""A worker's latest batches. Whoever lets go last frees their pages, which takes longer than
copying them, and the one thread that receives every batch has no time to spare."""


class PackedImages(Packed):
    """uint8 images of any sizes in one tensor. The transforms and `preprocess` take it as a list.

    Indexing gives an image as a view (C, H, W), and slicing gives a list of those.
    """

    def to(self, device: Any, non_blocking: bool = False) -> PackedImages:
        return replace(self, data=self.data.to(device=device, non_blocking=non_blocking))

    def cuda(self, device: Any = None, non_blocking: bool = False) -> PackedImages:
        return replace(self, data=self.data.cuda(device, non_blocking))

    def pin_memory(self) -> PackedImages:
        """A DataLoader with `pin_memory=True` calls this."""
        return replace(self, data=self.data.pin_memory())

    @property
    def device(self) -> torch.device:
        device: torch.device = self.data.device
        return device

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, number: int | slice) -> Any:
        if isinstance(number, slice):
            return [*self][number]
        shape, start = self.shapes[number], self.shapes[:number].prod(axis=1).sum()
        return self.data[start : start + shape.prod()].view(*shape.tolist()).permute(2, 0, 1)

    def __iter__(self) -> Iterator[torch.Tensor]:
        parts = self.data.split(self.shapes.prod(axis=1).tolist())
        shapes = self.shapes.tolist()
        return (x.view(shape).permute(2, 0, 1) for x, shape in zip(parts, shapes, strict=True))


def collate(samples: Sequence[Any], mode: str = "RGB") -> Any:
    """A DataLoader's `collate_fn` for samples whose images differ in size.

    The images become one `PackedImages`, and the rest is collated as PyTorch does.

    Args:
        samples: Images, or tuples or dictionaries of which the first image is packed. An image is a
            Pillow image, a uint8 NumPy array (H, W, C) or a uint8 tensor (C, H, W).
        mode: "RGB" or "L", to which Pillow images are converted.
    """
    if not samples:
        raise ValueError("collate: there must be at least one sample")
    first, mode = samples[0], options.choice("collate", "mode", mode, ("l", "rgb")).upper()
    if not isinstance(first, Mapping | tuple | list):
        return _packed(samples, mode)
    keys: list[Any] = [*first] if isinstance(first, Mapping) else [*range(len(first))]
    packed = next((key for key in keys if _is_image(first[key])), None)
    if packed is None:
        raise TypeError("collate: a sample must hold a Pillow image, or a uint8 array or tensor")
    fields = {key: [sample[key] for sample in samples] for key in keys}
    collated = {
        key: _packed(values, mode) if key == packed else default_collate(values)
        for key, values in fields.items()
    }
    if isinstance(first, Mapping):
        return collated
    return getattr(first, "_make", list)(collated.values())  # a named tuple stays one


def _is_image(given: Any) -> bool:
    is_array = isinstance(given, np.ndarray | torch.Tensor) and given.ndim in (2, 3)
    return pictures.is_pillow(given) or (is_array and str(given.dtype).endswith("uint8"))


def _shape(number: int, image: Any, mode: str) -> tuple[int, ...]:
    if pictures.is_pillow(image) and image.mode not in ("I", "F"):
        return image.height, image.width, len(mode)
    if pictures.is_pillow(image) or not _is_image(image):
        kind = getattr(
            image, "mode" if pictures.is_pillow(image) else "dtype", type(image).__name__
        )
        raise TypeError(f"collate: image {number} must be uint8 with two or three axes, got {kind}")
    puts_channels_last(f"collate: image {number}", None, image.shape, not torch.is_tensor(image))
    return tuple(_pixels(image, mode).shape)


def _pixels(image: Any, mode: str) -> np.ndarray[Any, Any]:
    if pictures.is_pillow(image):
        pixels = pictures.as_array(image, mode, lend=False)
        return pictures.eight_bits(pixels, 65535) if pictures.is_deep(image) else pixels
    pixels, is_tensor = np.asarray(image), torch.is_tensor(image)
    return pixels[..., None] if image.ndim == 2 else np.moveaxis(pixels, 0, 2 * is_tensor)


def _packed(images: Sequence[Any], mode: str) -> PackedImages:
    shapes = np.array([_shape(*each, mode) for each in enumerate(images)], np.int64)
    if (shapes[:, 2] != shapes[0, 2]).any():
        odd = int((shapes[:, 2] != shapes[0, 2]).argmax())
        raise ValueError(
            f"collate: the images must have one number of channels, but image 0 has "
            f"{shapes[0, 2]} and image {odd} has {shapes[odd, 2]}"
        )
    ends = shapes.prod(axis=1).cumsum().tolist()
    data = _room(ends[-1])
    memory = data.numpy()
    for image, end in zip(images, ends, strict=True):
        array = _pixels(image, mode)  # one at a time, since fresh pages cost more than the copy
        memory[end - array.size : end].reshape(array.shape)[...] = array
    return PackedImages(data, shapes)


def _room(nbytes: int) -> torch.Tensor:
    """In a worker it is shared memory, to which sending would otherwise copy it."""
    if get_worker_info() is None or not nbytes:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    del _sent[: 1 - _PREFETCHED]
    _sent.append(private.shared_storage(nbytes))
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(_sent[-1])
