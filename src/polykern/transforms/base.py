"""What the transforms share: the forms of input, the last steps, and pickling."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from polykern.core import options
from polykern.core.dtypes import bf16, f32
from polykern.ops.images import pictures
from polykern.ops.images.api import preprocess
from polykern.ops.images.gathering import Gathered, Packed, Reading, gather
from polykern.ops.images.op import PIXELS, puts_channels_last
from polykern.ops.images.scaling import Statistics, constants, per_channel, scale_of
from polykern.transforms import samples

_RANGED = (torch.uint8, torch.uint16, np.dtype(np.uint8), np.dtype(np.uint16))
_TIMM_SHARED = ("input_size", "interpolation", "normalize", "use_prefetcher")
_TIMM_FORMS_LACKING = ("tf_preprocessing", "naflex", "patchify", "separate")


class Transform(ABC):
    """The attributes are the arguments as plain values, which is all that a pickle holds."""

    FORMAT: ClassVar[int]
    method: str
    convention: str

    def _set_last_steps(
        self,
        mean: Any,
        std: Any,
        scale: Any,
        dtype: Any,
        channels_last: Any,
        mode: Any,
        data_format: Any,
    ) -> None:
        caller = type(self).__name__
        self.mean, self.std = _numbers(caller, "mean", mean), _numbers(caller, "std", std)
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"{caller}: mean {self.mean} and std {self.std} differ in length")
        if scale is not None:
            Statistics.of(caller, 0, 1, 1, f32).scaled(caller, scale)
        self.pixel_scale = None if scale is None else float(scale)
        self.dtype = options.dtype(caller, "dtype", dtype, PIXELS).name
        self.channels_last = bool(channels_last)
        self.mode = mode and options.choice(caller, "mode", mode, ("l", "rgb")).upper()
        self.data_format = data_format and options.choice(
            caller, "data_format", data_format, options.DATA_FORMATS
        )

    def __call__(self, *inputs: Any) -> Any:
        given = inputs[0] if len(inputs) == 1 else inputs
        if samples.is_sample(given):
            return samples.transformed(type(self).__name__, given, self._of_sample)
        if isinstance(given, list):
            samples.refuse_annotations(type(self).__name__, given)
        elif not isinstance(given, Packed) and getattr(given, "ndim", 0) < 4:
            return self._of_images([given])[0]  # as a list, so that a new size needs no new plan
        return self._of_images(given)

    @abstractmethod
    def _of_images(self, images: Any) -> torch.Tensor:
        """Of a list or a batch."""

    @abstractmethod
    def _of_sample(self, images: list[Any]) -> tuple[list[torch.Tensor], samples.Geometry]:
        """Of images that are all to be treated alike."""

    def _format_of(self, images: Any) -> str:
        """Tensors have their channels first, as in torchvision, and anything else last."""
        caller = type(self).__name__
        first = images[0] if isinstance(images, list) and images else images
        if isinstance(first, Packed | list) or pictures.is_pillow(first):
            return "channels_last"
        if not isinstance(first, np.ndarray | torch.Tensor):
            kind = type(first).__name__
            raise TypeError(f"{caller}: needs a Pillow image, an array or a tensor, got {kind}")
        if self.pixel_scale is None and not any(first.dtype is each for each in _RANGED):
            raise TypeError(
                f"{caller}: an image must be uint8, got {first.dtype}; with "
                f"{self._SCALE_ARGUMENT}=1 it may be floats from 0 to 1"
            )
        usual = isinstance(first, np.ndarray)
        last = puts_channels_last(caller, self.data_format, first.shape, usual)
        return "channels_last" if last else "channels_first"

    _SCALE_ARGUMENT = "scale"

    def _gathered(self, images: Any, colored: bool = False) -> Gathered:
        mode = self.mode or ("RGB" if 3 in (len(self.mean), len(self.std)) else None)
        indices, shallow = (
            self.method == "nearest" and not colored,
            colored or self.dtype == "uint8",
        )
        caller, data_format = type(self).__name__, self._format_of(images)
        found = gather(images, Reading(caller, data_format, mode, indices, shallow, colored))
        scale_of(caller, self.pixel_scale, found.dtype, self._SCALE_ARGUMENT)
        return found

    def _preprocess(self, images: Any, size: Any, **how: Any) -> torch.Tensor:
        if self.dtype != "uint8":
            how |= {"mean": self.mean, "std": self.std, "scale": self.pixel_scale}
        result = preprocess(
            images,
            size,
            method=self.method,
            convention=self.convention,
            dtype=self.dtype,
            channels_last=self.channels_last,
            **how,
        )
        if isinstance(result, torch.Tensor):
            return result
        if self.dtype == bf16.name:
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": self.FORMAT, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > self.FORMAT:
            raise ValueError(
                f"this {type(self).__name__} was pickled by a later polykern, in format "
                f"{state['format']}; this release reads format {self.FORMAT}, so upgrade it"
            )
        vars(self).update({name: value for name, value in state.items() if name != "format"})

    def __repr__(self) -> str:
        shown = {
            self._SCALE_ARGUMENT if name == "pixel_scale" else name: value
            for name, value in vars(self).items()
            if value is not None and not name.startswith("_")
        }
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"


def _numbers(caller: str, name: str, given: Any) -> tuple[float, ...]:
    values = constants(caller, given)
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    per_channel(caller, name, values, max(len(values), 1), f32)
    return tuple(np.ravel(values).astype(float).tolist())


def timm_config(caller: str, given: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """A model's data config, with `input_size` as (height, width), and a `mode` and a `dtype`.

    What `create_transform` takes for both training and evaluation is moved here from `changes`.
    """
    channels = None
    if not isinstance(given, Mapping):
        if not hasattr(given, "pretrained_cfg"):
            kind = type(given).__name__
            raise TypeError(f"{caller}: config must be a timm model or its data config, got {kind}")
        channels = getattr(given, "in_chans", None)
        from timm.data.config import resolve_model_data_config

        given = resolve_model_data_config(given)
    channels = channels or _channels(changes.get("input_size"), given.get("input_size"))
    names = *_TIMM_SHARED, *_TIMM_FORMS_LACKING
    given = {**given, **{name: changes.pop(name) for name in names if name in changes}}
    refuse_steps(caller, given, [name for name in _TIMM_FORMS_LACKING if given.get(name)])
    if missing := [k for k in ("input_size", "interpolation", "mean", "std") if k not in given]:
        raise ValueError(f"{caller}: the config lacks {', '.join(missing)}")
    sides = given["input_size"]
    *_, height, width = (sides, sides) if isinstance(sides, int) else sides
    gives_pixels = given.get("use_prefetcher") or not given.get("normalize", True)
    config: dict[str, Any] = given | {
        "input_size": (height, width),
        "mode": {1: "L", 3: "RGB"}.get(channels),
        "dtype": "uint8" if gives_pixels else "float32",
    }
    if channels == 1:  # a model that was made for grey keeps its architecture's three statistics
        config |= {name: float(np.mean(given[name])) for name in ("mean", "std")}
    return config


def _channels(*sizes: Any) -> int:
    return next((int(size[0]) for size in sizes if np.shape(size) == (3,)), 0)


def refuse_steps(caller: str, config: Mapping[str, Any], names: list[str]) -> None:
    if names:
        steps = ", ".join(f"{name}={config[name]!r}" for name in names)
        raise ValueError(f'{caller}: cannot do {steps}; other steps can follow dtype="uint8"')
