"""Choosing the modules of a model, and their methods, that polykern takes over."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from polykern.frontends.torch.private import ConvNd
from polykern.torch.accelerating import calls, overrides, reach

Model = TypeVar("Model", bound=nn.Module)

_TARGETS = [*calls.FORMS, *(getattr(torch.ops.aten, each.__name__) for each in calls.FORMS)]


def accelerate(model: Model, *, watch: Iterable[nn.Module] = ()) -> Model:
    """Run the model's depthwise convolutions on polykern. Works in place and returns `model`.

    It takes `nn.Conv1d` to `nn.Conv3d`, `nn.ConvTranspose1d` to `nn.ConvTranspose3d`, their
    subclasses, and the calls that any module's own code makes to their functional forms.
    Classes, parameters, buffers, hooks and the state_dict stay as they are. A call that polykern
    cannot take goes to PyTorch, and `report(model)` says why. Call it again after adding layers.

    Args:
        model: Any module, on any device.
        watch: Modules whose `forward` convolves in a way that reading their code cannot show,
            such as through a function that is passed to the model as an argument.
    """
    modules = modules_of("accelerate", model).values()
    watched = {id(module) for module in ([watch] if isinstance(watch, nn.Module) else watch)}
    if not watched <= set(map(id, modules)):
        raise ValueError("accelerate: watch must hold modules of the model")
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            _take_over(module, id(module) in watched)
    return model


def _take_over(module: nn.Module, is_watched: bool) -> None:
    before = overrides.takeover_of(module)
    overrides.remove_overrides(module)
    methods = {name for name, reason in convolving_methods(module).items() if reason is None}
    if isinstance(module, ConvNd) and not not_depthwise(module):  # even if PyTorch is patched
        methods.add("forward" if module.transposed else "_conv_forward")
    if is_watched:
        methods.add("forward")
    if "forward" in methods and "forward" in vars(module):
        methods = methods - {"forward"} | {"_call_impl"}
    overrides.override(module, methods)
    if before and (after := overrides.takeover_of(module)):
        after.outcomes = before.outcomes


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    for module in modules_of("restore", model).values():
        overrides.remove_overrides(module)
    return model


def modules_of(caller: str, model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules())


def convolving_methods(module: nn.Module) -> dict[str, str | None]:
    """Each method that can convolve, with the reason for leaving it alone, if there is one."""
    reasons: dict[str, str | None] = {}
    for name, found in reach.methods_reaching(module, *_TARGETS).items():
        if name == "__call__":  # Python looks it up on the class alone
            reasons[name] = "it convolves in __call__, which cannot be taken over; use forward"
        elif found.reads_own_groups:
            reasons[name] = not_depthwise(module)
        else:
            reasons[name] = None if found.passes_groups else calls.DENSE
    return reasons


def not_depthwise(module: nn.Module) -> str | None:
    """Judged from the attributes that a layer has, and that modules which imitate one have too."""
    groups, channels, features = (
        getattr(module, name, None) for name in ("groups", "in_channels", "out_channels")
    )
    if type(groups) is not int or groups < 1:
        return None
    if type(channels) is not int or type(features) is not int or channels % groups:
        return calls.DENSE if groups == 1 else None
    # A lazy layer has no input channels until its first call.
    return calls.not_depthwise(channels or groups, features, groups)
