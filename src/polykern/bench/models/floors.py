"""The least time that a network's convolutions and linear layers could take."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from polykern.bench.arithmetic_peak import arithmetic_floor
from polykern.bench.models.networks import Task
from polykern.bench.timing import graph_time, memory_floor

NOTES = {
    "cuda": "The floor has each convolution and linear layer move its input and output, or do its "
    "products at cuBLAS's best rate if that is longer; three times over in training.",
    "cpu": "The floor is the multiply-adds of the convolutions and linear layers at the measured "
    "peak; three times over in training.",
}
_LAYERS = torch.conv1d, torch.conv2d, torch.conv3d, torch.nn.functional.linear
_MATRIX_SIDE = 4096


class _Census(TorchFunctionMode):
    def __init__(self) -> None:
        self.layers: list[tuple[int, int]] = []
        """The elements that each moves, and its multiply-adds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LAYERS:
            x, weight = args[:2]
            self.layers.append((x.numel() + result.numel(), result.numel() * weight[0].numel()))
        return result


def floor_ms(task: Task) -> float:
    model = copy.deepcopy(task.model).eval()
    with torch.no_grad(), _Census() as census:
        model(task.batch[:1])
    if task.device == "cpu":
        image = arithmetic_floor(sum(products for _, products in census.layers), "cpu")
    else:
        rate = _products_per_microsecond(task.dtype)
        image = sum(
            max(memory_floor(elements * task.dtype.itemsize, "cuda"), products / rate)
            for elements, products in census.layers
        )
    return image * len(task.batch) * (3 if task.training else 1) / 1e3


@functools.cache
def _products_per_microsecond(dtype: torch.dtype) -> float:
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device="cuda")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")  # cuDNN's convolutions use TF32 by default
    try:
        return _MATRIX_SIDE**3 / graph_time([lambda: matrix @ matrix] * 4)
    finally:
        torch.set_float32_matmul_precision(before)
