"""Making an untrained model fit to be checked."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TINY = 1e-3


@torch.no_grad()
def perturb(model: nn.Module) -> None:
    """Scales that start at or near zero would hide whole branches.

    Batch norms' biases become positive. At zero, every layer amplifies the rounding before it.
    """
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.numel() and weight.is_floating_point() and weight.min() == weight.max():
                noise = torch.rand(weight.shape, generator=generator).to(weight)
                if isinstance(module, _BATCH_NORMS) and name == "bias":
                    weight.copy_(0.5 + noise)
                else:
                    spread = 0.5 if weight.squeeze().ndim < 2 else weight[0].numel() ** -0.5
                    weight.add_(spread * (noise - 0.5 * (weight.abs().max() > _TINY)))


@torch.no_grad()
def calibrate(model: nn.Module, *batch: torch.Tensor) -> None:
    """Give batch norms the statistics of a batch. With the initial ones, activations die out."""
    norms = [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    momenta = [norm.momentum for norm in norms]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(*batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
        if norm.running_var is not None:  # a few images leave some channels nearly constant
            norm.running_var.add_(0.1 * norm.running_var.mean())


@torch.no_grad()
def switch_off_randomness(model: nn.Module, batch: torch.Tensor) -> int:
    """Put each module that draws random numbers, on the CPU, in eval mode. Gives their count."""
    states: list[torch.Tensor] = []
    random: set[nn.Module] = set()

    def leave(module: nn.Module, *_: Any) -> None:
        if not torch.equal(before := states.pop(), torch.get_rng_state()):
            random.add(module)
            torch.set_rng_state(before)  # so that its callers are not blamed

    statistics = [buffer.clone() for buffer in model.buffers()]
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            enter = module.register_forward_pre_hook(
                lambda *_: states.append(torch.get_rng_state())
            )
            stack.enter_context(enter)
            stack.enter_context(module.register_forward_hook(leave))
        model(batch)
    for buffer, before in zip(model.buffers(), statistics, strict=True):
        buffer.copy_(before)
    for module in random:
        module.training = False
    return len(random)
