"""Reading the photos that `polykern compare` is given."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from polykern.cli import output
from polykern.ops.images import pictures

_SAMPLES = ("chelsea.png", "coffee.png", "camera.png")
_WITHOUT_DECODER = {
    ".heic", ".heif", ".jxl", ".avif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf",
    ".rw2", ".exr", ".hdr", ".svg", ".dcm",
}  # fmt: skip
"""Images that Pillow reads only with a plug-in, if at all. They are named, not passed over."""
_MOST_OBLONG = 100
"""timm resizes the whole image before it crops, so its memory grows with this ratio of sides."""
_WHITES = (255, 1023, 4095, 16383, 65535)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
    suffix = path.suffix.lower()
    kind = Image.registered_extensions().get(suffix)
    return suffix in _WITHOUT_DECODER or kind in (*Image.OPEN, "MPO")  # JPEG's reader opens those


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
            warnings.simplefilter("ignore")  # of damaged metadata
            with Image.open(path) as stored:
                form = f"{stored.width}x{stored.height} {stored.mode}"
                if max(stored.size) > _MOST_OBLONG * min(stored.size):
                    raise UnreadableError(
                        f"it is {stored.width}x{stored.height}, and one side may be at most "
                        f"{_MOST_OBLONG} times the other"
                    )
                stored.load()
                image, levels = _eight_bits(stored)
                turn = _turn(stored)
    except UnidentifiedImageError:
        empty = path.is_file() and not path.stat().st_size
        cause = "the file is empty" if empty else "it is in no image format that Pillow knows"
        raise UnreadableError(cause) from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None
    if turn is None:
        return Photo(str(path), image, form + levels)
    return Photo(str(path), image.transpose(turn), f"{form}{levels}, turned upright")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the metadata again, and fails on any damaged tag."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # as many kinds as the decoders raise
        return None


def _eight_bits(image: Image.Image) -> tuple[Image.Image, str]:
    """The image in RGB, and the range that it was taken to have if it is deeper."""
    pixels = pictures.as_array(image, "RGB", lend=False)
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels), ""
    levels = np.nan_to_num(pixels[..., 0].astype(np.float64), posinf=0, neginf=0)
    low, high = min(levels.min(), 0), levels.max()
    # Cameras and scanners store 10 to 14 bits in 16, so take the narrowest usual range that fits.
    white = next((each for each in (1,) * (image.mode == "F") + _WHITES if high <= each), high)
    grey = Image.fromarray(pictures.eight_bits(levels, white, low))
    return grey.convert("RGB"), f", from {low:g} to {white:g}"
