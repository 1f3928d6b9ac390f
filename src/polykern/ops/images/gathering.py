"""Finding the images of a call in memory: a batch, a list, Pillow images, clips, a packed list."""

from __future__ import annotations

import itertools
import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polykern.core.dtypes import DType, as_dtype, u8
from polykern.lang.kernels import NARROW_INDEX_LIMIT
from polykern.ops.images import pictures
from polykern.ops.images import placements as column
from polykern.ops.images.op import preprocess, puts_channels_last
from polykern.ops.images.placements import NDArray, blank
from polykern.ops.images.resampling import Listed
from polykern.runtime import frontend
from polykern.runtime.frontend import Frontend

_LOCATED = column.SOURCE  # what a front end tells of an array: its address, shape and strides
_FROM_PLANES = [0, 2, 3, 1, 5, 6, 4]
_DTYPES: dict[tuple[Frontend, Any], DType] = {}
_NDIM, _DTYPE, _DEVICE = map(operator.attrgetter, ("ndim", "dtype", "device"))


@dataclass(frozen=True)
class Packed:
    """uint8 images (H, W, C) end to end in one array, which goes to a device in one copy."""

    data: Any
    shapes: NDArray
    """(N, 3), on the host."""


@dataclass(slots=True)
class Gathered:
    """Images whose placements are begun. A clip counts as one image, with a row for each frame."""

    front: Frontend
    table: NDArray
    dtype: DType
    channels: int
    arrays: list[Any]
    """The batch with four axes, or each frame of a list. They must outlive the launch."""
    listed: Listed | None = None
    last: bool = True
    """Whether the arrays have their channels last."""
    frames: tuple[int, ...] = ()
    single: bool = False
    pictures: Sequence[Any] = field(default=())
    """The Pillow images, if Pillow does not resize them all as it would their arrays."""

    @property
    def count(self) -> int:
        return len(self.table) // math.prod(self.frames)

    @property
    def sides(self) -> NDArray:
        """The height and width of each image."""
        return self.table[:: math.prod(self.frames), column.SHAPE : column.SHAPE + 2]


class Reading(NamedTuple):
    """How to take what is given."""

    caller: str
    data_format: str | None = None
    mode: str | None = None
    """That Pillow images are converted to. By default they keep their channels, if those agree."""
    indices: bool = False
    """Whether a palette image's own channel may be its indices."""
    eight_bits: bool = False
    colored: bool = False
    """Whether colours are to be adjusted, which takes three channels for red, green and blue."""


def gather(images: Any, reading: Reading) -> Gathered:
    if isinstance(images, Gathered):
        return images
    if isinstance(images, Packed):
        return _packed(images, reading.caller)
    if isinstance(images, list | tuple):
        return _list(images, reading)
    if pictures.is_pillow(images):  # as a list, since its size is likely new and would need a plan
        found = _list([images], reading)
        found.single = True
        return found
    return _batch(images, reading)


def of_shape(shape: Sequence[int], dtype: DType, last: bool, like: Any) -> Gathered:
    """A batch or one image, on the device of `like`, as far as its shape tells."""
    shape = shape if len(shape) > 2 else (*shape, 1) if last else (1, *shape)
    height, width, channels = shape[-3:] if last else (*shape[-2:], shape[-3])
    table, frames = blank(math.prod(shape[:-3]), height, width), tuple(shape[1:-3])
    if 0 in frames:
        raise ValueError(f"preprocess: a clip must have frames, got shape {tuple(shape)}")
    front, single = frontend.find("preprocess", [like]), len(shape) == 3
    return Gathered(front, table, dtype, channels, [like], None, last, frames, single)


def _batch(images: Any, reading: Reading) -> Gathered:
    front = frontend.find(reading.caller, [images])
    view = front.view("images", images)
    if view.ndim < 2:
        raise ValueError(f"{reading.caller}: an image has at least two axes, got {view.shape}")
    last = puts_channels_last(reading.caller, reading.data_format, view.shape)
    leading = [(n, step) for n, step in zip(view.shape[:-3], view.strides, strict=False) if n > 1]
    if any(a[1] != b[0] * b[1] for a, b in itertools.pairwise(leading)) and view.size:
        return _list(list(images), reading)  # since merging the leading axes would copy
    found = of_shape(view.shape, view.dtype, last, images)
    images = _with_channels(images, last)
    if images.ndim != 4:
        found.arrays = [images.reshape((len(found.table), *images.shape[-3:]))]
    return found


def _with_channels(image: Any, last: bool) -> Any:
    return image if image.ndim > 2 else image[..., None] if last else image[None]


def _packed(images: Packed, caller: str) -> Gathered:
    front, shapes = frontend.find(caller, [images.data]), images.shapes
    table, sizes, data = blank(len(shapes)), shapes.prod(axis=1), front.view("", images.data)
    if (data.dtype, data.shape, data.is_dense(-1)) != (
        u8,
        (sizes.sum(),),
        True,
    ) or shapes.min() < 0:
        raise ValueError(f"{caller}: the packed bytes do not match their shapes; use collate")
    table[:, column.ADDRESS] = sizes.cumsum() - sizes + front.address(images.data)
    table[:, column.SHAPE : column.SHAPE + 3] = shapes
    table[:, column.STRIDES : column.STRIDES + 3] = 0, shapes[0, 2], 1
    table[:, column.STRIDES] = shapes[:, 1] * shapes[:, 2]
    listed = Listed(u8, int(shapes[0, 2]), int(sizes.max()) >= NARROW_INDEX_LIMIT)
    return Gathered(front, table, u8, listed.channels, [images.data], listed)


def _list(images: Sequence[Any], reading: Reading) -> Gathered:
    caller, kinds = reading.caller, set(map(type, images))
    if not images:
        raise ValueError(f"{caller}: a list of images must not be empty; a batch may be")
    special: Sequence[Any] = ()
    if not kinds <= frontend.BY_TYPE.keys() and any(map(pictures.is_pillow, images)):
        if all(map(pictures.is_pillow, images)):
            arrays, special = from_pillow(images, reading)
            found = located(arrays, caller, special=special)
            found.dtype = u8 if u8 in dtypes_of(found) else found.dtype  # in which a fill is given
            return found
        images = [_beside_arrays(image, reading) for image in images]
    front = frontend.find(caller, images[:1])
    if len(kinds) > 1 or (len(images) > 1 and not _are_alike(images)):
        _check_alike(caller, front, images)
    last = puts_channels_last(caller, reading.data_format, images[0].shape)
    if {*map(_NDIM, images)} == {3}:
        return located(images, caller, last)
    images, frames = _frames_of(images, last, caller)
    return located(images, caller, last, frames)


def from_pillow(images: Sequence[Any], reading: Reading) -> tuple[list[NDArray], Sequence[Any]]:
    """The arrays, and the images themselves if resizing them takes more than their arrays."""
    mode = reading.mode
    if mode is None:
        bands = {
            "L" if image.mode == "1" or pictures.is_deep(image) else image.mode for image in images
        }
        if len(bands) > 1 or (bands <= {"P", "PA"} and not reading.indices):
            mode = "RGB"
        elif reading.colored and bands <= {"YCbCr", "HSV", "LAB"}:
            raise ValueError(
                f"{reading.caller}: color needs grey or RGB images, got mode {images[0].mode}; "
                "with three means, Pillow images are converted to RGB"
            )
    arrays = [pictures.as_array(image, mode) for image in images]
    if reading.eight_bits:
        arrays = [pictures.eight_bits(a, 65535) if a.dtype == np.uint16 else a for a in arrays]
    return arrays, () if mode or all(map(pictures.resizes_as_array, images)) else images


def _beside_arrays(image: Any, reading: Reading) -> Any:
    if not pictures.is_pillow(image):
        return image
    pixels = pictures.as_array(image, reading.mode or "RGB")
    return (
        pixels
        if puts_channels_last(reading.caller, reading.data_format, ())
        else np.moveaxis(pixels, 2, 0)
    )


def _frames_of(clips: Sequence[Any], last: bool, caller: str) -> tuple[list[Any], tuple[int, ...]]:
    frames = tuple(clips[0].shape[:-3])
    for number, clip in enumerate(clips):
        if clip.ndim < 2:
            raise ValueError(f"{caller}: image {number} needs two axes, got {tuple(clip.shape)}")
        if tuple(clip.shape[:-3]) != frames or 0 in frames:
            raise ValueError(
                f"{caller}: the images must have one number of frames, if any, but image 0 has "
                f"shape {tuple(clips[0].shape)} and image {number} {tuple(clip.shape)}"
            )
    return [
        clip[at] if at else _with_channels(clip, last)
        for clip in clips
        for at in np.ndindex(frames)
    ], frames


def located(
    images: Sequence[Any],
    caller: str,
    last: bool = True,
    frames: tuple[int, ...] = (),
    special: Sequence[Any] = (),
) -> Gathered:
    """Arrays of three axes, of one library and device."""
    front = frontend.find(caller, images[:1])
    arrays, found = front.locate(preprocess, images)
    facts = np.ndarray((len(arrays), _LOCATED), np.int64, struct.pack(f"{len(found)}q", *found))
    table = np.zeros((len(arrays), column.COLUMNS), np.int64)
    table[:, :_LOCATED] = facts if last else facts[:, _FROM_PLANES]
    channels = found[column.SHAPE + 2 * last :: _LOCATED]
    if channels.count(channels[0]) < len(channels):
        odd = next(row for row, count in enumerate(channels) if count != channels[0])
        raise ValueError(
            f"{caller}: the images must have one number of channels, but image 0 has "
            f"{channels[0]} and image {odd // math.prod(frames)} has {channels[odd]}"
        )
    most = found if len(arrays) == 1 else abs(facts.T.copy()).max(axis=1).tolist()
    reach = sum(most[column.SHAPE + a] * abs(most[column.STRIDES + a]) for a in range(3))
    if (dtype := _DTYPES.get(native := (front, arrays[0].dtype))) is None:
        dtype = _DTYPES[native] = front.view("images", arrays[0]).dtype
    listed = Listed(dtype, channels[0], reach >= NARROW_INDEX_LIMIT)
    return Gathered(front, table, dtype, channels[0], arrays, listed, last, frames, False, special)


def dtypes_of(images: Gathered) -> list[DType]:
    """Each row's, if they differ, as only those of Pillow images may. Otherwise nothing."""
    arrays = images.arrays
    if (
        len(arrays) == 1
        or not isinstance(arrays[0], np.ndarray)
        or len({array.dtype for array in arrays}) == 1
    ):
        return []
    return [as_dtype(array.dtype) for array in arrays]


def _are_alike(images: Sequence[Any]) -> bool:
    try:
        dtypes, devices = [*map(_DTYPE, images)], [*map(_DEVICE, images)]  # CuPy's have no hash
    except AttributeError:
        return False
    return dtypes.count(dtypes[0]) == devices.count(devices[0]) == len(images)


def _check_alike(caller: str, front: Frontend, images: Sequence[Any]) -> None:
    first = images[0]
    for number, image in enumerate(images):
        if not front.owns(image):
            raise TypeError(
                f"{caller}: image {number} must be a {front.name} array like image 0, "
                f"got {type(image).__name__}"
            )
        for error, name in ((TypeError, "dtype"), (ValueError, "device")):
            checked = name == "dtype" or front.has_addresses
            if checked and getattr(image, name, None) != getattr(first, name, None):
                raise error(
                    f"{caller}: the images must have one {name}, but image 0 has "
                    f"{getattr(first, name)} and image {number} has {getattr(image, name)}"
                )
