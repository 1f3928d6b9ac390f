"""An accelerated model under PyTorch's compilers and transforms, and exported to ONNX."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from polykern.torch import accelerate, report
from tests.support.accelerated_models import (
    CHANNELS,
    Functional,
    depthwise,
    image,
    mixed,
    other_forms,
    taken,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

CAPTURES = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "jit.trace": torch.jit.trace,
    "jit.script": lambda model, x: torch.jit.script(model),
}


def output_and_gradient(model, x):
    y = model(x.requires_grad_())
    return y, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("make", [mixed, depthwise, Functional])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_model_is_right_on_new_input(capture, make):
    torch.compiler.reset()
    model, x = make(), image()
    expected = output_and_gradient(model, x)
    captured = CAPTURES[capture](accelerate(model), torch.zeros_like(x))
    torch.testing.assert_close(output_and_gradient(captured, x), expected, rtol=1e-4, atol=1e-4)
    assert taken(model, x) > 0
    if capture not in ("symbolic_trace", "jit.trace", "jit.script"):
        assert taken(captured, x) == taken(model, x)


def test_a_graph_break_inside_a_watched_method():
    class Breaks(Functional):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return super().forward(x)

    model = Breaks()
    expected = model(image())
    torch.testing.assert_close(torch.compile(accelerate(model), backend="eager")(image()), expected)


def test_a_compiled_child_of_a_watched_module_gets_its_own_graph():
    class Parent(Functional):
        def forward(self, x, child):
            return child(super().forward(x))

    torch.compiler.reset()
    model, child = Parent(), depthwise()
    expected, compiled = model(image(), child), torch.compile(child, backend="aot_eager")
    torch.testing.assert_close(accelerate(model)(image(), compiled), expected)
    assert taken(compiled, image()) == 0


def test_polykern_s_own_back_end_gets_the_stock_graph():
    targets = []

    def backend(graph, inputs):
        targets.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    backend.__module__ = "polykern.torch"
    for model in (mixed(), accelerate(mixed())):
        torch.compiler.reset()
        torch.compile(model, backend=backend, fullgraph=True)(image())
    assert targets[0] == targets[1]


def test_the_report_knows_of_a_compiled_model():
    wrapped, in_place = torch.compile(accelerate(mixed()[:3])), accelerate(mixed()[:3])
    in_place.compile()
    for found in map(report, (wrapped, in_place)):
        assert (len(found.taken), len(found.watched), found.left) == (2, 1, ())


@pytest.mark.parametrize(("make", "calls"), [(mixed, 3), (other_forms, 5)])
def test_one_compiled_graph_runs_our_kernels_at_any_batch_size(make, calls, device):
    torch.compiler.reset()
    stock, counter = make().to(device).double(), CompileCounterWithBackend("aot_eager")
    model = accelerate(copy.deepcopy(stock))
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for batch in (3, 5):
        x = image(batch, device=device).double().requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(output_and_gradient(compiled, x), output_and_gradient(stock, x))
    assert taken(compiled, x) == calls
    assert counter.frame_count == 1


def test_a_compiled_checkpoint_keeps_its_layers_but_cannot_watch_methods():
    torch.compiler.reset()
    model, x = accelerate(mixed()), image()

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    found, expected = (output_and_gradient(function, x) for function in (compiled, run))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    assert taken(compiled, x) == 1


def test_inductor_may_change_the_layout_around_our_kernels(device, exact_float32, quick_inductor):
    torch.compiler.reset()
    layers = nn.Conv2d(CHANNELS, 80, 1, bias=False), nn.Conv2d(80, 80, 3, groups=80)
    stock = nn.Sequential(*layers, nn.Conv2d(80, 80, 1, bias=False)).to(device)
    compiled, x = torch.compile(accelerate(copy.deepcopy(stock))), image(device=device)
    found, expected = (output_and_gradient(model, x) for model in (compiled, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == expected[0].stride()
    assert taken(compiled, x) == 1


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_standard_convolutions(dynamo, tmp_path):
    import onnx
    import onnxruntime

    stock, path, x = mixed().eval(), tmp_path / "model.onnx", image()
    torch.onnx.export(accelerate(copy.deepcopy(stock)), (x,), path, dynamo=dynamo, verbose=False)
    nodes = onnx.load(path).graph.node
    assert [node.op_type for node in nodes].count("Conv") == 4
    assert {node.domain for node in nodes} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: -x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), stock(-x), rtol=1e-4, atol=1e-4)


def test_a_fake_model_gives_shapes():
    with FakeTensorMode():
        model, x = accelerate(mixed()), torch.ones(2, CHANNELS, 9, 8, requires_grad=True)
        y, (dx,) = output_and_gradient(model, x)
    assert (y.shape, dx.shape) == ((2, 3, 9, 8), x.shape)
    assert len(report(model).taken) == 3


def test_a_graph_module_is_taken():
    traced = accelerate(torch.fx.symbolic_trace(mixed()))
    assert taken(traced, image()) == taken(copy.deepcopy(traced), image()) == 3


def test_a_scripted_model_is_left():
    scripted = accelerate(torch.jit.script(mixed()))
    assert taken(scripted, image()) == 0
    assert [entry.reason for entry in report(scripted).left] == [
        "it is compiled by TorchScript"
    ] * 4


def dual_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda model, x: torch.func.grad(lambda x: model(x).sum())(x), "torch.func"),
        (lambda model, x: torch.func.vmap(model)(torch.stack([x, -x])), "torch.func"),
        (lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)), "torch.func"),
        (dual_tangent, "forward-mode"),
        (count_flops, "dispatch mode"),
    ],
)
def test_a_transform_sees_pytorch_s_convolution(transform, reason):
    model = mixed()[:3]
    expected = transform(model, image())
    torch.testing.assert_close(transform(accelerate(model), image()), expected)
    assert [reason in entry.reason for entry in report(model).left] == [True] * 3


def test_functional_call_and_a_default_device_are_taken():
    model = accelerate(mixed())
    halved = {name: value / 2 for name, value in model.state_dict().items()}
    with torch.device("cpu"):
        assert taken(torch.func.functional_call, model, halved, image()) == 3
    torch.testing.assert_close(
        *(torch.func.functional_call(m, halved, image()) for m in (model, mixed()))
    )
