"""The Flax layer beside flax.linen.Conv, both under jax.jit."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polykern.bench import timing
from polykern.bench.depthwise.comparison import usual_batch
from polykern.bench.depthwise.shapes import COMMON, TINY, Layer
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.core.dtypes import as_dtype

_TITLE = "Flax depthwise layers"
_QUEUED_CALLS = 10
# Of the largest value, by the item size of the inputs.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-10}

Jobs = dict[str, timing.Job]


def run(settings: Settings) -> Iterator[Table]:
    # PyTorch measures the floor, so JAX must not take most of the GPU's memory as it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if importlib.util.find_spec("flax") is None:
        yield Table(_TITLE, notes=["Not measured: pip install 'polykern[flax]'."])
        return
    import jax

    try:
        device = jax.devices(settings.device)[0]
    except RuntimeError:
        yield Table(_TITLE, notes=["Not measured: this JAX has no CUDA plug-in."])
        return
    batch, on_gpu = usual_batch(settings), settings.device == "cuda"
    for dtype in settings.dtypes or ("bfloat16" if on_gpu else "float32",):
        with jax.default_device(device), jax.enable_x64(dtype == "float64"):
            layers = [TINY] if settings.quick else COMMON[settings.device]
            rows = [measure(layer, batch, dtype, settings) for layer in layers]
        notes = [
            f"JAX {jax.__version__}. A layer is channels, size, kernel, stride, with a bias. A "
            "step is the forward pass and the three gradients. The floor is the forward pass's."
        ]
        yield Table(f"{_TITLE}, {dtype}, NHWC, batch {batch}", rows, notes)


def measure(layer: Layer, batch: int, dtype: str, settings: Settings) -> dict[str, Any]:
    settings.progress(f"Flax layer {layer}, {dtype}")
    nbytes = batch * layer.elements() * as_dtype(dtype).itemsize
    on_gpu = settings.device == "cuda"
    copies, queued = (timing.copies_beyond_cache(nbytes), _QUEUED_CALLS) if on_gpu else (1, 1)
    times = timing.race(checked_jobs(layer, batch, dtype, copies, queued))
    row: dict[str, Any] = {"layer": str(layer)}
    row["floor us"] = timing.memory_floor(nbytes, settings.device)
    for name in ("forward", "step"):
        theirs, ours = (times[f"{who} {name}"] / copies / queued for who in ("Flax", "polykern"))
        row |= {f"Flax {name} us": theirs, f"polykern {name} us": ours}
        row[f"{name} speed-up"] = theirs / ours
    return row


def checked_jobs(layer: Layer, batch: int, dtype: str, copies: int, queued: int) -> Jobs:
    """Each job makes `queued` calls and waits. A call runs the layer on `copies` inputs."""
    import flax.linen
    import jax
    import jax.numpy as jnp

    import polykern.flax

    def built(conv: Any, dtype: str, **more: Any) -> Any:
        shape = layer.features, layer.taps, layer.stride
        return conv(*shape, feature_group_count=layer.channels, dtype=dtype, **more).apply

    def repeated(function: Callable[..., Any]) -> Any:
        return jax.jit(lambda inputs: [function(*each) for each in inputs])

    wide, rng = "float64" if dtype == "float64" else "float32", np.random.default_rng(0)

    def draw(dtype: str, *shape: int) -> Any:
        return rng.standard_normal(shape, np.float32).astype(as_dtype(dtype).numpy)

    kernel, bias = draw(wide, *layer.taps, 1, layer.features), draw(wide, layer.features)
    x = draw(dtype, batch, layer.size, layer.size, layer.channels)
    dy = draw(dtype, batch, layer.out, layer.out, layer.features)
    on_host = {"params": {"kernel": kernel, "bias": bias}}, x, dy
    inputs = [jax.device_put(on_host) for _ in range(copies)]

    def job(compiled: Any) -> Any:
        for _ in range(queued):
            results = compiled(inputs)
        return jax.block_until_ready(results[-1])

    jobs = Jobs()
    for who, conv in (("Flax", flax.linen.Conv), ("polykern", polykern.flax.Conv)):
        for name, function in (("forward", _forward), ("step", _step)):
            compiled = repeated(functools.partial(function, built(conv, dtype)))
            jobs[f"{who} {name}"] = functools.partial(job, compiled)
    found = {name: each() for name, each in jobs.items()}

    @jax.jit
    def largest_error(given: Any, results: Any) -> Any:
        y, gradients = _step(built(flax.linen.Conv, wide, precision="highest"), *given)
        pairs = zip(*map(jax.tree.leaves, (results, (y, y, gradients))), strict=True)
        return jnp.stack(
            [abs(ours - exact).max() / abs(exact).max() for ours, exact in pairs]
        ).max()

    error = float(largest_error(inputs[0], (found["polykern forward"], found["polykern step"])))
    if not error <= _TOLERANCES[x.dtype.itemsize]:
        raise WrongResultError(f"the Flax layer {layer} in {dtype} is off by {error:.1e}")
    return jobs


def _forward(apply: Any, parameters: Any, x: Any, dy: Any) -> Any:
    return apply(parameters, x)


def _step(apply: Any, parameters: Any, x: Any, dy: Any) -> Any:
    import jax

    y, pull_back = jax.vjp(apply, parameters, x)
    return y, pull_back(dy.astype(y.dtype))
