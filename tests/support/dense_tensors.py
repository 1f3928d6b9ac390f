"""For the tests of dense layers that take PyTorch as their reference."""

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def laid_out(tensor, random):
    """Channels last, contiguous, or with gaps."""
    kind, last = random.integers(4), tensor.movedim(1, -1)
    if kind == 0:
        return tensor.contiguous()
    if kind == 1:
        return torch.cat([last, last], -1)[..., : last.shape[-1]].movedim(-1, 1)
    return last.contiguous().movedim(-1, 1)
