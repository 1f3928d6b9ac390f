"""`polykern compile`: its options. The work needs LLVM, and is in `compilation`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from polykern.cli import environment, output
from polykern.cli.compare import input_shape, layout_name
from polykern.core.dtypes import as_dtype


def compile(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A timm model, or MODULE:NAME of a PyTorch module or a function that makes one.",
            show_default="every operator, pass and dtype",
        ),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            help="x86-64, avx2, avx512, aarch64, or sm_75 to sm_121. May be repeated.",
            show_default="this machine's GPU, or else its CPU",
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--input-shape",
            "--shape",
            "-s",
            metavar="N,C,H,W",
            help="The model's input. May be repeated.",
            show_default="one image of a timm model's own size",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32 or float64; or bfloat16 or float16, which run under autocast.",
            show_default="float32, or with no model all",
        ),
    ] = None,
    autocast: Annotated[
        bool, typer.Option(help="Without it, a 16-bit dtype is that of the weights too.")
    ] = True,
    input_dtype: Annotated[
        str | None,
        typer.Option(help="For a model that takes integers.", show_default="the weights'"),
    ] = None,
    layout: Annotated[str, typer.Option(help="nchw, or nhwc for channels_last.")] = "nchw",
    training: Annotated[
        bool, typer.Option("--training/--inference", help="Whether to add the backward pass.")
    ] = False,
    backend: Annotated[
        bool, typer.Option("--backend", help='For torch.compile(model, backend="polykern").')
    ] = False,
    freeze: Annotated[bool, typer.Option("--freeze", help="For polykern.torch.freeze.")] = False,
    folder: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The directory to fill.", show_default="the cache"),
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Also compile this module's examples."),
    ] = None,
    as_json: environment.JsonOption = False,
) -> None:
    """Compile kernels into the cache for a target, which need not be present."""
    precision = None if dtype is None else environment.dtype_name(dtype)
    order, sizes = layout_name(layout), [input_shape(shape) for shape in shapes or ()]
    if freeze and (backend or training):
        output.fail("--freeze is for inference, and takes neither --backend nor --training")
    if model is None and (
        backend or freeze or sizes or training or input_dtype or order != "NCHW" or not autocast
    ):
        output.fail("only --target, --dtype, --output and --import apply when no model is named")
    from polykern.cli import compilation

    chosen = compilation.targets(targets or [])
    for module in modules or ():
        environment.import_module(module)
    progress = output.Progress()
    subject: compilation.Subject | None = None
    with compilation.filling(folder) as filled, progress.shown():
        if model is not None:
            environment.require("compile, with a model,", "torch")
            progress.step(f"building {model}")
            from polykern.cli import dry_runs, real_runs

            settings = dry_runs.Settings(
                precision or "float32", autocast, _input_dtype(input_dtype), order, training
            )
            if backend or freeze:
                subject = real_runs.Subject(model, sizes, settings, frozen=freeze)
            else:
                subject = dry_runs.Subject(model, sizes, settings)
        reports = [compilation.run(each, subject, precision, progress) for each in chosen]
    compilation.show(filled, reports, as_json=as_json)


def _input_dtype(given: str | None) -> str | None:
    try:
        return given and as_dtype(given.removeprefix("torch.")).name
    except TypeError as error:
        output.fail(f"--input-dtype: {error}")
