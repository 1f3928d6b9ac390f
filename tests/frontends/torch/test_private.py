"""PyTorch's private names live in one module, which says so when a release lacks one."""

import ast
import importlib.util

import pytest
import torch

from polykern.frontends.torch import private
from tests.support.paths import ROOT

SOURCE = ROOT / "src" / "polykern"
# Of objects, whose type a reader of the source cannot tell.
ATTRIBUTES = {"_current_level", "_input_metadata", "_is_zerotensor", "_is_view", "_sequence_nr"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_in(text):
    nodes, roots, paths = list(ast.walk(ast.parse(text))), {"torch"}, []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            if path.partition(".")[0] == "torch":
                roots.add(alias.asname or alias.name)
                paths.append(path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            if path.partition(".")[0] in roots or node.attr in ATTRIBUTES:
                paths.append(path)
    return {path for path in paths if any(map(is_private, path.split(".")))}


def test_the_search_finds_each_way_to_name_one():
    text = "from torch import nn, _C\nimport torch._dynamo\nnn.Module._apply\nnode._sequence_nr()"
    expected = {"torch._C", "torch._dynamo", "nn.Module._apply", "node._sequence_nr"}
    assert private_names_in(text) == expected


def test_no_other_module_names_one():
    files = set(SOURCE.rglob("*.py")) - {SOURCE / "frontends/torch/private.py"}
    texts = {str(file.relative_to(SOURCE)): file.read_text() for file in files}
    found = {name: private_names_in(text) for name, text in texts.items() if "torch" in text}
    assert {name: paths for name, paths in found.items() if paths} == {}


def test_this_release_has_every_name():
    lacking = ("_cuda_",) if not torch.backends.cuda.is_built() else ()
    for name, path in private.NAMES.items():
        if name not in private.OPTIONAL and not any(word in path for word in lacking):
            assert getattr(private, name) is not None


def test_a_missing_name_is_reported_with_the_release(monkeypatch):
    monkeypatch.setitem(private.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"uses torch\._C\._gone, which PyTorch 2\.\S+ lacks"):
        from polykern.frontends.torch.private import gone  # noqa: F401


@pytest.mark.parametrize(
    ("version", "is_old"),
    [("2.6.0+cu124", True), ("2.7.1", True), ("2.8.0a0+5228986c39.nv25.06", False)],
)
def test_an_old_release_gets_a_message(monkeypatch, version, is_old):
    monkeypatch.setattr(torch, "__version__", version)
    fresh = importlib.util.module_from_spec(private.__spec__)
    if is_old:
        with pytest.raises(ImportError, match=r"needs PyTorch 2\.8 or later, but 2\.[67]"):
            private.__spec__.loader.exec_module(fresh)
    else:
        private.__spec__.loader.exec_module(fresh)
        assert fresh.dual_level() == -1
