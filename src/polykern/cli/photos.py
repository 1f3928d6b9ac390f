"""Reading the photos that `polykern compare` is given."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from polykern.cli import output

_SAMPLES = ("chelsea.png", "coffee.png", "camera.png")


class Photo(NamedTuple):
    name: str
    image: Image.Image
    """Upright, in 8-bit RGB."""
    stored_as: str
    """The file's own size and mode."""


class UnreadableError(Exception):
    pass


def samples() -> list[Photo]:
    """The CC0 photos that ship inside scikit-image."""
    spec = importlib.util.find_spec("skimage")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "data"
    photos, _ = gather([folder / name for name in _SAMPLES], len(_SAMPLES))
    return [photo._replace(name=Path(photo.name).name) for photo in photos]


def is_image_name(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN


def gather(paths: Sequence[Path], most: int) -> tuple[list[Photo], int]:
    """The first `most` photos, and how many more there are.

    A file that was named must be readable. One that was found in a folder is skipped if not.
    """
    photos: list[Photo] = []
    faults, more = [], 0
    for given in paths:
        is_folder = os.path.isdir(given)
        files = list(_images_under(given)) if is_folder else [given]
        if not files:
            faults.append(f"the folder {given} holds no image files")
        for path in files:
            if is_folder and len(photos) == most:
                more += 1
                continue
            try:
                photo = read(path)
            except UnreadableError as error:
                if is_folder:
                    output.warn(f"skipping {path}: {error}")
                else:
                    faults.append(f"cannot read {path}: {error}")
            else:
                more += len(photos) == most
                photos = [*photos, photo][:most]
    for fault in faults[:-1]:
        output.warn(fault)
    if faults or not photos:
        output.fail(faults[-1] if faults else "none of the images could be read")
    return photos, more


def _images_under(folder: Path) -> Iterator[Path]:
    """Hidden files are passed over: macOS leaves a ._NAME.jpg, which is no image, beside each."""

    def cannot_list(error: OSError) -> None:
        output.warn(f"skipping {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=cannot_list):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(is_image_name, paths)


def read(path: Path) -> Photo:
    """The first frame of an image file of any mode."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of damaged metadata, and of dropping transparency
            with Image.open(path) as stored:
                stored.load()
                upright = ImageOps.exif_transpose(stored)
                turned = stored.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
                form = f"{stored.width}x{stored.height} {stored.mode}"
            image = _eight_bits(upright).convert("RGB")
    except UnidentifiedImageError:
        empty = path.is_file() and not path.stat().st_size
        cause = "the file is empty" if empty else "it is in no image format that Pillow knows"
        raise UnreadableError(cause) from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None
    return Photo(str(path), image, f"{form}, turned upright" if turned else form)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which would leave a deep image white or black."""
    if image.mode[0] not in "IF":
        return image
    levels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    low, high = min(levels.min(), 0), levels.max()
    # The 32-bit modes fix no range, so take the narrowest usual one that holds the picture.
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((limit for limit in usual if high <= limit), high)
    return Image.fromarray(np.rint((levels - low) * (255 / (white - low))).astype(np.uint8))
