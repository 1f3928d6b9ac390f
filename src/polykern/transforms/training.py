"""The transform that training uses: a random resized crop, a flip and colour jitter."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from polykern.core import options
from polykern.ops.images.api import PerChannel, Size
from polykern.ops.images.geometry import Request
from polykern.ops.images.parameters import ADJUSTMENTS, CONTRAST, Steps
from polykern.runtime import dynamo
from polykern.transforms import samples
from polykern.transforms.base import Transform, refuse_steps, timm_config
from polykern.transforms.draws import Chances, Range, draw

_TIMM_NAMES = {
    "scale": "scale",
    "ratio": "ratio",
    "hflip": "flip",
    "color_jitter_prob": "color_jitter_prob",
    "grayscale_prob": "grayscale_prob",
    "interpolation": "method",
    **{name: name for name in ("mean", "std", "mode", "dtype")},
}
_TIMM_STEPS_LACKING = ("auto_augment", "vflip", "gaussian_blur_prob", "re_prob", "no_aug")
_TIMM_UNUSED = (
    *("is_training", "train_crop_mode", "crop_pct", "crop_mode", "crop_border_pixels"),
    *("re_mode", "re_count", "re_num_splits"),
)


class _Default(float):
    """A number that the caller did not write, so that a config's own comes first."""


_TIMM_JITTER = _Default(0.4)


class Augment(Transform):
    """torchvision's RandomResizedCrop, RandomHorizontalFlip, ColorJitter, ToTensor and Normalize.

    It draws from PyTorch's generator as they do, so one seed gives the bits that they give on
    Pillow images. It takes what `Preprocess` takes, and each image of a list or batch has its own
    draws. The arguments that are not listed are those of `Preprocess`.

    Args:
        size: The result's (height, width), or the side of a square.
        scale: The least and the most of the image's area that a box has.
        ratio: The least and the most of a box's width over its height.
        flip: The chance of mirroring an image.
        color_jitter: ColorJitter's brightness, contrast, saturation and hue, in a sequence or by
            name in a dictionary. Each is an amount or a range. One number serves the first three.
        color_jitter_prob: If given, the chance that an image is jittered, as with RandomApply.
        grayscale_prob: The chance that it is then made grey, as with RandomGrayscale.
        draws: "timm" draws the boxes from Python's `random`, as timm does.
        pixel_scale: What `Preprocess` calls `scale`.
    """

    FORMAT = 1
    _SCALE_ARGUMENT = "pixel_scale"

    def __init__(
        self,
        size: Size,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: float = 0.5,
        color_jitter: Any = None,
        color_jitter_prob: float | None = None,
        grayscale_prob: float = 0.0,
        draws: str = "torchvision",
        method: Any = "bilinear",
        convention: str = "pillow",
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        dtype: Any = "float32",
        channels_last: bool = False,
        pixel_scale: float | None = None,
        mode: str | None = None,
        data_format: str | None = None,
    ) -> None:
        request = Request.of("Augment", size, size, method, convention)
        self.size, self.method, self.convention = request.crop, request.method, request.convention
        self.scale = _range("scale", scale, 0, math.inf)
        self.ratio = _range("ratio", ratio, float(np.finfo(np.float32).tiny), math.inf)
        self.flip = _chance("flip", flip)
        self.color_jitter = None if color_jitter is None else _jitter(color_jitter)
        self.color_jitter_prob = color_jitter_prob and _chance(
            "color_jitter_prob", color_jitter_prob
        )
        self.grayscale_prob = _chance("grayscale_prob", grayscale_prob)
        self.draws = options.choice("Augment", "draws", draws, ("torchvision", "timm"))
        self._set_last_steps(mean, std, pixel_scale, dtype, channels_last, mode, data_format)

    @classmethod
    def from_timm(
        cls,
        config: Mapping[str, Any] | torch.nn.Module,
        color_jitter: Any = _TIMM_JITTER,
        **changes: Any,
    ) -> Augment:
        """timm's `create_transform(**config, is_training=True)`, for a model or its data config.

        `changes` are arguments of this class or of that function. A step that cannot be done, such
        as `auto_augment`, is refused by name. To give timm's bits, seed `random` and PyTorch.
        """
        caller = "Augment.from_timm"
        given = timm_config(caller, config, changes)
        names = *_TIMM_NAMES, *_TIMM_STEPS_LACKING, *_TIMM_UNUSED
        given |= {name: changes.pop(name) for name in names if name in changes}
        lacking = [name for name in _TIMM_STEPS_LACKING if given.get(name)]
        lacking += ["train_crop_mode"] * (given.get("train_crop_mode") not in (None, "rrc"))
        lacking += ["interpolation"] * (given["interpolation"] == "random")
        refuse_steps(caller, given, lacking)
        found = {
            ours: given[its] for its, ours in _TIMM_NAMES.items() if given.get(its) is not None
        }
        if color_jitter is _TIMM_JITTER:
            color_jitter = given.get("color_jitter", color_jitter)
        found |= {"size": given["input_size"], "color_jitter": color_jitter, "draws": "timm"}
        return cls(**found | changes)

    def __call__(self, *inputs: Any) -> Any:
        """A tensor, or for a sample the same structure."""
        if dynamo.is_reading():  # a graph would keep the draws of the call that it traced
            return torch.compiler.disable(super().__call__)(*inputs)
        return super().__call__(*inputs)

    @property
    def _colors(self) -> bool:
        return any(self.color_jitter or ()) or self.grayscale_prob > 0

    def _draw(self, sides: Any) -> dict[str, Any]:
        jitter = self.color_jitter, self.color_jitter_prob, self.grayscale_prob
        chances = Chances(self.scale, self.ratio, self.flip, *jitter, self.draws == "timm")
        boxes, flip, color = draw(chances, sides)
        rounds = int(bool(self.color_jitter and self.color_jitter[CONTRAST]))
        return {
            "boxes": boxes,
            "flip": flip,
            "color": Steps(color, rounds) if self._colors else None,
        }

    def _of_images(self, images: Any) -> torch.Tensor:
        found = self._gathered(images, self._colors)
        return self._preprocess(found, self.size, **self._draw(found.sides))

    def _of_sample(self, images: list[Any]) -> tuple[list[torch.Tensor], samples.Geometry]:
        found = [self._gathered([image], self._colors) for image in images]
        sides = samples.common_size("Augment", [each.sides[0].tolist() for each in found])
        drawn, size = self._draw(found[0].sides), list(self.size or ())
        geometry = samples.Geometry(
            sides, drawn["boxes"][0].tolist(), size, [0, 0, *size], drawn["flip"][0]
        )
        return [self._preprocess(each, self.size, **drawn)[0] for each in found], geometry


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _range(name: str, given: Any, least: float, most: float) -> Range:
    ends = tuple(given) if isinstance(given, Sequence | np.ndarray) else ()
    if len(ends) != 2 or not all(map(_is_number, ends)) or not least <= ends[0] <= ends[1] <= most:
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"from {least:g} on"
        raise ValueError(f"Augment: {name} must be (least, most), {bounds}, got {given!r}")
    return float(ends[0]), float(ends[1])


def _chance(name: str, given: Any) -> float:
    if not _is_number(given) or not 0 <= given <= 1:
        raise ValueError(f"Augment: {name} must be a chance from 0 to 1, got {given!r}")
    return float(given)


def _jitter(given: Any) -> tuple[Range | None, ...]:
    """Each adjustment's range, or None if it changes nothing."""
    amounts = given
    if _is_number(given):
        amounts = [given] * 3
    elif isinstance(given, Mapping) and given.keys() <= {*ADJUSTMENTS}:
        amounts = [given.get(name) for name in ADJUSTMENTS]
    if not isinstance(amounts, list | tuple) or len(amounts) not in (3, 4):
        raise ValueError(
            f"Augment: color_jitter must be a number, or give {', '.join(ADJUSTMENTS[:3])} and "
            f"perhaps hue, got {given!r}"
        )
    ranges: list[Range | None] = []
    for name, amount in zip(ADJUSTMENTS, [*amounts, None], strict=False):
        usual, least, most = (0.0, -0.5, 0.5) if name == "hue" else (1.0, 0.0, math.inf)
        amount = 0 if amount is None else amount
        if _is_number(amount):
            amount = usual - amount if name == "hue" else max(usual - amount, 0), usual + amount
        ends = _range(f"the range of {name}", amount, least, most)
        ranges.append(None if ends == (usual, usual) else ends)
    return tuple(ranges)
