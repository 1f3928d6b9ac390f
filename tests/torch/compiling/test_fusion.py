"""What the back end fuses, stores and saves, and what it says of that."""

import copy

import pytest
import timm.models._efficientnet_blocks as blocks
import torch
import torch.nn.functional as F
from timm.layers.grn import GlobalResponseNorm
from timm.models.convnext import ConvNeXtBlock
from timm.models.repvit import RepVggDw
from torch import nn

import polykern as pk
from polykern.ops.dense.gpu import small, warpgroup_tiling
from polykern.runtime import hooks
from polykern.testing import Engine
from polykern.torch.compiling import values, variables
from tests.support.compiled_checks import assert_same_step, compiled, state_of, step


def image(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()


def gated_block():
    options = {"exp_ratio": 2, "act_layer": nn.SiLU, "se_layer": blocks.SqueezeExcite}
    return blocks.InvertedResidual(16, 16, drop_path_rate=0.5, **options)


def nodes_behind(tensor):
    found, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and not hasattr(node, "variable"):
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return found


def test_a_block_is_one_autograd_node_and_nothing_is_left_but_its_mask():
    block, x = gated_block().double(), image(4, 16, 5, 5)
    assert [left.operation for left in assert_same_step(block, x).left] == ["bernoulli"]
    assert len(nodes_behind(compiled(block)(x))) == 1


def test_a_gate_right_after_a_norm(device):
    model = nn.Sequential(nn.BatchNorm2d(8), blocks.SqueezeExcite(8)).to(device, torch.float64)
    assert_same_step(model, image(3, 8, 2, 2).to(device).detach().requires_grad_())


def saved_bytes(function, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(x)
    return sum(storages.values())


def test_what_a_depthwise_layer_reads_is_not_saved_again():
    layers = nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16)
    model, x = nn.Sequential(*layers, nn.BatchNorm2d(16), nn.SiLU()).double(), image(4, 16, 16, 16)
    assert saved_bytes(compiled(model), x) < 2.1 * x.nbytes < 4 * x.nbytes <= saved_bytes(model, x)


def test_inference_takes_one_call_for_each_convolution():
    block = blocks.InvertedResidual(16, 16, exp_ratio=2).eval()
    with torch.no_grad():
        report = pk.explain(compiled(block), image(2, 16, 5, 5, dtype=torch.float32))
    assert [group.operations for group in report.fused] == [
        ("conv2d", "batch_norm", "relu"),
        ("conv2d", "batch_norm", "relu"),
        ("conv2d", "batch_norm", "add"),
    ]


def test_a_gate_takes_no_pass_in_inference_on_a_gpu():
    block = gated_block().eval().bfloat16()
    with torch.no_grad(), Engine("interpreter:sm_90").running():
        report = pk.explain(compiled(block), image(2, 16, 12, 12, dtype=torch.bfloat16))
    assert "stage" not in [group.operator for group in report.fused]


def test_queries_keys_and_values_come_from_the_fused_node():
    def function(x, weight):
        heads = F.linear(x.tanh(), weight).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(heads[0], *heads[1:].unbind(0))

    x, weight = (torch.randn(*s).double().requires_grad_() for s in ((2, 5, 4), (12, 4)))
    assert_same_step(function, x, weight)
    y = compiled(function)(x, weight)
    assert len(nodes_behind(y)) == 2
    parts = y.grad_fn._saved_query, y.grad_fn._saved_key, y.grad_fn._saved_value
    assert len({each.untyped_storage().data_ptr() for each in parts}) == 1


@pytest.mark.parametrize("training", [False, True])
def test_a_reparameterised_block_needs_one_depthwise_call(training, device):
    # As a last result it would need a pass of its own on a GPU, where PyTorch's float64 is NCHW.
    block = nn.Sequential(RepVggDw(8, 3), nn.Conv2d(8, 8, 1))
    block.to(device, torch.float64).train(training).requires_grad_(training)
    x = image(2, 8, 5, 5).to(device).detach().requires_grad_(training)
    report = assert_same_step(block, x)
    operators = [group.operator for group in report.fused]
    assert operators.count("depthwise_conv_fused") == 1
    assert training or "add" in report.fused[0].operations


def test_a_region_of_autocast_does_not_cut_a_span():
    def function(x, weight):
        y = x.tanh() * 2
        with torch.autocast("cpu"):
            y = F.linear(y, weight).relu()
            inside = torch.mm(x, weight)
        return y * 3, inside, torch.mm(x, weight)

    x, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    assert_same_step(function, x, weight, tolerance=0.1)
    assert len(nodes_behind(compiled(function)(x, weight)[0])) == 2


def test_sums_for_each_image_and_over_the_batch_share_a_pass():
    model = nn.Sequential(nn.GELU(), GlobalResponseNorm(8, channels_last=False)).double()
    nn.init.normal_(model[1].weight)
    x = image(3, 8, 4, 4)
    assert_same_step(model, x)
    y, calls = compiled(model)(x), []
    with hooks.observe_calls(calls.append):
        y.backward(torch.ones_like(y))
    launches = (each.trace(call.target) for call in calls for each in call.plan.launches)
    assert (
        sum(any(getattr(it, "size", 0) == x.numel() for it in each.operands) for each in launches)
        == 2
    )


def test_explain_says_what_is_left_and_why():
    def function(x):
        return F.dropout(x.cumsum(0).tanh().sort().values.exp() * 2, 0.5), x.relu_()

    assert repr(pk.explain(compiled(function), torch.ones(3))).splitlines() == [
        "fused by polykern:",
        "    1 x stage: exp, mul, dropout",
        "left to PyTorch:",
        "    1 x dropout: its mask must be the one that PyTorch draws",
        "    1 x cumsum: no rule knows it",
        "    1 x tanh: it has no neighbour to be fused with",
        "    1 x sort: no rule knows it",
        "    1 x relu: it overwrites an input of the graph",
    ]


def test_a_long_chain_is_cut_into_stages():
    def function(x):
        for _ in range(40):
            x = torch.addcmul(x, x, x.mean(0), value=0.01)
        return x

    assert_same_step(function, torch.randn(2, 3, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("make", [gated_block, lambda: ConvNeXtBlock(16, ls_init_value=0.5)])
def test_the_gpu_kernels_under_autocast_are_as_exact_as_pytorch(make):
    """On the interpreter, so that CI sees the stages that only a GPU's kernels take."""
    block, x = make(), image(2, 16, 6, 6, dtype=torch.float32)
    exact, stock = copy.deepcopy(block).double(), copy.deepcopy(block)

    def run(function, module, x):
        results, gradients, _ = step(function, [x], state_of(module))
        return torch.cat([each.flatten().double() for each in (*results, *gradients)])

    expected = run(exact, exact, x.double())
    theirs = run(torch.autocast("cpu")(stock), stock, x)
    with Engine("interpreter:sm_90").running():
        ours = run(torch.autocast("cpu")(compiled(block)), block, x)
    assert (ours - expected).norm() <= 1.25 * (theirs - expected).norm()


@pytest.mark.parametrize("width", [12, 1100])
def test_a_gpu_gives_layer_norms_and_the_sums_beside_them_one_pass_each_way(width, device):
    def function(x, branch, weight, bias):
        stream = x + (branch + bias) * 0.5
        normal = F.layer_norm(stream, [width], weight, bias)
        return stream, F.rms_norm(normal, [width]).tanh()

    shapes = (3, 7, width), (3, 7, width), (width,), (width,)
    arguments = (torch.randn(it, device=device).double().requires_grad_() for it in shapes)
    calls = []
    with Engine("interpreter:sm_90").running(), hooks.observe_calls(calls.append):
        assert_same_step(function, *arguments)
    kernels = [each.kernel.kernel.name for call in calls for each in call.plan.launches]
    assert kernels == ["copies_simt", "stage_rows_simt", "stage_rows_simt", "stage_finish_simt"]


def test_many_sums_down_the_rows_fit_a_small_shared_memory():
    def function(x, shift, *terms):
        return F.layer_norm(F.layer_norm(x + shift, [64], *terms[:2]), [64], *terms[2:])

    arguments = (torch.randn(it).double().requires_grad_() for it in ((3, 7, 64), *[64] * 5))
    with Engine("interpreter:sm_75").running():
        assert_same_step(function, *arguments)


def test_dense_layers_on_a_gpu_take_masks_of_bools():
    def function(x, first, second, mask):
        return F.linear(F.linear(x, first).relu() * mask, second) * mask + x

    x, first, second = (torch.randint(-2, 3, (n, 16)).bfloat16() for n in (600, 16, 16))
    arguments = x[None].requires_grad_(), first.requires_grad_(), second, x[None] > 0
    with Engine("interpreter:sm_90").running():
        assert_same_step(function, *arguments, tolerance=0.3)


def test_one_image_takes_a_gpu_kernel_for_each_convolution():
    block = blocks.InvertedResidual(32, 32, exp_ratio=4).eval().bfloat16()
    x, found = image(1, 32, 3, 3, dtype=torch.bfloat16), []
    with torch.no_grad():
        with Engine("interpreter:sm_90").running():
            report = pk.explain(lambda: found.append(compiled(block)(x)))
        expected = block.double()(x.double())
    assert len(report.fused) == 3 and not report.left
    assert (found[0] - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("shape", [(1, 16, 4, 6), (2, 16, 6), (2, 8, 2, 2)], ids=str)
def test_a_gpu_takes_a_convolution_of_patches_as_a_linear_layer(shape):
    def layer(x, weight, bias):
        return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, stride=2).relu()

    shapes = shape, (8, shape[1], *[2] * (len(shape) - 2)), (8,)
    arguments = [torch.randint(-2, 3, it).bfloat16().requires_grad_() for it in shapes]
    with Engine("interpreter:sm_90").running():
        assert not assert_same_step(layer, *arguments, tolerance=0.02).left


def test_an_mlp_trains_with_its_activation_in_the_products(monkeypatch):
    monkeypatch.setattr(warpgroup_tiling, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(small, "_MOST_MMA_ROWS", 0)
    mlp = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 328), nn.GELU(), nn.Linear(328, 96))
    x, exact, choices = torch.randn(3, 25, 96, requires_grad=True), copy.deepcopy(mlp).double(), []
    with Engine("interpreter:sm_90").running(), hooks.observe_calls(choices.append):
        found = step(torch.autocast("cpu")(compiled(mlp)), [x], state_of(mlp))
    kernels = [launch.kernel.kernel.name for each in choices for launch in each.plan.launches]
    assert kernels.count("dense_warpgroups_simt") == 2
    expected = step(exact, [x.double()], state_of(exact))
    for ours, wanted in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
        assert (ours - wanted).norm() < 0.01 * wanted.norm()


def test_the_gradient_of_patches_keeps_its_channels_adjacent():
    x = variables.Variable(values.Input(values.dense(pk.lang.f32, (2, 4, 6, 5), (0, 2, 3, 1))))
    by_patch = values.Input(values.dense(x.dtype, (2, 4, 3, 2, 5), (0, 2, 4, 3, 1)))
    (gradient,) = variables.reshaped(x, by_patch.shape).pullback(by_patch)
    assert gradient.layout.strides == x.value.layout.strides
