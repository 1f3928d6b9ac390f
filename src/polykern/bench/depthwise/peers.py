"""Contenders besides eager PyTorch. Each checks its results and returns a time."""

from __future__ import annotations

import importlib.util
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from polykern.bench import timing
from polykern.bench.depthwise.passes import Problem, Reference, torch_passes
from polykern.bench.inductor import MAX_AUTOTUNE
from polykern.bench.tables import PASSES

_JAX_CALLS, _JAX_REPEATS = 10, 3


def compiled_time(problem: Problem, reference: Reference) -> float:
    """The three passes in one graph. Its kernels are replayed from our CUDA graph, not its own."""
    passes = torch_passes(problem.layer, problem.weight)

    def three_passes(x: torch.Tensor, dy: torch.Tensor) -> dict[str, Any]:
        return {name: run(x, dy) for name, run in passes.items()}

    torch.compiler.reset()
    compiled = torch.compile(three_passes, options=MAX_AUTOTUNE, dynamic=False)
    reference.check("torch.compile", compiled(*problem.inputs[0]))
    return timing.graph_time(problem.jobs(compiled))


def jax_time(problem: Problem, reference: Reference) -> float:
    """The three passes on all the inputs in one program, so that the host's time is hidden."""
    import jax

    layer, last = problem.layer, problem.layout == "NHWC"
    geometry = layer.geometry

    def convolve(x: Any, weight: Any) -> Any:
        return jax.lax.conv_general_dilated(
            x,
            weight,
            geometry["stride"],
            [(before, before) for before in geometry["padding"]],
            rhs_dilation=geometry["dilation"],
            dimension_numbers=(problem.layout, "OIHW", problem.layout),
            feature_group_count=layer.channels,
        )

    def three_passes(x: Any, dy: Any, weight: Any) -> tuple[Any, ...]:
        y, pull_back = jax.vjp(convolve, x, weight)
        return y, *pull_back(dy)

    weight = jax.dlpack.from_dlpack(problem.weight.contiguous().clone())
    inputs = [
        [jax.dlpack.from_dlpack(array.movedim(1, -1) if last else array) for array in pair]
        for pair in problem.inputs
    ]
    program = jax.jit(lambda inputs, weight: [three_passes(x, dy, weight) for x, dy in inputs])
    y, dx, dw = map(from_dlpack, program(inputs, weight)[0])
    y, dx = (array.movedim(-1, 1) if last else array for array in (y, dx))
    reference.check("JAX", dict(zip(PASSES, (y, dx, dw), strict=True)))
    return _jax_call_time(lambda: program(inputs, weight)) / len(inputs)


def _jax_call_time(job: timing.Job) -> float:
    import jax

    times = []
    for _ in range(_JAX_REPEATS):
        start = time.perf_counter()
        for _ in range(_JAX_CALLS):
            results = job()
        jax.block_until_ready(results)
        times.append((time.perf_counter() - start) * 1e6 / _JAX_CALLS)
    return min(times)


def gpu_peers() -> dict[str, Callable[[Problem, Reference], float]]:
    """Those that are installed."""
    peers: dict[str, Callable[[Problem, Reference], float]] = {}
    if importlib.util.find_spec("triton"):
        peers["torch.compile"] = compiled_time
    if importlib.util.find_spec("jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        if jax.default_backend() == "gpu":
            peers["JAX"] = jax_time
    return peers


def onnx_runtime_job(problem: Problem, reference: Reference) -> timing.Job | None:
    """The forward pass as a lone Conv node, which on a CPU takes only float32 in NCHW."""
    installed = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    if not installed or problem.layout != "NCHW" or problem.weight.dtype is not torch.float32:
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    layer, x = problem.layer, problem.inputs[0][0].numpy()
    stride, padding, dilation = layer.geometry.values()
    attributes = {"strides": stride, "pads": padding * 2, "dilations": dilation}
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "weight"], ["y"], group=layer.channels, **attributes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(problem.weight.numpy(), "weight")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would spin on the cores that the next contender needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def job() -> Any:
        return session.run(None, {"x": x})[0]

    reference.check("ONNX Runtime", {"forward": torch.from_numpy(job())})
    return job
