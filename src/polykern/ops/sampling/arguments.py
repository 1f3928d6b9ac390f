"""What the declarations of the two samplers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern.core import options
from polykern.core.dtypes import INTEGERS, DType
from polykern.core.views import Scalar, View


def seed_operand(caller: str, seed: View | Scalar) -> View | Scalar:
    if isinstance(seed, Scalar):
        return seed
    options.dtype(caller, "the dtype of seed", seed.dtype, INTEGERS)
    if seed.size != 1 and (seed.shape, seed.dtype.itemsize) != ((2,), 4):
        raise ValueError(
            f"{caller}: a seed array must hold one integer, or two of 32 bits, "
            f"got {seed.dtype} of shape {seed.shape}"
        )
    return seed.restride([seed.size], seed.strides[-1:] or [1]).pin(sizes=[0])


def per_row(
    caller: str, name: str, option: Any, batch: tuple[int, ...], dtypes: Sequence[DType]
) -> Any:
    """An array broadcast to the batch's shape. Numbers and None stay as they are."""
    if not isinstance(option, View):
        return option
    options.dtype(caller, f"the dtype of {name}", option.dtype, dtypes)
    if not broadcasts(option.shape, batch):
        raise ValueError(
            f"{caller}: {name} must be a number, or have one value for each row, in shape "
            f"{batch}, got shape {option.shape}"
        )
    return option.broadcast_to(batch)


def broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(size in (1, wanted) for size, wanted in pairs)
