"""What `polykern compare` works on: a model, photos, and the settings that were left open."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from torch import nn

from polykern.bench.models.networks import has_fast_bfloat16, usual_batch
from polykern.cli import environment, models, output, photos
from polykern.cli.compare import DEFAULT_MODEL


@dataclass(frozen=True)
class Request:
    model: str
    images: tuple[Path, ...]
    pretrained: bool
    device: str
    dtype: str | None
    layout: str | None
    batch_size: int | None
    image_size: int | None
    checkpoint: Path | None
    input_shape: tuple[int, ...] | None
    torch_compile: bool


@dataclass(frozen=True)
class Subject:
    request: Request
    model: nn.Module
    data_config: dict[str, Any]
    dtype: torch.dtype
    batch_size: int
    photos: list[photos.Photo]
    notes: list[str]
    """The choices that were made for the user."""

    @property
    def weights(self) -> str:
        request = self.request
        if request.checkpoint or request.pretrained:
            return "checkpoint" if request.checkpoint else "pretrained"
        return "own" if models.is_own(request.model) else "seeded"

    @property
    def is_trained(self) -> bool:
        """A batch norm that has statistics shows that a user's own model is."""
        means = (getattr(module, "running_mean", None) for module in self.model.modules())
        has_statistics = any(mean is not None and mean.any() for mean in means)
        return has_statistics or self.weights in ("checkpoint", "pretrained")


def prepare(request: Request, step: Callable[[str], None]) -> Subject:
    if _is_image(request.model):
        request = replace(
            request, model=DEFAULT_MODEL, images=(Path(request.model), *request.images)
        )
    is_own = models.is_own(request.model)
    if is_own and request.pretrained:
        output.fail("--pretrained is for timm's models; --checkpoint loads weights into your own")
    if not is_own:
        request = replace(request, model=known_name(request.model))
    notes = []
    fast = has_fast_bfloat16(request.device)
    without = "float16" if request.device == "cuda" else "float32"
    dtype = getattr(torch, request.dtype or ("bfloat16" if fast else without))
    if request.dtype is None and not fast:
        notes.append(f"The dtype is {without}, as PyTorch has no fast bfloat16 on this hardware.")
    batch_size = request.batch_size or usual_batch(request.device, dtype)

    found: list[photos.Photo] = []
    if request.input_shape:
        batch_size, more = request.input_shape[0], 0
    elif request.images:
        found, more = photos.gather(request.images, batch_size)
    else:
        environment.require("compare, to have photos of its own,", "skimage")
        found, more = photos.samples()[:batch_size], 0
    if more:
        notes.append(
            f"The batch holds the first {len(found)} of {len(found) + more} images; "
            "--batch-size takes more."
        )
    step(f"{'fetching' if request.pretrained else 'building'} {request.model}")
    if is_own:
        model = models.own(request.model)
    else:
        side = request.input_shape[-1] if request.input_shape else request.image_size
        model = build(request.model, side, pretrained=request.pretrained)
    if request.checkpoint:
        models.load_checkpoint(model, request.checkpoint)
    config = resolve_model_data_config(model)
    if request.image_size:
        config["input_size"] = (config["input_size"][0], request.image_size, request.image_size)
    if found and (channels := config["input_size"][0]) != 3:
        output.fail(
            f"{request.model} takes {channels} channels, not RGB photos; give --input-shape"
        )
    return Subject(request, model, config, dtype, batch_size, found, notes)


def _is_image(first_argument: str) -> bool:
    """The model may be left out, so that the first argument is already an image."""
    if first_argument.startswith(models.HUB_PREFIXES) or timm.is_model(first_argument):
        return False
    return os.path.exists(first_argument) or photos.is_image_name(Path(first_argument))


def known_name(given: str) -> str:
    if given.startswith(models.HUB_PREFIXES):
        return given
    name = given.strip().removeprefix("timm/")
    architecture, dot, tag = name.partition(".")
    architecture = architecture.lower().replace("-", "_")
    if not timm.is_model(architecture):
        if os.sep in name:
            output.fail(f"{given!r} is neither a timm model nor a file or folder")
        known = timm.list_models()
        close = [n for n in known if architecture and n.startswith(architecture)][:3]
        close = close or difflib.get_close_matches(architecture, known)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        output.fail(f"timm has no model {given!r}.{hint} timm.list_models() lists them all.")
    return architecture + dot + tag


def build(name: str, image_size: int | None, *, pretrained: bool) -> nn.Module:
    torch.manual_seed(0)
    try:
        config = timm.get_pretrained_cfg(name)
        fixed = image_size and config and config.fixed_input_size
        sized: dict[str, Any] = {"img_size": image_size} if fixed else {}
        return timm.create_model(name, pretrained=pretrained, **sized)
    except Exception as error:  # timm, the hub's client and the network each have their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        advice = " Without --pretrained it needs no download." if pretrained else ""
        output.fail(f"timm could not load {name}: {cause.rstrip('.')}.{advice}")
