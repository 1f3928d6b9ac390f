"""A sample of torchvision's v2 transforms: an image among its labels, masks and boxes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from polykern.frontends.torch.private import tree_flatten, tree_unflatten
from polykern.ops.images.pictures import is_pillow

_TENSORS = "torchvision.tv_tensors"


class Geometry(NamedTuple):
    """What was done to a sample's image."""

    sides: list[int]
    box: list[int]
    resized: list[int]
    crop: list[int]
    """(top, left, height, width) in the resized box, as `box` is in the image."""
    flipped: bool = False


def _is_a(kind: type, *names: str) -> bool:
    tensors = sys.modules.get(_TENSORS)
    return any(issubclass(kind, getattr(tensors, name, ())) for name in names)


def _is_annotation(kind: type) -> bool:
    return kind is not torch.Tensor and _is_a(kind, "Mask", "BoundingBoxes", "KeyPoints")


def is_sample(given: Any) -> bool:
    if type(given) in (list, torch.Tensor):
        return False
    kind = type(given)
    return isinstance(given, tuple | Mapping) or _is_a(kind, "Video") or _is_annotation(kind)


def refuse_annotations(caller: str, images: list[Any]) -> None:
    for kind in {*map(type, images)}:
        if _is_annotation(kind):
            raise TypeError(
                f"{caller}: a list is a batch of images, but this has a {kind.__name__}; "
                "give an image and its annotations as a tuple"
            )


def transformed(
    caller: str, sample: Any, transform: Callable[[list[Any]], tuple[list[torch.Tensor], Geometry]]
) -> Any:
    """The sample with its images transformed, its annotations moved alike, and the rest kept."""
    leaves, structure = tree_flatten(sample)
    places = _images_among(caller, leaves)
    results, geometry = transform([leaves[at] for at in places])
    for at, result in zip(places, results, strict=True):
        is_tagged = _is_a(type(leaves[at]), "Image", "Video")
        leaves[at] = sys.modules[_TENSORS].wrap(result, like=leaves[at]) if is_tagged else result
    moved = [
        _moved(caller, leaf, geometry) if _is_annotation(type(leaf)) else leaf for leaf in leaves
    ]
    return tree_unflatten(moved, structure)


def _images_among(caller: str, leaves: list[Any]) -> list[int]:
    """As v2 finds them, but refusing what may be an untagged mask or a batch."""
    tagged = [at for at, leaf in enumerate(leaves) if _is_a(type(leaf), "Image", "Video")]
    pillow = [at for at, leaf in enumerate(leaves) if is_pillow(leaf)]
    plain = [at for at, leaf in enumerate(leaves) if type(leaf) in (torch.Tensor, np.ndarray)]
    places = sorted(tagged + pillow) or plain[:1]
    if not places:
        raise TypeError(f"{caller}: the sample holds no image")
    first = leaves[places[0]]
    sides = set(first.size[::-1] if is_pillow(first) else first.shape[-3:])
    others = [leaves[at] for at in plain if at not in places]
    if len(pillow) > 1 or any(_looks_like_an_image(other, sides) for other in others):
        raise TypeError(
            f"{caller}: a tuple is one sample, but this has several plain images; give a batch as "
            "a list, and wrap a mask in torchvision.tv_tensors.Mask"
        )
    return places


def _looks_like_an_image(array: Any, sides: set[int]) -> bool:
    if array.ndim > 2 and str(array.dtype).endswith("uint8"):
        return True
    return bool(array.ndim > 1 and min(array.shape[-2:]) > 4 and set(array.shape[-2:]) <= sides)


def _moved(caller: str, annotation: Any, geometry: Geometry) -> Any:
    from torchvision.transforms.v2 import functional

    if (sides := list(functional.get_size(annotation))) != geometry.sides:
        raise ValueError(
            f"{caller}: the sample's image has size {tuple(geometry.sides)}, but its "
            f"{type(annotation).__name__} has {tuple(sides)}; they must be the same (height, width)"
        )
    if sides == geometry.box[2:]:
        annotation = functional.resize(annotation, geometry.resized)
    else:
        annotation = functional.resized_crop(annotation, *geometry.box, geometry.resized)
    if geometry.crop != [0, 0, *geometry.resized]:
        annotation = functional.crop(annotation, *geometry.crop)
    return functional.horizontal_flip(annotation) if geometry.flipped else annotation


def common_size(caller: str, sides: list[list[int]]) -> list[int]:
    if any(each != sides[0] for each in sides):
        raise ValueError(f"{caller}: the images of one sample must have one size, got {sides}")
    return sides[0]
