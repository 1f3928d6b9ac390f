"""Every operator under torch.compile: whole graphs, dynamic shapes, strides and caches."""

import collections
import enum
import gc
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import polykern as pk
from polykern import lang as kl
from tests.support.processes import LONG, beside_pytorch, printed_by
from tests.support.torch_calls import (
    CASES,
    MEAN,
    STD,
    Calling,
    assert_agree,
    conv,
    counts,
    every_case,
    gate,
    loss_of,
    normalized,
    resized,
    results_and_gradients,
    scale_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **how):
    """The compiled function, and what counts its compiles."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **how), counter


def with_dynamic_batch(arrays):
    for each in arrays:
        if each.shape[:1] == arrays[0].shape[:1]:
            torch._dynamo.mark_dynamic(each, 0)  # an error, if it is then specialised
    return arrays


@every_case
def test_one_graph_serves_every_batch_size(case, device):
    compiled, counter = whole(case.ours)
    for batch in (7, 9):
        arrays = with_dynamic_batch(case.arrays(batch, device))
        assert_agree(*(results_and_gradients(f, arrays) for f in (compiled, case.reference)))
    assert counter.frame_count == 1


def tensors_left_for_the_collector(function):
    gc.disable()  # so that all it makes stays in the youngest generation
    try:
        gc.collect(0)
        function()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        return sum(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@every_case
def test_a_step_frees_its_tensors_at_once(case):
    """Inductor's CUDA graphs fail unless a tensor dies at the same point of each step."""
    graph = make_fx(case.ours, tracing_mode="fake")(*case.arrays())
    for function in (case.ours, graph):

        def step(function=function):
            results_and_gradients(function, case.arrays())

        step()
        assert tensors_left_for_the_collector(step) == 0


def test_image_sizes_and_whole_numbers_stay_dynamic():
    def function(photos, weight, step):
        x = pk.depthwise_conv(photos.movedim(-1, 1), weight, stride=2, padding=1)
        return gate(pk.resize(x.movedim(1, -1), (4, 3), convention="corners"), step)

    compiled, counter = whole(function, dynamic=True)
    weight = torch.randn(3, 1, 3, 3, dtype=torch.float64, requires_grad=True)
    torch._dynamo.mark_static(weight)
    for step, shape in enumerate([(2, 9, 12, 3), (4, 14, 11, 3)], 20):
        photos = torch.randn(shape, dtype=torch.float64, requires_grad=True)

        def reference(photos, weight, step):
            x = conv(photos.movedim(-1, 1), weight, stride=2, padding=1)
            return resized(x.movedim(1, -1)).tanh() * step

        calls = [lambda *a, f=f, step=step: f(*a, step) for f in (compiled, reference)]
        assert_agree(*(results_and_gradients(call, (photos, weight)) for call in calls))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("function", "most_graphs"),
    [
        (lambda x: pk.resize(x, 7), 2),
        (lambda x: pk.resize(x, (x.shape[1] // 2, x.shape[2] + 1)), 1),
        (lambda x: pk.preprocess(x, 8, max_size=11, scale=1), 4),
    ],
    ids=["shorter side", "computed", "with a limit"],
)
def test_a_resized_image_s_sides_stay_dynamic(function, most_graphs):
    """A graph is made for each orientation, and for each side of the limit."""
    compiled, counter = whole(function, dynamic=True)
    for sides in [(9, 12), (14, 11), (20, 21), (31, 10), (13, 29), (17, 16), (25, 12)]:
        x = torch.randn(2, *sides, 3, requires_grad=True)
        assert_agree(*(results_and_gradients(call, (x,)) for call in (compiled, function)))
    assert counter.frame_count <= most_graphs


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda n: n // 2 if n > 5 else n,
        lambda n: {4: 4, 8: 4}[n],
        lambda n: int(np.minimum(n, 4)),
        lambda n: n >> (n.bit_length() - 3),
    ],
)
def test_a_declaration_may_do_anything_with_a_size(rows_of):
    @pk.operator
    def first_rows(x, weight):
        return scale_rows.declare(x.slice(0, 0, rows_of(x.shape[0])), weight)

    first_rows.planner()(scale_rows._planners[0].plan)
    compiled, _ = whole(
        lambda x, w: first_rows(x, w).new_ones(first_rows(x, w).shape), dynamic=True
    )
    assert [len(compiled(torch.ones(n, 3), torch.ones(3))) for n in (8, 4)] == [4, 4]


def test_public_functions_and_operators_may_be_compiled_themselves():
    x, weight = CASES["elementwise"].arrays()
    assert_agree(whole(gate)[0](x, weight), x.tanh() * weight)
    assert_agree(whole(scale_rows)[0](x, weight), x * weight)
    assert_agree(whole(pk.repeat_interleave)[0](x, 2, 0), x.repeat_interleave(2, 0))
    image, filters, _ = CASES["depthwise_conv"].arrays()
    compiled = whole(pk.depthwise_conv, dynamic=True)[0]
    for padding in (1, 2):
        assert_agree(
            compiled(image, filters, padding=padding), conv(image, filters, padding=padding)
        )


def test_each_function_and_each_gradient_rule_is_told_apart():
    compiled, _ = whole(lambda function, x: function(x, x[0]))
    x = torch.full((2, 2), 3.0, requires_grad=True)
    for factor in (2, 5):
        assert (compiled(pk.elementwise(lambda a, b, k=factor: a * b * k), x) == 9 * factor).all()
    op = pk.Operator(scale_rows.__wrapped__, listed=False)
    op.planner()(scale_rows._planners[0].plan)
    for factor in (2, 5):
        op.gradient()(lambda backward, dy, k=factor: dy * k)
        assert (torch.autograd.grad(compiled(op, x).sum(), x)[0] == factor).all()


Kind = enum.Enum("Kind", {"SQUARE": 2})
Powers = collections.namedtuple("Powers", "first second")


@pytest.mark.parametrize(
    ("option", "is_whole"),
    [
        (Kind.SQUARE, True),
        (Powers(1, (2.0,)), True),
        (kl.f32, True),
        (np.float32, True),
        (conv, True),
        (lambda: 0, False),
        (frozenset({1}), False),
        (np.int64(2), False),
    ],
)
def test_any_option_reaches_the_declaration(option, is_whole):
    @pk.operator
    def told(x, weight, *, given):
        assert given == option
        return scale_rows.declare(x, weight)

    told.planner()(scale_rows._planners[0].plan)
    x, weight = CASES["a user's operator"].arrays(grad=False)
    function = lambda x: told(x, weight, given=option)  # noqa: E731
    assert_agree(torch.compile(function, backend="aot_eager", fullgraph=is_whole)(x), x * weight)


def test_arguments_that_are_written(device):
    def function(x, state, weight, out):
        y, _ = pk.depthwise_conv_step(x, state, weight, activation="silu", inplace=True)
        gate(y, out.flip(0), out=out)
        return pk.logical_not(y, out=torch.empty_like(y, dtype=torch.bool))

    case = CASES["depthwise_conv_step"]
    x, state, weight = case.arrays(device=device, grad=False)
    y, new_state = case.reference(x, state, weight)
    out = x.clone()
    assert not whole(function)[0](x, state, weight, out).any()
    assert_agree((state, out), (new_state, y.tanh() * x.flip(0)))


def test_checks_are_made_when_the_graph_runs(device, quick_inductor):
    def function(x, repeats, pvals, weights):
        pk.check_pvals(pvals)  # it has no result, but must not be dropped
        return pk.repeat_interleave(x, repeats, output_size=5), pk.categorical(weights, seed=1)

    backend = "inductor" if LONG or device == "cuda" else "aot_eager"
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    x, half = torch.arange(4.0, device=device), torch.full((2,), 0.5, device=device)
    assert compiled(x, counts(x), half, half)[0].tolist() == [0, 0, 2, 3, 3]
    for arguments, message in [
        ((x, counts(x) - 1, half, half), r"must not be negative, got repeats\[1\] = -1"),
        ((x, counts(x), half * 2, half), "pvals must total at most 1"),
        ((x, counts(x), half, -half), r"got weights\[0\] = -0.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(*arguments)


def test_a_size_from_data_breaks_a_graph_that_need_not_be_whole():
    case = CASES["repeat to a size that the data decide"]
    compiled = torch.compile(case.ours, backend="aot_eager")
    assert_agree(*(results_and_gradients(f, case.arrays()) for f in (compiled, case.reference)))


def test_numpy_arrays_and_bad_calls_are_as_in_eager_code():
    compiled = torch.compile(lambda x: x + gate(np.ones(3), 2.0).sum(), backend="aot_eager")
    assert compiled(torch.zeros(())).item() == pytest.approx(6 * np.tanh(1))
    with pytest.raises((ValueError, RuntimeError), match=r"got \(5, 4\), \(3,\)"):
        whole(scale_rows, dynamic=True)[0](torch.ones(5, 4), torch.ones(3))


def test_statistics_and_boxes_may_be_tensors():
    def function(photos, boxes, mean):
        how = {"convention": "corners", "dtype": "float64", "scale": 1 / 255}
        x = pk.preprocess(photos, 4, crop=4, boxes=boxes, **how)
        return pk.normalize(x, mean, STD)

    (photos,), compiled = CASES["preprocess"].arrays(2), whole(function)[0]
    for top, mean in [(0, MEAN), (1, STD)]:
        others = torch.tensor([[top, 2, 4, 4]] * 2), torch.tensor(mean, dtype=torch.float64)
        found = results_and_gradients(lambda x, others=others: compiled(x, *others), (photos,))
        y = normalized(photos[:, top : top + 4, 2:].movedim(-1, 1) / 255, mean)
        assert_agree(found, results_and_gradients(lambda _, y=y: y, (photos,)))


def test_draws_with_no_seed_are_fresh_and_follow_the_generator(device):
    def function(weights, x):
        return pk.categorical(weights, check=False), pk.categorical(weights, check=False), x.sin()

    compiled, _ = whole(function)
    arguments = torch.ones(8, 1000, device=device), torch.ones(1, requires_grad=True)
    torch.manual_seed(1)
    (first, second, _), (third, *_) = compiled(*arguments), compiled(*arguments)
    assert not torch.equal(first, second)
    assert not torch.equal(first, third)
    torch.manual_seed(1)
    assert torch.equal(compiled(*arguments)[0], first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_has_its_region_s_dtype(dtype, device):
    x, weight, bias = (each.float() for each in CASES["depthwise_conv"].arrays(device=device))
    compiled, _ = whole(CASES["depthwise_conv"].ours)
    with torch.autocast(device, dtype):
        found, expected = compiled(x, weight, bias), pk.depthwise_conv(x, weight, bias, padding=1)
    assert found.dtype == dtype
    assert torch.equal(found, expected)
    assert compiled(x, weight, bias).dtype == torch.float32


@pytest.mark.parametrize("name", ["depthwise_conv", "elementwise"])
def test_transforms_and_checkpoints_inside_a_graph(name):
    def transformed(function):
        def run(x, *others):
            loss = loss_of(lambda x: function(x, *others))
            each = torch.func.vmap(torch.func.grad(loss))(torch.stack([x, -x]))
            return each, torch.func.jvp(loss, (x,), (x.cos(),))[1]

        return run

    def recomputed(*arrays):
        return torch.utils.checkpoint.checkpoint(case.ours, *arrays, use_reentrant=False)

    case = CASES[name]
    arrays = case.arrays(2, grad=False)
    assert_agree(whole(transformed(case.ours))[0](*arrays), transformed(case.reference)(*arrays))
    compiled, arrays = whole(recomputed)[0], case.arrays(2)
    assert_agree(*(results_and_gradients(f, arrays) for f in (compiled, case.reference)))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dual_numbers_inside_a_graph_keep_their_tangents(backend, exported):
    def function(x, weight):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(scale(dual, weight) + dual).tangent

    x, weight = CASES["a user's operator"].arrays(grad=False)
    scale = (
        torch.export.export(Calling(scale_rows), (x, weight)).module() if exported else scale_rows
    )
    assert_agree(whole(function, backend)[0](x, weight), x.cos() * (weight + 1))


def test_a_compiled_double_backward_raises_as_for_any_operator():
    x, weight = CASES["elementwise"].arrays()
    (dx,) = torch.autograd.grad(whole(gate)[0](x, weight).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"double backward|does not require grad"):
        dx.sum().backward()


def test_inductor_is_told_the_real_strides(device, quick_inductor):
    """It asserts those of each result, and its own kernels index by them."""

    def function(ours, x, weight):
        planes = (x * 2).permute(0, 3, 2, 1)
        spread = x[:1].expand_as(x).permute(0, 3, 2, 1)
        if ours:
            return gate(spread, pk.depthwise_conv(planes, weight, padding=1)) + 1
        return spread.tanh() * F.conv2d(planes, weight, padding=1, groups=3) + 1

    compiled = torch.compile(function, fullgraph=True)
    weight = CASES["depthwise_conv"].arrays(device=device)[1]
    for batch in (7, 9):
        arrays = *with_dynamic_batch(CASES["resize"].arrays(batch, device)), weight
        if LONG or device == "cuda":
            found = results_and_gradients(lambda *a: compiled(True, *a), arrays)
            assert_agree(found, results_and_gradients(lambda *a: function(False, *a), arrays))
        else:  # each graph takes the C++ compiler seconds
            assert_agree(compiled(True, *arrays), function(False, *arrays))


def test_inductor_skips_the_dispatcher_unless_a_profiler_runs(device, quick_inductor):
    from torch._inductor.utils import run_and_get_code

    case = CASES["depthwise_conv"]
    arrays = case.arrays(device=device)
    compiled = torch.compile(case.ours, fullgraph=True)
    found, sources = run_and_get_code(results_and_gradients, compiled, arrays)
    assert_agree(found, results_and_gradients(case.reference, arrays))
    assert [".default.direct(" in source for source in sources] == [True, True]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*arrays)
    assert any(event.name.startswith("polykern::") for event in profile.events())


def test_the_only_tensor_may_follow_a_number():
    minus, x = pk.elementwise(lambda a, b: a - b), torch.arange(4.0)
    compiled = torch.compile(lambda x: minus(2.0, x), fullgraph=True, backend="aot_eager")
    assert [compiled(x).tolist() for _ in range(3)] == [[2, 1, 0, -1]] * 3


def test_a_node_s_strings_are_safe_inside_a_c_literal():
    """Inductor's C++ wrapper does not escape them."""

    def double(x):
        return x * 2

    double.__name__ = double.__qualname__ = 'a");\\\n%22\u00e9'
    function, x = pk.elementwise(double), torch.ones(2)
    graph = make_fx(lambda x: function(x) + 0)(x)
    name, call = [each for node in graph.graph.nodes for each in node.args if type(each) is str]
    assert re.fullmatch(r"[\w%{}\[\]:,.~-]+", name + call, re.ASCII)
    assert graph(x + 1).tolist() == [4, 4]


# The same names in each run, with another kernel, result and gradient. No C++ needs compiling.
EDITED = """
import os, torch, polykern as pk
from polykern import lang as kl
from torch._dynamo.utils import counters

torch._inductor.config.cpp.vec_isa_ok = False
torch._inductor.config.compile_threads = 1
factor = float(os.environ["FACTOR"])

@pk.operator
def scale(x):
    return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x)

@pk.operator
def head(x):
    return pk.Call(pk.View.dense("y", x.dtype, [int(factor)]), x=x)

@kl.kernel
def times(x, y):
    for at in kl.each(y.shape[0]):
        y.store(at, (x.load(at) * factor).to(y.dtype))

@scale.planner()
@head.planner()
def plan(call, target):
    return pk.Plan([pk.Launch.over(call.outputs.size, times(call.x, call.outputs), target)])

@scale.gradient(saves=())
def gradient(backward, dy):
    for _ in range(int(factor)):
        dy = scale(dy)
    return dy

class Model(torch.nn.Module):
    def forward(self, x):
        return scale(x)

x = torch.ones(4, requires_grad=True)
assert torch.compile(head, fullgraph=True)(x.detach()).tolist() == [factor] * int(factor)
compiled = [torch.compile(Model(), fullgraph=True)]
compiled.append(torch.compile(torch.export.export(Model(), (x,)).module(), fullgraph=True))
recomputed = lambda x: torch.utils.checkpoint.checkpoint(scale, x, use_reentrant=False)
compiled.append(torch.compile(recomputed, fullgraph=True))
for model in compiled:
    y = model(x)
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert (y.tolist(), dx.tolist()) == ([factor] * 4, [factor**factor] * 4), (y, dx)
assert torch._functorch.config.enable_autograd_cache
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_inductor_s_disk_cache_serves_nothing_old(tmp_path):
    """Each run also makes its first call of polykern while it is being compiled."""
    for factor in ("2", "3"):
        environment = {"FACTOR": factor, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        (hits,) = beside_pytorch(printed_by, (EDITED, environment))
    assert int(hits) > 0, "the cache was not in use"
