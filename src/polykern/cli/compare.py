"""`polykern compare`: its options. The work needs PyTorch, and is in `comparison`."""

from __future__ import annotations

import re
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


def input_shape(given: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", given.lower().strip(" ,()[]"))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        output.fail(f"--input-shape takes positive sizes, such as 8,3,224,224; got {given!r}")
    return tuple(map(int, sizes))


def compare(
    model: Annotated[
        str,
        typer.Argument(
            help="A timm model, or MODULE:NAME of a PyTorch module or a function that makes one."
        ),
    ] = DEFAULT_MODEL,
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
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A state_dict to load.", readable=False)
    ] = None,
    torch_compile: Annotated[
        bool,
        typer.Option("--torch-compile", help="Add PyTorch's own back end, which takes minutes."),
    ] = False,
    device: environment.DeviceOption = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32 or float64; or bfloat16 or float16, which run under autocast.",
            show_default="bfloat16 where the hardware has it",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(help="nchw, or nhwc for channels_last.", show_default="stock's faster one"),
    ] = None,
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
    shape: Annotated[
        str | None,
        typer.Option("--input-shape", "-s", metavar="N,C,...", help="Feed noise, not photos."),
    ] = None,
    threads: environment.ThreadsOption = None,
    as_json: environment.JsonOption = False,
) -> None:
    """Train and run a model on stock PyTorch and on polykern: agreement, times and memory.

    Exits with 1 if polykern's outputs, gradients or statistics disagree with a precise reference.
    """
    order = None if layout is None else layout_name(layout)
    sizes = None if shape is None else input_shape(shape)
    if sizes and (images or batch_size or image_size):
        output.fail("--input-shape takes the place of images, --batch-size and --image-size")
    precision = None if dtype is None else environment.dtype_name(dtype)
    environment.require("compare", "torch", "torchvision", "timm", "PIL")

    progress = output.Progress()
    with progress.shown():
        progress.step("loading PyTorch and timm")
        from polykern.cli import comparison, findings, subjects

        kind = environment.use_device(device, threads)
        request = subjects.Request(
            model,
            tuple(images or ()),
            pretrained,
            kind,
            precision,
            order,
            batch_size,
            image_size,
            checkpoint,
            sizes,
            torch_compile,
        )
        found = comparison.run(subjects.prepare(request, progress.step), progress.step)
    if as_json:
        output.show_json(findings.as_document(found))
    else:
        findings.show(found)
    if found.faults:
        output.fail(f"disagreement: {'; '.join(found.faults)}", output.DISAGREEMENT)
