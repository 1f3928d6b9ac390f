"""Whether a contender's results are as near to a more precise run as stock PyTorch's are."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from polykern.bench.models.networks import Contender, Network, Results, Task

ERROR_OVER_STOCK = 3
SLACK = {torch.bfloat16: 5e-2, torch.float16: 5e-2, torch.float32: 2e-2, torch.float64: 1e-6}
"""Of a tensor's size. A value that rounds to the other side of a ReLU moves gradients this far."""


class Verdict(NamedTuple):
    errors: dict[str, float]
    """For each kind of result, the norm of the differences over that of the reference."""
    fault: str | None


def reference_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize == 2 else torch.float64


def reference(task: Task) -> Results:
    precise = task._replace(dtype=reference_dtype(task.dtype))
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return Network(precise, Contender("PyTorch", "NCHW")).results()


def judge(found: Results, stock: Results, exact: Results, dtype: torch.dtype) -> Verdict:
    errors, faults = {}, []
    for kind, tensors in exact.items():
        sizes = {name: _norm(tensor) for name, tensor in tensors.items()}
        misses = {name: _norm(found[kind][name] - tensor) for name, tensor in tensors.items()}
        whole = math.hypot(*sizes.values())
        errors[kind] = math.hypot(*misses.values()) / whole if whole else max(misses.values())
        # Some gradients are zero but for rounding, as that of a bias before a batch norm is.
        typical = whole / math.sqrt(max(1, sum(tensor.size for tensor in tensors.values())))
        for name, tensor in tensors.items():
            size = max(sizes[name], typical * math.sqrt(tensor.size))
            allowed = ERROR_OVER_STOCK * _norm(stock[kind][name] - tensor) + SLACK[dtype] * size
            if math.isfinite(allowed) and not misses[name] <= allowed:
                faults.append(f"{name} among the {kind}")
    if not faults:
        return Verdict(errors, None)
    others = f", and {len(faults) - 1} more" if faults[1:] else ""
    return Verdict(errors, f"is wrong in {faults[0]}{others}")


def is_finite(results: Results) -> bool:
    return all(np.isfinite(it).all() for tensors in results.values() for it in tensors.values())


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest difference over the largest value. A NaN anywhere makes it infinite."""
    difference = (result.double() - reference).abs().max().item()
    largest = max(reference.abs().max().item(), torch.finfo(result.dtype).tiny)
    return float(difference / largest) if math.isfinite(difference) else math.inf


def _norm(array: NDArray[Any]) -> float:
    return float(np.linalg.norm(array.ravel(order="K")))
