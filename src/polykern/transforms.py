"""`preprocess` as a step of a torchvision or timm pipeline."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from polykern.core import extras

extras.require("torch", "torch", __name__)

import numpy as np
import torch

from polykern.core import options
from polykern.core.dtypes import FLOATS, bf16, f32
from polykern.ops.images.api import PerChannel, Size, preprocess
from polykern.ops.images.gathering import locate
from polykern.ops.images.pictures import as_array
from polykern.ops.images.placements import Request, blank, place
from polykern.ops.images.scaling import constants, per_channel

__all__ = ["Preprocess"]

_FITS = ("stretch", "cover", "contain")
_TORCHVISION_METHODS = {"box": "area", "nearest-exact": "nearest"}
_TIMM_FITS = {"center": "cover", "squash": "stretch", "border": "contain"}


class Preprocess:
    """torchvision's Resize, CenterCrop, ToTensor and Normalize as one step, with the same bits.

    It takes a Pillow image, a uint8 NumPy array (H, W, C) or a uint8 tensor (C, H, W), as
    torchvision does, and gives a tensor (C, H, W) on the same device. A list or a batch gives
    (N, C, H, W). It pickles, so DataLoader workers can use it however they are started.

    Arguments that `polykern.preprocess` has too mean the same; `method` may also be an
    InterpolationMode.

    `fit` says what a `size` of (height, width) means. "stretch" resizes to exactly that. "cover"
    and "contain" keep the ratio, so that the image covers that size or fits inside it. They need a
    `crop`, which "contain" fills out with the mean colour. With `pad`, the others fill out a crop
    that is larger than the image with black, as torchvision does, rather than refuse it.
    """

    pad = False

    def __init__(
        self,
        size: Size,
        *,
        crop: Size | None = None,
        fit: str = "stretch",
        pad: bool = False,
        method: Any = "bilinear",
        convention: str = "pillow",
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        dtype: Any = "float32",
        channels_last: bool = False,
    ) -> None:
        # The attributes are the arguments as plain values, which is all that a pickle holds.
        caller, method = "Preprocess", getattr(method, "value", method)
        method = _TORCHVISION_METHODS.get(method, method) if isinstance(method, str) else method
        _, self.size, self.crop, self.method, self.convention = Request.of(
            caller, size, crop, method, convention
        )
        self.fit = options.choice(caller, "fit", fit, _FITS)
        if self.fit != "stretch" and (isinstance(self.size, int) or crop is None):
            raise ValueError(
                f"{caller}: fit {fit!r} needs a size of (height, width) and a crop, "
                f"got size {size!r} and crop {crop!r}"
            )
        self.mean, self.std = _numbers("mean", mean), _numbers("std", std)
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"{caller}: mean {self.mean} and std {self.std} differ in length")
        self.pad = bool(pad)
        self.dtype = options.dtype(caller, "dtype", dtype, FLOATS).name
        self.channels_last = bool(channels_last)

    @classmethod
    def from_timm(cls, config: Mapping[str, Any] | torch.nn.Module, **changes: Any) -> Preprocess:
        """timm's evaluation transform for a model, or for its `resolve_model_data_config`.

        `changes` replace arguments: `dtype="bfloat16"`, say, or `convention="pillow12"`.
        """
        if not isinstance(config, Mapping):
            if not hasattr(config, "pretrained_cfg"):
                raise TypeError(
                    "Preprocess.from_timm: config must be a timm model or its data config, "
                    f"got {type(config).__name__}"
                )
            from timm.data.config import resolve_model_data_config

            config = resolve_model_data_config(config)
        assert isinstance(config, Mapping)
        if missing := [
            k for k in ("input_size", "interpolation", "mean", "std") if k not in config
        ]:
            raise ValueError(f"Preprocess.from_timm: the config lacks {', '.join(missing)}")
        sides = config["input_size"]
        crop = tuple(sides[-2:]) if isinstance(sides, Sequence) else (sides, sides)
        size: Any = tuple(math.floor(side / (config.get("crop_pct") or 0.875)) for side in crop)
        mode = options.choice(
            "Preprocess.from_timm", "crop_mode", config.get("crop_mode") or "center", [*_TIMM_FITS]
        )
        fit, pad = _TIMM_FITS[mode], size[0] < crop[0] or size[1] < crop[1]
        if fit == "cover" and size[0] == size[1]:
            size, fit = size[0], "stretch"  # timm then uses Resize, which rounds the long side down
        found = {
            "size": size,
            "crop": crop,
            "fit": fit,
            "pad": pad,
            "method": config["interpolation"],
        }
        return cls(**{**found, "mean": config["mean"], "std": config["std"], **changes})

    def __call__(self, images: Any) -> torch.Tensor:
        if isinstance(images, list | tuple):
            arrays = [_channels_last(image) for image in images]
        elif (arrays := _channels_last(images)).ndim != 4:
            # As a list, so that a new size needs no new plan.
            return self._transform([arrays])[0]
        return self._transform(arrays)

    def _transform(self, images: Any) -> torch.Tensor:
        if self.crop is None or (self.fit == "stretch" and not self.pad):
            return self._preprocess(images, self.size, self.crop)
        # Check the images together, so that an error gives the right one's number.
        table = locate(images)[1] if isinstance(images, list) else blank(1, *images.shape[1:3])
        place(Request.of("Preprocess", (1, 1), None, self.method, self.convention), table)
        if not isinstance(images, list):
            return self._fitted(images, images.shape[1:], self.crop)
        alike: dict[tuple[int, ...], list[int]] = {}
        for number, image in enumerate(images):
            alike.setdefault(tuple(image.shape), []).append(number)
        results: dict[int, torch.Tensor] = {}
        for shape, numbers in alike.items():
            batch = self._fitted([images[number] for number in numbers], shape, self.crop)
            results.update(zip(numbers, batch.split(1), strict=True))
        return torch.cat([results[number] for number in range(len(images))])

    def _preprocess(self, images: Any, size: Any, crop: Any) -> torch.Tensor:
        result = preprocess(
            images,
            size,
            crop=crop,
            method=self.method,
            convention=self.convention,
            mean=self.mean,
            std=self.std,
            dtype=self.dtype,
            channels_last=self.channels_last,
        )
        if isinstance(result, torch.Tensor):
            return result
        if self.dtype == bf16.name:
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)

    def _resized(self, sides: Sequence[int]) -> Sequence[int]:
        if isinstance(self.size, int):
            return [side * self.size // min(sides) for side in sides]
        if self.fit == "stretch":
            return self.size
        ratios = [side / wanted for side, wanted in zip(sides, self.size, strict=True)]
        ratio = min(ratios) if self.fit == "cover" else max(ratios)
        return [max(round(side / ratio), 1) for side in sides]

    def _fitted(self, images: Any, shape: Sequence[int], crop: tuple[int, int]) -> torch.Tensor:
        """Images that all have one shape."""
        size = self._resized(shape[:2])
        height, width = map(min, size, crop)
        if (height, width) == crop or not (self.pad or self.fit == "contain"):
            return self._preprocess(images, size, crop)
        inner = self._preprocess(images, size, (height, width))
        colour = np.round(np.multiply(self.mean, 255 * (self.fit == "contain"))).clip(0, 255)
        pixel = torch.from_numpy(colour.astype(np.uint8)).to(inner.device)
        result = self._preprocess(pixel.expand(len(inner), 1, 1, shape[2]), crop, None)
        top, left = (crop[0] - height) // 2, (crop[1] - width) // 2
        result[..., top : top + height, left : left + width] = inner
        return result

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    values = constants("Preprocess", given)
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    per_channel("Preprocess", name, values, max(len(values), 1), f32)
    return tuple(np.ravel(values).astype(float).tolist())


def _channels_last(image: Any) -> Any:
    """Floats are refused because torchvision takes them to be scaled already."""
    array = as_array(image)
    if not isinstance(array, np.ndarray | torch.Tensor):
        raise TypeError(
            f"Preprocess: needs a Pillow image, an array or a tensor, got {type(array).__name__}"
        )
    if array.dtype is not torch.uint8 and array.dtype != np.uint8:
        raise TypeError(f"Preprocess: an image must be uint8, got {array.dtype}")
    if array.ndim == 2:
        return array[..., None]
    return array.movedim(-3, -1) if isinstance(array, torch.Tensor) and array.ndim > 2 else array
