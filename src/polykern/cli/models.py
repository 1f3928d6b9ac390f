"""A user's own model, named as MODULE:NAME, and a checkpoint for any model."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from polykern.cli import environment, output

HUB_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")

_WRAPPERS = ("module", "_orig_mod")
"""What DistributedDataParallel and torch.compile add to the names."""


def is_own(name: str) -> bool:
    return ":" in name and not name.startswith(HUB_PREFIXES)


def own(name: str) -> nn.Module:
    module, _, attribute = name.rpartition(":")
    imported = environment.import_module(module)
    torch.manual_seed(0)
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), imported)
        found = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # the user's own code
        output.fail(f"cannot make a model of {name}: {error}")
    if not isinstance(found, nn.Module):
        output.fail(f"{name} must give a torch.nn.Module, got {type(found).__name__}")
    return found


def load_checkpoint(model: nn.Module, path: Path) -> None:
    """A timm model gets as many classes as the checkpoint has."""
    saved = _read(path)
    wanted = {_unwrapped(name): name for name in model.state_dict()}
    if saved.keys().isdisjoint(wanted):  # a trainer held the model as an attribute
        prefix = next(iter(saved), "").partition(".")[0]
        saved = {name.removeprefix(f"{prefix}."): tensor for name, tensor in saved.items()}
    head = saved.get(f"{getattr(model, 'pretrained_cfg', {}).get('classifier')}.weight")
    if head is not None and len(head) != model.num_classes:
        model.reset_classifier(len(head))  # type: ignore[operator]
    try:
        model.load_state_dict({wanted.get(name, name): tensor for name, tensor in saved.items()})
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        output.fail(f"{path} does not fit the model: {cause[:200]}{'...' * (len(cause) > 200)}")


def _read(path: Path) -> dict[str, torch.Tensor]:
    import timm.models

    if not path.is_file():
        output.fail(f"cannot read {path}: there is no such file")
    try:
        saved = timm.models.load_state_dict(str(path))  # which unpickles only tensors
    except Exception as error:  # pickle, zipfile and safetensors each have their own
        output.fail(
            f"cannot read {path} ({type(error).__name__}): it must hold a state_dict, from "
            "torch.save or as safetensors, and no other objects"
        )
    nested: Any = saved.get("model_state_dict", saved)
    return {_unwrapped(name): it for name, it in nested.items() if isinstance(it, torch.Tensor)}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
