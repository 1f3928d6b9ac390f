"""The transform that evaluation uses: resize, crop, scale and normalise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from polykern.core import options
from polykern.ops.images import pictures
from polykern.ops.images.api import PerChannel, Size
from polykern.ops.images.geometry import Request
from polykern.transforms import processors, samples
from polykern.transforms.base import Transform, timm_config

_TIMM_FITS = {"center": "cover", "squash": "stretch", "border": "contain"}
_TIMM_CROPPING = ("crop_pct", "crop_mode", "crop_border_pixels")


class Preprocess(Transform):
    """torchvision's Resize, CenterCrop, ToTensor and Normalize as one step.

    The result has the bits that those steps give on a Pillow image, whatever form the image has.
    torchvision resizes tensors with other arithmetic, a level or two away from Pillow's.

    It takes a Pillow image, a uint8 NumPy array (H, W, C) or a uint8 tensor (C, H, W), and gives a
    tensor (C, H, W) on the same device. A list, a batch or what `collate` packs gives (N, C, H, W).
    A tuple, a dictionary or several arguments are one sample, as in torchvision's v2. It pickles,
    so DataLoader workers can use it however they are started.

    The arguments that are not listed are those of `polykern.preprocess`.

    Args:
        size: (height, width), or the shorter side.
        fit: With a `crop`, "contain" and "shrink" fill it out even without `pad`.
        fill: By default the mean colour for "contain", as in timm, and else black.
        masked: Whether padding is zero in the result, as in transformers. See `pixel_mask`.
        border: Pixels to leave off each edge first.
        mode: "RGB" or "L", to which Pillow images are converted. By default they are converted to
            RGB if `mean` or `std` has three values, and otherwise keep their channels.
        backdrop: The grey level that shows through a Pillow image's alpha, if that is not to be
            simply dropped.
        dtype: With "uint8" the result is the pixels, and `scale`, `mean` and `std` go unused.
    """

    FORMAT = 2
    _from_format_1 = False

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
        scale: float | None = None,
        max_size: int | None = None,
        center: bool = True,
        rounding: str = "torchvision",
        fill: PerChannel | None = None,
        masked: bool = False,
        border: int = 0,
        mode: str | None = None,
        backdrop: int | None = None,
        data_format: str | None = None,
    ) -> None:
        caller = "Preprocess"
        request = Request.of(
            caller, size, crop, method, convention, max_size, fit, bool(pad), center, rounding
        )
        _, self.size, self.crop, self.method, self.convention, self.max_size = request[:6]
        self.fit, self.pad, self.center, self.rounding = request[6:]
        if masked and (center or not pad):
            raise ValueError(f"{caller}: masked=True needs pad=True and center=False")
        self.fill = None if fill is None else tuple(np.ravel(fill).tolist())
        self.masked, self.border = bool(masked), options.integer(caller, "border", border, 0)
        self.backdrop = backdrop and options.integer(caller, "backdrop", backdrop, 0, 255)
        self._set_last_steps(mean, std, scale, dtype, channels_last, mode, data_format)

    @classmethod
    def from_timm(cls, config: Mapping[str, Any] | torch.nn.Module, **changes: Any) -> Preprocess:
        """timm's evaluation transform for a model, or for its `resolve_model_data_config`.

        `changes` are arguments of this class, such as `dtype="bfloat16"`, or those that timm's
        `create_transform` takes for evaluation, such as `input_size` or `crop_pct`.
        """
        caller = "Preprocess.from_timm"
        given = timm_config(caller, config, changes)
        given |= {name: changes.pop(name) for name in _TIMM_CROPPING if name in changes}
        crop = given["input_size"]
        size: Any = tuple(math.floor(side / (given.get("crop_pct") or 0.875)) for side in crop)
        mode = options.choice(
            caller, "crop_mode", given.get("crop_mode") or "center", [*_TIMM_FITS]
        )
        fit, pad = _TIMM_FITS[mode], size[0] < crop[0] or size[1] < crop[1]
        if fit == "cover" and size[0] == size[1]:
            size, fit = size[0], "stretch"  # timm then uses Resize, which rounds the long side down
        found: dict[str, Any] = {
            **{name: given[name] for name in ("mean", "std", "mode", "dtype")},
            "size": size,
            "crop": crop,
            "fit": fit,
            "pad": pad,
            "method": given["interpolation"],
            "border": given.get("crop_border_pixels") or 0,
        }
        return cls(**found | changes)

    @classmethod
    def from_transformers(cls, image_processor: Any, **changes: Any) -> Preprocess:
        """A transformers image processor's `pixel_values`, with the bits of its Pillow back end.

        A step that cannot be done is refused by name. `changes` replace arguments.
        """
        found = processors.arguments(image_processor)
        processors.check_own_steps(image_processor, cls(**found))
        return cls(**found | changes)

    def pixel_mask(self, images: Any) -> torch.Tensor:
        """int64 (N, H, W) on the device of a list or batch: 1 in the result's pictures, else 0."""
        found = self._gathered(images)
        like = found.arrays[0]
        device = like.device if isinstance(like, torch.Tensor) else "cpu"
        return self._inside(found.sides, device).long()

    @property
    def _request(self) -> Request:
        pads = self.pad or (self.crop is not None and self.fit in ("contain", "shrink"))
        how = self.method, self.convention, self.max_size, self.fit, pads, self.center
        return Request("Preprocess", self.size, self.crop, *how, self.rounding)

    def _crops(self, sides: Any) -> tuple[Any, Any, Any]:
        """For images of these sizes: the resized sizes, the crops' starts and the result's size."""
        request = self._request
        resized = np.array(request.resized(np, *(sides.T - 2.0 * self.border))).T.astype(np.int64)
        result = np.array(self.crop or resized.max(axis=0))
        return resized, request.crop_start(np, resized - result).astype(np.int64), result

    def _inside(self, sides: Any, device: Any) -> torch.Tensor:
        resized, starts, result = self._crops(sides)
        rows, columns = (
            torch.from_numpy((at >= 0) & (at < resized[:, axis, None])).to(device)
            for axis, at in enumerate(starts[:, a, None] + np.arange(result[a]) for a in (0, 1))
        )
        return rows[:, :, None] & columns[:, None, :]

    def _of_images(self, images: Any) -> torch.Tensor:
        request, fill = self._request, self.fill
        how = {name: getattr(request, name) for name in ("crop", *Request._fields[5:])}
        data_format, boxes = self._format_of(images), None
        first = images[0] if isinstance(images, list) and images else images
        if self.border or self.masked or not isinstance(first, torch.Tensor):
            images = self._gathered(
                [*map(self._opaque, images)] if isinstance(images, list) else images
            )
        if fill is None and self.fit == "contain":
            fill = self._mean_colour(str(getattr(images, "dtype", None) or first.dtype))
        if self.border:
            boxes = np.hstack(
                [np.full_like(images.sides, self.border), images.sides - 2 * self.border]
            )
        result = self._preprocess(
            images, self.size, boxes=boxes, fill=fill or 0, data_format=data_format, **how
        )
        return self._with_zero_padding(result, images.sides) if self.masked else result

    def _mean_colour(self, dtype: str) -> tuple[float, ...]:
        white = 65535 if dtype.endswith("uint16") else 255
        levels = [
            mean / self.pixel_scale if self.pixel_scale else mean * white for mean in self.mean
        ]
        return tuple(min(max(round(n), 0), white) if "int" in dtype else n for n in levels)

    def _opaque(self, image: Any) -> Any:
        if not pictures.is_pillow(image):
            return image
        if self._from_format_1 and image.mode in ("I", "F"):
            return image.convert("RGB")
        return image if self.backdrop is None else pictures.on_backdrop(image, self.backdrop)

    def _with_zero_padding(self, result: torch.Tensor, sides: Any) -> torch.Tensor:
        resized, _, size = self._crops(sides)
        if (resized > size).any():
            image = int((resized > size).any(axis=1).argmax())
            raise ValueError(
                f"Preprocess: image {image} is resized to {tuple(resized[image].tolist())}, "
                f"which cannot be padded to {self.crop}"
            )
        if (resized == size).all():
            return result
        outside = ~self._inside(sides, result.device)
        return result.masked_fill_(outside[(slice(None), *[None] * (result.ndim - 3))], 0)

    def _of_sample(self, images: list[Any]) -> tuple[list[torch.Tensor], samples.Geometry]:
        sides = [self._gathered([image]).sides[0].tolist() for image in images]
        height, width = samples.common_size("Preprocess", sides)
        (resized,), (start,), size = self._crops(np.array([[height, width]]))
        box = [self.border, self.border, height - 2 * self.border, width - 2 * self.border]
        crop = [*start.tolist(), *size.tolist()]
        geometry = samples.Geometry([height, width], box, resized.tolist(), crop)
        return [self._of_images([image])[0] for image in images], geometry

    def __call__(self, *inputs: Any) -> Any:
        """A tensor, or for a sample the same structure."""
        if self._from_format_1 and len(inputs) == 1 and _is_plain_tuple(inputs[0]):
            return self._of_images(list(inputs[0]))
        return super().__call__(*inputs)

    def _format_of(self, images: Any) -> str:
        first = images[0] if isinstance(images, list) and images else images
        if self._from_format_1 and getattr(first, "dtype", None) in (torch.uint8, np.dtype("u1")):
            return "channels_first" if isinstance(first, torch.Tensor) else "channels_last"
        return super()._format_of(images)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state:
            # Format 1 made every Pillow image RGB, took a tuple for a batch, and refused no shape.
            defaults = Preprocess(1, mode="RGB").__getstate__()
            state = defaults | state | {"_from_format_1": True}
        super().__setstate__(state)


def _is_plain_tuple(given: Any) -> bool:
    return isinstance(given, tuple) and all(
        pictures.is_pillow(each)
        or (isinstance(each, np.ndarray | torch.Tensor) and not samples.is_sample(each))
        for each in given
    )
