"""What the declarations of the two samplers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, INTEGERS, DType, u32
from polykern.core.views import Scalar, View
from polykern.ops.sampling.rows import TILE, LogitRows, Rows


def declare_rows(caller: str, weights: View, logits: bool, *given: Any) -> Rows:
    """`given` are the temperature, top_k, top_p and min_p."""
    options.dtype(caller, "the dtype of weights", weights.dtype, FLOATS)
    if weights.ndim == 0 or weights.shape[-1] == 0:
        raise ValueError(f"{caller}: weights need at least one category, got shape {weights.shape}")
    names = "temperature", "top_k", "top_p", "min_p"
    checked = [
        row_option(caller, name, value, weights, INTEGERS if name == "top_k" else FLOATS + INTEGERS)
        for name, value in zip(names, given, strict=True)
    ]
    return (LogitRows if logits else Rows)(weights.aligned(TILE), *checked)


def row_option(caller: str, name: str, value: Any, weights: View, dtypes: Sequence[DType]) -> Any:
    batch = weights.shape[:-1]
    if isinstance(value, View) and value.shape == (*batch, 1):
        value = value.restride(batch, value.strides[:-1])
    return per_row(caller, name, value, batch, dtypes)


def row_seeds_operand(caller: str, seeds: View, batch: tuple[int, ...]) -> View:
    """With a last axis of one integer or two words. They are not broadcast, or rows would agree."""
    options.dtype(caller, "the dtype of row_seeds", seeds.dtype, INTEGERS)
    if seeds.shape == batch:
        seeds = seeds.restride([*batch, 1], [*seeds.strides, 1])
    elif seeds.shape != (*batch, 1) and (seeds.shape, seeds.dtype) != ((*batch, 2), u32):
        raise ValueError(
            f"{caller}: row_seeds must have an integer for each row, in shape {batch}, or two "
            f"uint32 words for each, got {seeds.dtype} of shape {seeds.shape}"
        )
    return seeds.pin(sizes=[-1])


def seed_operand(caller: str, seed: View | Scalar) -> View | Scalar:
    if isinstance(seed, Scalar):
        return seed
    options.dtype(caller, "the dtype of seed", seed.dtype, INTEGERS)
    if seed.size != 1 and (seed.shape, seed.dtype.itemsize) != ((2,), 4):
        raise ValueError(
            f"{caller}: a seed array must hold one integer, or two uint32 words, "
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
