"""The examples run, and so does every Python snippet of the README and the docs."""

import ast
import importlib
import re
import runpy
import sys
import textwrap
import types

import pytest

from polykern import lang as kl
from polykern.ops import register_all
from polykern.runtime.operators import REGISTRY
from tests.conftest import GPU
from tests.support import paths, system

ROOT = paths.ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_APART = ("dask_preprocess.py", "finetune.py")
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.name not in TESTED_APART)
PUBLIC_MODULES = ("causal_conv1d", "flax", "testing", "torch", "transforms")
SNIPPET = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register_all()
    before = dict(REGISTRY)
    yield
    for name, op in list(REGISTRY.items()):
        if name not in before and not op.__module__.startswith("polykern"):
            del REGISTRY[name]
    REGISTRY.update(before)  # a snippet may take a built-in operator's name


def snippets(page):
    """Each is padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in SNIPPET.finditer(text)
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_the_snippets_of_a_page_run_in_order(page, monkeypatch):
    if "import pyopencl" in page.read_text():
        system.require_opencl()
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for snippet in snippets(page):
        exec(compile(snippet, page, "exec"), vars(module))
    assert len(snippets(page)) == page.read_text().count("```python")


@pytest.mark.parametrize("needs", ["anywhere", GPU])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, needs, capsys):
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search("'gpu'|on cuda" if needs == "gpu" else ".", output)


def test_the_tutorial_shows_the_examples_code():
    def definitions(source):
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
        return {function.name: ast.dump(function) for function in functions}

    shown = definitions("".join(snippets(ROOT / "docs" / "operators.md")))
    example = definitions((ROOT / "examples" / "rms_norm.py").read_text())
    assert set(example) - set(shown) == {"main", "microseconds"}
    assert all(shown[name] == example[name] for name in set(shown) & set(example))


def test_the_language_reference_covers_every_name():
    text = (ROOT / "docs" / "language.md").read_text()
    assert [name for name in kl.__all__ if not re.search(rf"\bkl\.{name}\b", text)] == []


def test_the_api_reference_covers_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    modules = ["polykern", *(f"polykern.{name}" for name in PUBLIC_MODULES)]
    public = {f"{m}.{name}" for m in modules for name in importlib.import_module(m).__all__}
    assert listed == public - {"polykern.lang"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_up_to_date(page):
    refreshed = runpy.run_path(str(ROOT / "tools" / "refresh_docs.py"))["refreshed"]
    assert refreshed(page.read_text()) == page.read_text(), "run tools/refresh_docs.py"
