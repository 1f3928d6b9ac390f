"""The depthwise suites, and saved results: showing them again and drawing them."""

import json
import types
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from polykern.bench import timing
from polykern.bench.depthwise import comparison, passes, peers
from polykern.bench.depthwise.shapes import Layer
from polykern.bench.tables import Settings, Table, WrongResultError
from tests.support.command_runner import run

pytest_plugins = ["tests.support.jax_setup"]

SAVED = {
    "hardware": {"system": "Linux x86_64", "cpu": "A CPU", "threads": 1},
    "versions": {"polykern": "0.1.0", "torch": "2.14.1"},
    "device": "cpu",
    "quick": False,
    "tables": [
        {
            "suite": suite,
            "title": f"{suite} in {dtype}",
            "rows": [{"layer": "8,8,3,1", "us": 12.5, "speed-up": ratio}],
            "notes": [],
        }
        for suite, dtype, ratio in [
            ("depthwise", "float16", 2.5),
            ("depthwise", "bfloat16", 3.75),
            ("repeat", "bfloat16", 9.0),
        ]
    ],
}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(SAVED))
    return path


def texts(svg):
    return [node.text for node in ElementTree.parse(svg).iter() if node.tag.endswith("text")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_are_shown_again(saved, encoding):
    saved.write_text(json.dumps(SAVED, indent=2), encoding=encoding, newline="\r\n")
    shown = run("bench", "--load", str(saved)).stdout
    assert shown.startswith("A CPU, 1 thread; PyTorch 2.14.1, polykern 0.1.0\n")
    assert all(ratio in shown for ratio in ("2.50x", "3.75x", "9.00x"))


def test_a_chart_has_the_tables_that_were_asked_for(saved, tmp_path):
    chart = tmp_path / "chart.svg"
    run("bench", "depthwise", "--dtype", "fp16", "--load", str(saved), "--chart", str(chart))
    assert [text for text in texts(chart) if text.endswith("x")] == ["2.5x"]
    assert {"8,8,3,1", "depthwise in float16"} <= set(texts(chart))


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("", [], "is not what `polykern bench --json` writes"),
        ("[]", [], "is not what"),
        (json.dumps({**SAVED, "hardware": {}}), [], "is not what"),
        (json.dumps(SAVED).replace("12.5", "[1]"), [], "is not what"),
        (json.dumps(SAVED), ["--load", "absent.json"], "cannot read absent.json"),
        (json.dumps(SAVED), ["--quick"], "--load measures nothing"),
        (json.dumps(SAVED), ["--chart", "chart.gif"], "must end in .svg, .png, .pdf"),
        (json.dumps(SAVED), ["--chart", "absent/chart.svg"], "there is no folder absent"),
        (json.dumps(SAVED), ["images", "--chart", "chart.svg"], "no table has a speed-up"),
    ],
    ids=range(9),
)
def test_bad_requests_for_saved_results(saved, contents, options, message):
    saved.write_text(contents)
    result = run("bench", "--load", str(saved), *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_common_layers_are_timed_beside_onnx_runtime_and_drawn(tmp_path):
    chart = tmp_path / "chart.svg"
    options = ["--quick", "--json", "--device", "cpu", "--dtype", "float32", "--chart", str(chart)]
    planar, _ = json.loads(run("bench", "depthwise", *options).stdout)["tables"]
    row = planar["rows"][0]
    stock, ours = (comparison.total(row, side) for side in ("PyTorch", "polykern"))
    assert row["speed-up"] == stock / ours
    assert row["ONNX Runtime forward us"] > 0
    assert f"{row['speed-up']:.3g}x" in texts(chart)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, WrongResultError])
def test_a_run_that_stops_early_keeps_its_finished_tables(stop, monkeypatch):
    def one_table(suite, settings):
        yield Table("finished", [{"us": 1.5}])
        raise stop

    monkeypatch.setattr("polykern.cli.bench.run_suite", one_table)
    result = run("bench", "repeat", "--json", "--device", "cpu")
    (table,) = json.loads(result.stdout)["tables"]
    assert (table["title"], "stopped early" in table["notes"][-1]) == ("finished", True)
    assert result.exit_code != 0


@pytest.mark.gpu
def test_torch_compile_as_a_peer_is_checked_and_timed():
    problem = passes.Problem.draw(Layer(4, 6, 3, 2), 2, torch.bfloat16, "NHWC", "cuda")
    reference = passes.Reference(problem)
    assert peers.compiled_time(problem, reference) > 0
    with pytest.raises(WrongResultError, match=r"forward of layer 4,6,3,2 .* by torch\.compile"):
        peers.compiled_time(problem._replace(weight=-problem.weight), reference)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_jax_as_a_peer_is_checked_and_timed(layout):
    problem = passes.Problem.draw(Layer(4, 6, 3, 2), 2, torch.float32, layout, "cpu")
    reference = passes.Reference(problem)
    assert peers.jax_time(problem, reference) > 0
    with pytest.raises(WrongResultError, match=r"forward of layer 4,6,3,2 .* by JAX"):
        peers.jax_time(problem._replace(weight=-problem.weight), reference)


@pytest.mark.parametrize("suite", ["depthwise_forms", "depthwise_large", "depthwise_worst"])
def test_the_other_depthwise_suites_run(suite, device):
    result = run("bench", suite, "--quick", "--json", "--device", device)
    tables = json.loads(result.stdout)["tables"]
    assert min(row["speed-up"] for table in tables for row in table["rows"]) > 0


@pytest.mark.gpu
def test_a_job_that_fails_in_a_graph_leaves_the_gpu_usable():
    def draw():
        return torch.rand(8, device="cuda")

    with pytest.raises(ZeroDivisionError):
        timing.graph_time([draw, lambda: 1 / 0])
    assert not torch.equal(draw(), draw())
    assert timing.graph_time([draw]) > 0


@pytest.mark.gpu
def test_another_thread_may_allocate_while_a_graph_is_captured():
    def allocate():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(1 << 24, device="cuda").sum().item()

    def job():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(allocate).result()
        return torch.ones(8, device="cuda")

    assert timing.graph_time([job]) > 0


def test_a_wrong_pass_is_never_timed(monkeypatch):
    monkeypatch.setattr(passes.api, "depthwise_conv_grad_input", lambda dy, *_, **__: dy)
    with pytest.raises(WrongResultError, match=r"dx of layer 16,14,3,1 in torch\.float32 by poly"):
        comparison.measure(Layer(16, 14, 3), 1, "float32", "NCHW", Settings("cpu"))


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 7, 5, 2, multiplier=2),
        Layer(2, 9, 3, dilation=4),
        Layer(2, 9, 4, rank=1, causal=True),
        Layer(2, 4, 3, rank=3),
        Layer(2, 5, 4, 2, transposed=True),
    ],
    ids=str,
)
def test_the_floor_counts_the_products_that_miss_the_padding(layer):
    forward = passes.torch_passes(layer, torch.ones(layer.features, 1, *layer.taps))["forward"]
    x = torch.ones(1, layer.channels, *[layer.size] * layer.rank)
    y = forward(x, None)
    assert (layer.products(), layer.elements()) == (y.sum(), x.numel() + y.numel())


@pytest.mark.parametrize(("system_share", "least", "runs"), [(0.9, 1, 5), (0, 50, 3)])
def test_page_faults_do_not_use_up_a_job_s_time(system_share, least, runs, monkeypatch):
    clock, durations = {"wall": 0, "system": 0}, [50, 50, 50, 50, 1, 1]

    def job():
        taken = durations.pop(0)
        clock["wall"] += taken
        clock["system"] += taken * system_share * (taken > 1)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock["wall"]))
    monkeypatch.setattr(timing, "_system_seconds", lambda: clock["system"])
    assert timing.race({"job": job}, seconds=120) == {"job": least * 1e6}
    assert len(durations) == 6 - runs
