"""Every operator in exported and traced programs, on meta and fake tensors, and under opcheck."""

import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import polykern as pk
import polykern.torch
from tests.data.programs import write
from tests.support import paths, torch_calls
from tests.support.processes import in_new_process
from tests.support.torch_calls import (
    BATCH,
    CASES,
    Calling,
    assert_agree,
    every_case,
    gate,
    our_nodes,
    results_and_gradients,
    some_cases,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

SIZED_BY_DATA = CASES["repeat to a size that the data decide"]


def exported(case, **how):
    arrays, batch = case.arrays(), torch.export.Dim("batch")
    sizes = tuple({0: batch} if each.shape[:1] == (BATCH,) else None for each in arrays)
    return torch.export.export(Calling(case.ours), arrays, dynamic_shapes=(sizes,), **how)


def check(function, case, batch=9):
    arrays = case.arrays(batch)
    assert_agree(*(results_and_gradients(each, arrays) for each in (function, case.reference)))


@some_cases
def test_an_exported_program_takes_any_batch_and_has_gradients(case):
    program = exported(case)
    assert our_nodes(program.graph)
    assert not any('"live"' in node.args[3] for node in our_nodes(program.graph))
    check(program.module(), case)


@pytest.mark.parametrize("name", ["3-D with an activation", "repeat unchecked", "elementwise"])
def test_strict_export_decompositions_and_transforms_of_a_program(name):
    case = CASES[name]
    program = exported(case, strict=True).run_decompositions()
    assert not any('"live"' in node.args[3] for node in our_nodes(program.graph))
    check(program.module(), case)
    arrays = case.arrays(grad=False)
    assert_agree(*(torch.func.jvp(f, arrays, arrays) for f in (program.module(), case.reference)))


@some_cases
def test_make_fx_and_jit_trace_record_the_call_and_not_its_result(case):
    zeros = tuple(torch.zeros_like(each) for each in case.arrays())
    case.ours(*zeros)  # so that there is a shortcut to miss
    check(make_fx(Calling(case.ours), pre_dispatch=True)(*zeros), case, BATCH)
    check(make_fx(Calling(case.ours))(*zeros), case, BATCH)
    check(torch.jit.trace(Calling(case.ours), zeros, check_trace=False), case, BATCH)


def metadata(results):
    flat = torch.utils._pytree.tree_leaves(results)
    return [(each.shape, each.stride(), each.dtype) for each in flat]


@every_case
def test_meta_and_fake_tensors_get_the_real_shapes_strides_and_dtypes(case):
    def backwards(array):
        order = tuple(reversed(range(array.ndim)))
        return array.detach().permute(order).contiguous().permute(order).requires_grad_()

    real = [backwards(each) for each in case.arrays()]
    meta = [each.detach().to("meta").requires_grad_() for each in real]
    if case is SIZED_BY_DATA:
        with pytest.raises(ValueError, match="size depends on data, and meta tensors have none"):
            case.ours(*meta)
        return
    expected = metadata(case.ours(*real))
    with FakeTensorMode() as mode:
        assert metadata(case.ours(*map(mode.from_tensor, real))) == expected
    results, gradients = results_and_gradients(case.ours, meta)
    assert metadata(results) == expected
    assert [each.shape for each in gradients] == [each.shape for each in real]


class Nodes(torch.fx.Interpreter):
    """Collects the arguments of our nodes."""

    def call_function(self, target, arguments, named):
        if str(target).startswith("polykern."):
            self.found.append((target, arguments))
        return super().call_function(target, arguments, named)


@pytest.mark.parametrize(
    "name", ["depthwise_conv", "preprocess with a box", "elementwise", "categorical"]
)
def test_opcheck(name):
    case = CASES[name]
    nodes = Nodes(exported(case).graph_module)
    nodes.found = []
    nodes.run(*case.arrays(grad=False))
    for target, (operator, tensors, *rest) in nodes.found:
        tensors = [each.transpose(0, -1).contiguous().transpose(0, -1) for each in tensors]
        quick = ("test_schema", "test_faketensor")
        torch.library.opcheck(target, (operator, tensors, *rest), test_utils=quick)
        torch.library.opcheck(target, (operator, [t.requires_grad_() for t in tensors], *rest))


def test_an_exported_program_follows_autocast_as_a_convolution_does():
    case = CASES["depthwise_conv"]
    arrays = tuple(each.float() for each in case.arrays(grad=False))
    module = torch.export.export(Calling(case.ours), arrays).module()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert module(*arrays).dtype == torch.bfloat16
        assert torch.equal(compiled(*arrays), case.ours(*arrays))


def test_a_program_from_a_later_release_is_refused():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="in format 2; this release reads format 1"):
        torch.ops.polykern.call("resize", [x], [], "{}", 2)
    with pytest.raises(ValueError, match="calls later, which this polykern lacks"):
        torch.ops.polykern.call("later", [x], [], "{}", 1)


def test_the_schemas_are_those_of_format_1():
    rest = "(str name, Tensor[] tensors, SymInt[] sizes, str call, int version) -> Tensor[]"
    for name in ("call", "call_and_wait"):
        assert str(getattr(torch.ops.polykern, name).default._schema) == f"polykern::{name}{rest}"


@pytest.mark.parametrize(
    "path", sorted((paths.DATA / "programs").glob("*.pt2")), ids=lambda p: p.name
)
def test_a_program_of_each_format_gives_what_it_gave(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_calls", torch_calls)  # as the programs name it
    program, stored = torch.export.load(path), torch.load(path.with_suffix(".pt"))
    assert_agree(program.module()(*stored["arguments"]), stored["results"])


def test_every_public_function_exports_with_a_dynamic_batch_and_plain_values():
    program, arrays = write.program(), write.arrays(3)
    assert_agree(program.module()(*arrays), write.everything(*arrays))
    for node in our_nodes(program.graph):
        assert '"live"' not in node.args[3]
        assert '"pickle"' not in node.args[3]


LOADING = """
import os, sys, torch, polykern.torch
polykern.logical_not(torch.ones(2))
assert "torch._dynamo" not in sys.modules, "which takes seconds to import"
folder = os.environ["FOLDER"]
program = torch.export.load(f"{folder}/model.pt2").module()
torch.save(program(*torch.load(f"{folder}/arrays.pt")), f"{folder}/arrays.pt")
"""


def test_a_saved_program_runs_in_another_process(tmp_path, monkeypatch):
    """It finds built-in operators by itself, imports a module's, and carries a closure's code."""
    offset = 3
    shifted = pk.elementwise(lambda x: x + offset)

    def function(x, weight):
        return shifted(gate(pk.repeat_interleave(pk.depthwise_conv(x, weight), 2, 0), 2))

    arrays = CASES["depthwise_conv"].arrays(grad=False)[:2]
    torch.export.save(torch.export.export(Calling(function), arrays), tmp_path / "model.pt2")
    torch.save(arrays, tmp_path / "arrays.pt")
    monkeypatch.chdir(paths.ROOT)
    in_new_process(LOADING, 300, FOLDER=str(tmp_path))
    assert torch.equal(torch.load(tmp_path / "arrays.pt"), function(*arrays))
