"""Each operation that has a rule gives PyTorch's values and slopes, and is not left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from polykern.testing import Engine
from tests.support.compiled_checks import assert_same_step, compiled

CORNERS = [-6, -3, -1, -0.0, 0, 0.5, 1, 3, 6, 25]
LIBRARY = "PyTorch's libraries suit this dense layer better"


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def assert_all_taken(function, *arguments, **options):
    report = assert_same_step(function, *arguments, **options)
    assert report.fused and {left.reason for left in report.left} <= {LIBRARY}


def activations(x):
    named = F.relu, F.relu6, F.silu, F.gelu, F.mish, F.elu, F.softplus, F.hardswish, F.hardsigmoid
    more = (
        F.gelu(x, approximate="tanh"),
        F.hardtanh(x),
        F.hardtanh(x, 0.0, 6.0),
        F.leaky_relu(x, 0.2),
        x.clamp(-1, 3),
        x.clamp_min(0),
        x.clamp_max(1),
        x.abs(),
        torch.maximum(x, -x),
        torch.minimum(x, x * x),
    )
    return [function(x) for function in named], more


def test_activations_at_their_corners(device):
    """PyTorch's hard functions have 1/6 in float32."""
    x = torch.tensor(CORNERS, dtype=torch.float64, device=device).requires_grad_()
    assert_all_taken(activations, x, tolerance=1e-6)


def test_a_bfloat16_tanh_is_right_to_the_end_of_its_row(device):
    x = torch.linspace(-2, 2, 1000, device=device).bfloat16()
    assert_all_taken(lambda x: x.tanh() * 2, x, tolerance=0.01)


def test_arithmetic(device):
    def function(x, y, n):
        p = x.square() + 1
        return (
            torch.add(x, y, alpha=2) + torch.sub(x, 3, alpha=2) + (1 - x) / p + 2 / p,
            p.log() + p.log2() + p.log1p() + p.sqrt() + p.rsqrt() + p.reciprocal() + p**1.5,
            x.exp() + x.exp2() + x.expm1() + x.erf() + x.sin() * y.cos() - x**3,
            torch.addcmul(x, x, y, value=0.5) * (x <= y) + n * x,
            x.masked_fill(y >= 0, -1.0) + F.prelu(x, y[0]),
        )

    whole = torch.arange(3, device=device)
    assert_all_taken(function, leaf(2, 3, device=device), leaf(1, 3, device=device), whole)


def test_views_and_reductions(device):
    def function(x):
        y = x.tanh()
        first, second = y.split([1, 3], dim=1)
        return (
            y.unflatten(1, (2, -1)).flatten(2, 3).sum(-1) * 2,
            first.squeeze(1).unsqueeze(-1).mean(dim=(0, 1), keepdim=True) * 2,
            second.reshape(-1, x.size(-1))[1:, ..., None].view_as(second.flatten(0, 2)[1:]) * 2,
            torch.var(y, (0, 2), correction=0) + torch.linalg.vector_norm(y, dim=(0, 2)),
            F.adaptive_avg_pool1d(y[0], 1).expand(-1, -1, 3) * y.numel(),
            (y * 0).norm(),
        )

    assert_all_taken(function, leaf(2, 4, 3, 5, device=device))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_and_norms_of_each_rank(rank, device):
    conv, spread = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")

    def function(x, stem, depthwise, grouped, scale, bias):
        x = F.batch_norm(conv(x, stem, bias, 2, 1), None, None, scale, bias, True).relu()
        x = F.group_norm(conv(x, depthwise, bias, padding="same", groups=4), 2, scale, bias)
        x = x + F.instance_norm(x, weight=scale) + F.group_norm(x, 1)
        x = conv(x, grouped, None, 1, 2, 2, 2) + conv(x, stem.new_ones(4, 4, *[1] * rank), bias)
        return spread(x, depthwise, bias, 2, 1, 1, 4), spread(x, grouped, None, groups=2)

    taps = [3] * rank
    shapes = (2, 3, *[5] * rank), (4, 3, *taps), (4, 1, *[2] * rank), (4, 2, *taps), (4,), (4,)
    report = assert_same_step(function, *(leaf(*shape, device=device) for shape in shapes))
    assert {left.operation for left in report.left if left.reason != LIBRARY} == {"new_ones"}


def test_padding_and_slices(device):
    def function(x, depthwise, dense, bias):
        y = F.conv2d(F.pad(x, (0, 1, 1, 2)), depthwise, None, 2, 1, groups=4)
        first, second = F.batch_norm(y, None, None, bias, bias, True).relu().chunk(2, 1)
        joined = torch.cat([F.conv2d(first, depthwise[:2], None, 1, 1, groups=2), second], 1)
        return (
            F.conv2d(F.pad(F.batch_norm(joined, None, None, training=True), [1] * 4), dense),
            F.conv2d(F.pad(x, (1, 0)), dense) + F.conv2d(F.pad(x, (1, 0), value=2), dense),
            F.pad(x.tanh(), (2, -1, 0, 0, -1, 1), value=-1.5) * 2,
            *(F.pad(x, (0, 0)) * bias[:, None, None]).unbind(1),
        )

    shapes = (2, 4, 5, 5), (4, 1, 3, 3), (3, 4, 3, 3), (4,)
    assert_all_taken(function, *(leaf(*shape, device=device) for shape in shapes))


def test_pooling_after_a_norm(device):
    def function(x, scale):
        y = F.batch_norm(x, None, None, scale, scale, True).tanh()
        pooled = F.max_pool2d(y, 3, 2, 1) + F.avg_pool2d(y, 2, ceil_mode=True)
        return F.avg_pool2d(pooled, 3), F.max_pool1d(F.avg_pool2d(y, 3, 1, 1)[0], 2)

    assert_all_taken(function, leaf(2, 4, 5, 5, device=device), leaf(4, device=device))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_dropout_has_the_masks_of_pytorch(dtype, device):
    def function(x):
        y = F.dropout(x.transpose(1, 2) * 2, 0.5)
        return F.dropout(F.dropout(y * 2, 0.75, inplace=True) * 2, 0.5, training=False)

    x = leaf(3, 8, 50, device=device).detach().to(dtype).requires_grad_()
    report = assert_same_step(function, x)
    assert [group.operations.count("dropout") for group in report.fused][:1] == [2]


def test_row_norms_and_linear_layers(device):
    def function(x, scale, matrix, bias):
        y = F.layer_norm(x.transpose(1, 2), x.shape[1:], scale, scale) + F.rms_norm(x, [4])
        return F.linear(F.gelu(F.linear(y, matrix, bias)), matrix), F.linear(y[0, 0], matrix, bias)

    shapes = (2, 4, 4), (4, 4), (4, 4), (4,)
    assert_all_taken(function, *(leaf(*shape, device=device) for shape in shapes))


def test_attention_that_is_written_out(device):
    def function(x, table, places):
        q, k, v = x.roll((1, -2), (1, 2)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        scores = (q * 0.5) @ k.transpose(2, 3) + table[places.view(-1)].view(5, 5) * 100
        scores = scores.masked_fill(table[:5] < 0, -torch.inf)
        return scores.softmax(-1) @ v, torch.matmul(F.softmax(k, dim=1), v.transpose(2, 3)[:1])

    table = torch.linspace(-1, 9, 9).double().to(device).requires_grad_()
    arguments = leaf(2, 5, 18, device=device), table, torch.randint(9, (5, 5), device=device)
    for engine in ("cpu", "interpreter:sm_90")[: 1 + (device == "cpu")]:
        with Engine(engine).running():
            report = assert_same_step(function, *arguments)
        left = {each.operation for each in report.left if each.reason != LIBRARY}
        assert left == ({"getitem", "softmax"} if engine == device else {"getitem"})


def test_interpolation(device):
    def function(x):
        y = F.interpolate(x.tanh(), scale_factor=(3, 2)) * 2
        return (
            F.interpolate(y, (7, 13), mode="bilinear"),
            F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True).tanh(),
            F.interpolate(x.mean((2, 3), keepdim=True), x.shape[2:], mode="bilinear") + x,
        )

    x = leaf(2, 5, 4, 3, device=device)
    assert_all_taken(function, x)
    report = assert_same_step(lambda x: [F.interpolate(x, (n, 9)) * 2 for n in (8, 7)], x)
    assert [each.operation for each in report.left] == ["interpolate"]


def test_nearest_pixels_are_pytorch_s_at_a_factor_whose_inverse_rounds_down(device):
    x = leaf(1, 2, 2, 3, device=device).detach().float().requires_grad_()
    assert_same_step(lambda x: F.interpolate(x * 2, (82, 141)) * 2, x, tolerance=1e-3)


def test_split_attention_and_unit_vectors(device):
    def function(x, y, gates):
        branches = torch.stack([x.tanh(), F.normalize(y, dim=-1), x * 0], 1)
        return (branches * gates).sum(1), F.normalize(branches + x[:, None], dim=2)

    shapes = (2, 4, 5), (2, 4, 5), (2, 3, 4, 1)
    assert_all_taken(function, *(leaf(*shape, device=device) for shape in shapes))


def test_a_cast_rounds_and_a_comparison_sees_rounded_values(device):
    def function(x, half):
        compared = (half * 1.001 > 1) * half, (half.norm() > half) * half
        return x.half().float() - x, *compared, F.rms_norm(half / 1024, [2])

    x = torch.tensor([1.0001, 70000.0], device=device)
    half = torch.ones(2, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(compiled(function)(x, half), function(x, half))
