"""A GPU's rules depend on sizes that the interpreter cannot run, so these only plan and trace."""

import pytest
import torch

import polykern as pk
from polykern.backends.interpreter import Interpreter
from polykern.bench.models import zoo
from polykern.core.targets import cuda_target
from polykern.runtime import hooks
from polykern.torch.compiling.executables import Instance
from polykern.torch.compiling.tensors import geometry_of
from tests.support.processes import LONG

MODELS = "resnet50", zoo.DETECTOR, zoo.CONFORMER, "convnextv2_atto", "efficientnet_b0"


def planned_kernels(monkeypatch, model, batch):
    """Those of both passes, traced. Each span gives empty tensors."""
    kernels = []

    def forward(instance, tensors, addresses):
        passes = [(instance._executable.forward, instance.sizing)]
        passes += [(it.launcher, it.sizing) for it in instance.passes.values()]
        kernels.extend(it for launcher, sizing in passes for it in launcher.missing_kernels(sizing))
        return [
            torch.empty_strided(*geometry_of(it.layout)[:2], dtype=getattr(torch, it.dtype.name))
            for it in instance.program.outputs
        ]

    monkeypatch.setattr(Instance, "forward", forward)
    with (
        hooks.use_backend(Interpreter(cuda_target(90))),
        torch.autocast("cpu", torch.bfloat16),
    ):
        assert pk.explain(torch.compile(model, backend="polykern"), batch).fused
    torch.compiler.reset()
    return kernels


@pytest.mark.parametrize("name", MODELS if LONG else MODELS[:1])
def test_a_training_step_of_128_images_has_a_plan(name, monkeypatch):
    model, shape = zoo._build(name, 224)
    kernels = planned_kernels(monkeypatch, model, torch.empty(128, *shape))
    assert any("dense_warpgroups" in kernel.name for kernel in kernels)
