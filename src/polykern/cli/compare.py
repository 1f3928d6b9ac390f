"""`polykern compare`: its options. The work needs PyTorch, and is in `comparison`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from polykern.cli import environment, output

DEFAULT_MODEL = "efficientnet_b0"

_LAYOUTS = {"nchw": "NCHW", "nhwc": "NHWC", "channels_first": "NCHW", "channels_last": "NHWC"}


def layout_name(given: str) -> str:
    order = _LAYOUTS.get(given.lower().replace("-", "_"))
    if order is None:
        output.fail(f"--layout must be nchw or nhwc, got {given!r}")
    return order


def compare(
    model: Annotated[str, typer.Argument(help="The name of a timm model.")] = DEFAULT_MODEL,
    images: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[IMAGE]...",
            help="Image files, or folders of them.",
            show_default="three photos from scikit-image",
            readable=False,
        ),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Download real weights, in place of seeded ones.")
    ] = False,
    device: environment.DeviceOption = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32 or float64; or bfloat16 or float16, which run under autocast.",
            show_default="bfloat16 where the hardware has it",
        ),
    ] = None,
    layout: Annotated[str, typer.Option(help="nchw, or nhwc for channels_last.")] = "nchw",
    batch_size: Annotated[
        int | None,
        typer.Option(
            "--batch-size",
            "-b",
            min=1,
            help="The photos are repeated to fill it.",
            show_default="up to 128 on a GPU, up to 8 on a CPU",
        ),
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=1, help="The model's input, in pixels.", show_default="the model's own"),
    ] = None,
    threads: environment.ThreadsOption = None,
    as_json: environment.JsonOption = False,
) -> None:
    """Run photos through a timm model, stock PyTorch beside polykern: agreement and times.

    Exits with 1 if a depthwise layer's output or gradients disagree with a float64 reference.
    """
    order = layout_name(layout)
    precision = None if dtype is None else environment.dtype_name(dtype)
    environment.require("compare", "torch", "torchvision", "timm", "PIL")

    progress = output.Progress()
    with progress.shown():
        progress.step("loading PyTorch and timm")
        from polykern.cli import comparison, findings, subjects

        kind = environment.use_device(device, threads)
        request = subjects.Request(
            model, tuple(images or ()), pretrained, kind, precision, order, batch_size, image_size
        )
        found = comparison.run(subjects.prepare(request, progress.step), progress.step)
    if as_json:
        output.show_json(findings.as_document(found))
    else:
        findings.show(found)
    if found.faults:
        output.fail(f"disagreement: {'; '.join(found.faults)}", output.DISAGREEMENT)
