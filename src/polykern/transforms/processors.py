"""Reading a transformers image processor as the arguments of a `Preprocess`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from polykern.ops.images.geometry import LONGEST_SIDE

_CALLER = "Preprocess.from_transformers"
_STEPS = ("resize", "center_crop", "rescale", "normalize", "pad", "convert_rgb")
_NOT_OF_PIXELS = ("convert_annotations", "reduce_labels")
_METHODS = (
    *("preprocess", "_preprocess", "_preprocess_image_like_inputs", "process_image"),
    *("resize", "center_crop", "rescale", "rescale_and_normalize", "normalize", "pad"),
    "convert_to_rgb",
)
_LONGEST_EDGE = 1 << 14
_CONVNEXT_SQUASHES_FROM = 384
_TRIAL_SIZES = (203, 331), (415, 150)
_LEVELS_BETWEEN_BACK_ENDS = 3


def arguments(processor: Any) -> dict[str, Any]:
    processor = getattr(processor, "image_processor", processor)
    if not hasattr(processor, "to_dict") or not hasattr(processor, "preprocess"):
        kind = type(processor).__name__
        raise TypeError(f"{_CALLER}: needs a transformers image processor, got {kind}")
    steps = {name[3:] for name in dir(processor) if name[:3] == "do_" and getattr(processor, name)}
    if unknown := sorted(steps - {*_STEPS, *_NOT_OF_PIXELS}):
        raise _refusal(processor, ", ".join(f"do_{step}" for step in unknown))
    found: dict[str, Any] = {"rounding": "transformers"}
    found |= _resizing(processor) if "resize" in steps else _within(LONGEST_SIDE, LONGEST_SIDE)
    if "center_crop" in steps:
        if "crop" in found:
            raise _refusal(processor, "do_center_crop after crop_pct")
        found |= {"crop": _pair(processor, "crop_size"), "pad": True}
    padded = "pad" in steps and getattr(processor, "pad_size", None)
    if padded and "crop" in found:
        raise _refusal(processor, "do_pad after a crop")
    if "pad" in steps and "crop" not in found:
        found |= {"pad": True, "center": False, "masked": True}
        found |= {"crop": _pair(processor, "pad_size")} if padded else {}
    found["scale"] = processor.rescale_factor if "rescale" in steps else 1
    if found["scale"] == 1 / 255:
        del found["scale"]  # so that floats, which may be scaled already, are refused
    if "normalize" in steps:
        found |= {"mean": processor.image_mean, "std": processor.image_std}
    if "convert_rgb" in steps:
        found |= {"mode": "RGB", "backdrop": _backdrop(processor)}
    return found | {"fill": 0}


def _refusal(processor: Any, step: str) -> ValueError:
    return ValueError(f"{_CALLER}: {type(processor).__name__} has {step}, which cannot be done")


def _sizes(processor: Any, name: str) -> dict[str, int]:
    given = getattr(processor, name, None)
    given = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    return {key: value for key, value in given.items() if value}


def _pair(processor: Any, name: str) -> tuple[int, int]:
    sizes = _sizes(processor, name)
    if sizes.keys() != {"height", "width"}:
        raise _refusal(processor, f"{name}={sizes}")
    return sizes["height"], sizes["width"]


def _within(height: int, width: int) -> dict[str, Any]:
    return {"size": (height, width), "fit": "shrink" if height == LONGEST_SIDE else "contain"}


def _resizing(processor: Any) -> dict[str, Any]:
    sizes, resample = _sizes(processor, "size"), getattr(processor, "resample", None)
    found: dict[str, Any] = {"method": "bilinear" if resample is None else resample}
    if sizes.keys() == {"max_height", "max_width"}:
        return found | _within(sizes["max_height"], sizes["max_width"])
    if sizes.keys() - {"longest_edge"} != {"shortest_edge"}:
        return found | {"size": _pair(processor, "size")}
    side, share = sizes["shortest_edge"], getattr(processor, "crop_pct", None)
    if side > _LONGEST_EDGE:
        raise _refusal(processor, f"a size that counts pixels, {sizes}")
    if share is None:
        return found | {"size": side, "max_size": sizes.get("longest_edge")}
    if side >= _CONVNEXT_SQUASHES_FROM:
        return found | {"size": (side, side)}
    return found | {"size": int(side / share), "crop": side, "pad": True}


def _pixel_values(processor: Any, images: list[Any]) -> torch.Tensor:
    try:
        return torch.as_tensor(processor(images, return_tensors="pt")["pixel_values"])
    except Exception as error:  # it wants further inputs, or gives tiles or patches
        raise _own_steps_refusal(processor) from error


def _own_steps(processor: Any) -> list[str]:
    classes = type(processor).__mro__
    own = [c for c in classes if not c.__module__.startswith("transformers.image_processing_")]
    return [name for name in _METHODS if any(name in vars(kind) for kind in own)]


def _own_steps_refusal(processor: Any) -> ValueError:
    return _refusal(processor, f"its own {', '.join(_own_steps(processor)) or 'steps'}")


def _backdrop(processor: Any) -> int | None:
    """Some releases of transformers drop alpha, and others lay the image on white."""
    from PIL import Image

    clear, black = (Image.new(mode, (8, 8)) for mode in ("RGBA", "RGB"))
    same = torch.equal(_pixel_values(processor, [clear]), _pixel_values(processor, [black]))
    return None if same else 255


def check_own_steps(processor: Any, transform: Callable[[Any], torch.Tensor]) -> None:
    """A class may replace a step with code that no setting tells of, so compare the results."""
    processor = getattr(processor, "image_processor", processor)
    if not _own_steps(processor):
        return
    from PIL import Image

    noise = np.random.default_rng(0).integers(64, 192, (40, 40, 3), np.uint8)
    images = [Image.fromarray(noise).resize(size, 2) for size in _TRIAL_SIZES]
    level = (
        transform(Image.new("RGB", (8, 8), "white")) - transform(Image.new("RGB", (8, 8)))
    ) / 255
    pads = getattr(transform, "masked", False)
    for batch in [images] if pads else [[image] for image in images]:
        theirs, ours = _pixel_values(processor, batch), transform(batch)
        if ours.shape != theirs.shape or (
            (ours - theirs).abs().max() > _LEVELS_BETWEEN_BACK_ENDS * level.abs().max()
        ):
            raise _own_steps_refusal(processor)
