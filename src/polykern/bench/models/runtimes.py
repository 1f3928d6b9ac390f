"""A model exported to ONNX, under the runtimes that serve on a CPU, at their best settings."""

from __future__ import annotations

import importlib.util
import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Served = Callable[[torch.Tensor], list[torch.Tensor]]

_NEEDS = {"ONNX Runtime": ("onnx", "onnxruntime"), "OpenVINO": ("onnx", "openvino")}


def installed() -> list[str]:
    return [name for name, needs in _NEEDS.items() if all(map(importlib.util.find_spec, needs))]


def _exported(model: nn.Module, batch: torch.Tensor) -> bytes:
    """The tracing exporter folds batch norms, and takes a tenth of the newer one's time."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (batch,), file, input_names=["batch"], dynamo=False)
    return bytes(file.getvalue())


def onnx_runtime(model: nn.Module, batch: torch.Tensor) -> Served:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a call, but not afterwards, on the next contender's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        _exported(model, batch), options, providers=["CPUExecutionProvider"]
    )
    return lambda x: list(map(torch.from_numpy, session.run(None, {"batch": x.numpy()})))


def openvino(model: nn.Module, batch: torch.Tensor) -> Served:
    core = importlib.import_module("openvino").Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # it would choose bfloat16 where the CPU has it
    }
    compiled = core.compile_model(core.read_model(_exported(model, batch)), "CPU", settings)
    request = compiled.create_infer_request()
    return lambda x: [
        torch.from_numpy(it) for it in request.infer([x.numpy()], share_inputs=True).values()
    ]
