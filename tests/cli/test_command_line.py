"""The `info`, `bench` and `cache` commands, and how tables are printed."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import polykern as pk
from polykern.bench import suite_names
from polykern.bench.tables import Table, WrongResultError
from polykern.cli import bench
from polykern.cli.environment import Contention
from polykern.cli.output import figure
from polykern.ops import register_all
from polykern.runtime import cache
from polykern.runtime.operators import REGISTRY, Operator
from tests.support.command_runner import run


def run_without(modules, *arguments):
    """`python -m polykern` where these modules are not installed."""
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules!r}));"
        "runpy.run_module('polykern', run_name='__main__')"
    )
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_version_and_help():
    assert run("--version").stdout == f"polykern {pk.__version__}\n"
    assert all(command in run("-h").stdout for command in ("compare", "info", "bench", "cache"))


def test_info_follows_the_registry(monkeypatch):
    op = Operator(lambda x: None, name="half_on_cpu", dtypes=[pk.lang.f16])
    monkeypatch.setitem(REGISTRY, op.name, REGISTRY.pop(op.name))
    op.planner("cpu")(lambda call, target: None)
    rows = [line.split() for line in run("info").stdout.splitlines()]
    assert ["half_on_cpu", "float16", "-", "-"] in rows
    assert ["depthwise_conv", "floats", "floats", "floats"] in rows
    document = json.loads(run("info", "--json").stdout)
    assert set(document["operators"]) == set(REGISTRY)
    assert document["operators"]["half_on_cpu"] == {"cpu": ["float16"]}
    assert document["devices"][0]["available"] == "yes"


def test_info_lists_the_operators_of_a_user_s_module(tmp_path, monkeypatch):
    source = "from polykern.runtime.operators import operator\n@operator\ndef mine(x): ..."
    (tmp_path / "own_operators.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    try:
        assert "\nmine " in run("info", "--import", "own_operators").stdout
    finally:
        REGISTRY.pop("mine", None)


def test_info_needs_no_framework():
    result = run_without(["torch", "timm", "PIL", "cuda"], "info")
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("depthwise_conv", "resize", "categorical"))
    assert "cuda extra" in result.stdout


@pytest.mark.parametrize(
    ("command", "hidden", "named"),
    [("bench", ["torch"], "torch"), ("compare", ["timm", "PIL"], "timm, pillow")],
)
def test_a_missing_extra_is_named(command, hidden, named):
    result = run_without(hidden, command)
    assert result.returncode == 2
    assert result.stderr == f"polykern: {command} needs {named}: pip install 'polykern[bench]'\n"


@pytest.mark.parametrize("clear", ["clear", "--clear"])
def test_cache_shows_and_clears_only_kernels(clear, tmp_path, monkeypatch):
    folder = tmp_path / "kernels [old]"
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(folder))
    assert run("cache").stdout.startswith(f"{folder}: 0 kernels")
    for name in ("a", "b"):
        cache.write(cache.key(name), b"code")
    (folder / "notes.txt").touch()
    assert json.loads(run("cache", "--json").stdout)["kernels"] == 2
    assert run("cache", clear).stdout == f"Removed 2 kernels from {folder}\n"
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "--import", "nonesuch"], "cannot import 'nonesuch': No module named"),
        (["cache", "purge"], "cache takes show or clear, got 'purge'"),
        (["bench", "depthwize"], "no benchmark for 'depthwize'. Did you mean depthwise?"),
        (["bench", "--dtype", "uint8"], "--dtype must be float32, bfloat16, float16 or float64"),
        (["bench", "--device", "tpu"], "--device must be cpu, cuda or cuda:N, got 'tpu'"),
        (["bench", "--device", "cuda:99"], "--device cuda:99: PyTorch sees"),
    ],
)
def test_a_bad_request_gets_one_line(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("given", "suite"),
    [
        ("Depthwise", "depthwise"),
        ("pk.depthwise_conv", "depthwise"),
        ("depthwise-forms", "depthwise_forms"),
        ("resize", "images"),
        ("to_tensor", "images"),
        ("repeat_interleave", "repeat"),
        ("multinomial", "sampling"),
        ("logical_and", "elementwise"),
        ("model", "models"),
        ("compiled", "models"),
    ],
)
def test_an_operator_names_its_suite(given, suite):
    assert bench.find_suite(given) == suite


def test_every_public_operator_has_a_suite():
    register_all()
    assert {bench.find_suite(name) for name in REGISTRY if hasattr(pk, name)} <= set(suite_names())


@pytest.mark.parametrize(
    ("heading", "value", "text"),
    [
        ("us", 123456.7, "123457"),
        ("us", 12.345, "12.3"),
        ("us", 0.012345, "0.0123"),
        ("us", 1.2e-5, "1.2e-05"),
        ("us", None, "-"),
        ("us", float("inf"), "inf"),
        ("kernels", 1234567, "1234567"),
        ("step speed-up", 1.996, "2.00x"),
        ("step speed-up", 0.9998, "1.00x"),
        ("y error", 0.00391, "3.9e-03"),
    ],
)
def test_figures(heading, value, text):
    assert figure(heading, value) == text


@pytest.fixture
def wide_suite(monkeypatch):
    """Stands in for every suite, and lists the settings that it was given."""
    asked = []

    def run_suite(name, settings):
        asked.append(settings)
        settings.progress("measuring")
        row = {f"contender {n} us": np.float64(1000001 + n) for n in range(20)}
        yield Table("Wide", [{"case": "x[0] :smile:", **row, "floor us": np.nan}], ["A note."])

    monkeypatch.setattr(bench, "run_suite", run_suite)
    return asked


def test_a_piped_table_keeps_every_figure_on_its_row(wide_suite):
    result = run("bench", "models", "--device", "cpu")
    row = next(line for line in result.stdout.splitlines() if line.startswith("x[0] :smile:"))
    assert row.split()[2:] == [*(str(1000001 + n) for n in range(20)), "nan"]
    assert result.stderr == "measuring\n"


def test_json_carries_the_hardware_and_the_versions(wide_suite):
    import torch

    threads = torch.get_num_threads()
    options = ["--device", "CPU", "--dtype", "bf16,FP32", "--quick", "--threads", "1", "--json"]
    try:
        document = json.loads(run("bench", "models", *options).stdout)
    finally:
        torch.set_num_threads(threads)
    (settings,) = wide_suite
    assert (settings.device, settings.dtypes) == ("cpu", ("bfloat16", "float32"))
    assert settings.quick
    assert document["hardware"]["threads"] == 1
    assert "CPU" in document["hardware"]["cpu"]
    assert document["versions"]["polykern"] == pk.__version__
    assert torch.__version__.startswith(document["versions"]["torch"])
    (table,) = document["tables"]
    assert (table["suite"], table["title"], table["notes"][0]) == ("models", "Wide", "A note.")
    assert (table["rows"][0]["contender 0 us"], table["rows"][0]["floor us"]) == (1000001, None)


@pytest.mark.parametrize("waited", [0, 100])
def test_times_from_a_busy_machine_are_flagged(waited, wide_suite, monkeypatch):
    readings = itertools.count(0, waited)
    monkeypatch.setattr(Contention, "_seconds_waited", lambda self: next(readings))
    assert ("unreliable" in run("bench", "models").stdout) == bool(waited)


def test_a_wrong_result_fails_the_benchmark(monkeypatch):
    def run_suite(name, settings):
        yield Table("First", [{"us": 1.0}])
        raise WrongResultError("off by one")

    monkeypatch.setattr(bench, "run_suite", run_suite)
    result = run("bench", "models")
    assert (result.exit_code, "First" in result.stdout) == (1, True)
    assert "wrong result: off by one" in result.stderr
