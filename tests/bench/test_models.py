"""The suites of whole models."""

import json
import os

import pytest
import torch
from torch import nn

from polykern.bench.models import contest, floors, networks, weights, zoo
from polykern.bench.suites import startup
from tests.support import small_models
from tests.support.command_runner import run
from tests.support.processes import LONG


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(zoo, "_build", lambda name, size: (small_models.mobile()[:6], (3, 32, 32)))


def bench(*arguments):
    result = run("bench", "--quick", "--json", "--dtype", "float32", *arguments)
    return result, json.loads(result.stdout or "{}").get("tables")


def test_training_memory_and_inference_are_tabled(small, device):
    result, (training, costs, inference) = bench("models", "--device", device)
    assert result.exit_code == 0
    for table in training, inference:
        (row,) = table["rows"]
        assert row["speed-up"] == row["PyTorch ms"] / row["polykern ms"]
        assert 0 < row["floor ms"] < row["NCHW ms"]
    assert costs["rows"][0]["polykern first step s"] > 0


def test_other_settings_are_rows_of_one_table(small, device):
    result, (table,) = bench("models_settings", "--device", device)
    assert result.exit_code == 0
    assert [row["setting"].split(", ")[1] for row in table["rows"]] == ["batch 2 of 64x64"]
    assert all(row["speed-up"] > 0 for row in table["rows"])


def test_changing_sizes_are_checked_and_timed(small, device):
    result, (models, layer) = bench("sizes", "--device", device, "--only", "inference")
    assert result.exit_code == 0
    assert [row["use"].split()[0] for row in models["rows"]] == ["accelerated", "frozen"]
    assert all(row["speed-up"] > 0 for row in (*models["rows"], *layer["rows"]))


def test_a_start_is_timed_with_the_cache_empty_and_full(device, monkeypatch):
    caches = []

    def start_here(workload, cache):
        caches.append(cache)
        return real_start(workload, cache)

    real_start = startup._start
    monkeypatch.setattr(zoo, "_build", lambda name, size: (nn.Conv2d(3, 3, 1), (3, 8, 8)))
    monkeypatch.setattr(startup, "_start", start_here)
    monkeypatch.setattr(startup, "ProcessPoolExecutor", lambda *_, **__: contest.Here())
    monkeypatch.setenv("POLYKERN_CACHE_DIR", os.environ["POLYKERN_CACHE_DIR"])  # so it is restored
    result, (table,) = bench("startup", "--device", device, "--only", "inference")
    (row,) = table["rows"]
    assert (result.exit_code, row["use"].split(",")[0]) == (0, "frozen")
    assert min(row["cold cache s"], row["warm cache s"]) > 0
    assert caches[0] == caches[1]
    assert not os.path.exists(caches[0])


def test_a_wrong_contender_is_not_timed_and_costs_no_other_row(small, monkeypatch):
    def wrong_in_nchw(model, batch):
        return (lambda x: 2 * model(x)) if batch.is_contiguous() else model

    monkeypatch.setitem(networks.ENGINES, "polykern", wrong_in_nchw)
    monkeypatch.setitem(networks.ENGINES, "accelerate", lambda model, batch: 1 / 0)
    options = "--model", "resnet18,resnet34", "--only", "inference", "--peer", "accelerate"
    result, (table,) = bench("models", "--device", "cpu", *options)
    first, _, mean = table["rows"]
    assert (result.exit_code, first["NCHW ms"], first["accelerate ms"]) == (1, None, None)
    assert mean["speed-up"] > 0
    assert "On resnet34, polykern in NCHW is wrong in output 0" in result.stderr
    assert "fails with ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    "option", ["--model=nonesuch", "--peer=tensorrt", "--only=serving"], ids=str
)
def test_a_bad_setting_is_named(option):
    result, _ = bench("models", "--device", "cpu", option)
    assert (result.exit_code, f"{option.split('=')[0]} takes" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", [zoo.DETECTOR, zoo.CONFORMER, "test_vit"][: 3 if LONG else 2])
def test_every_weight_of_a_workload_gets_a_gradient(name):
    task = zoo.Workload(name, 2, 32, torch.float32, "cpu", 1, training=True).task()
    gradients = networks.Network(task, networks.Contender("PyTorch")).results()["gradients"]
    assert sum(gradient.any() for gradient in gradients.values()) > 0.9 * len(gradients)


def test_the_floor_counts_multiply_adds(monkeypatch):
    monkeypatch.setattr(floors, "arithmetic_floor", lambda products, device: products * 1e3)
    task = networks.Task(
        small_models.mobile(), torch.ones(2, 3, 32, 32), torch.float32, "cpu", True
    )
    assert floors.floor_ms(task) == 3 * 2 * (8 * 64 * 48 + 8 * 36 * 9 + 8 * 5)


def test_only_the_modules_that_draw_random_numbers_are_switched_off():
    model = nn.Sequential(small_models.mobile())
    assert weights.switch_off_randomness(model, torch.ones(2, 3, 32, 32)) == 1
    assert [type(it) for it in model.modules() if not it.training] == [nn.Dropout]
    assert model[0][2].num_batches_tracked == 0


@pytest.mark.gpu
def test_contenders_are_prepared_in_processes_of_their_own():
    options = "--model", "test_convnext", "-b", 4, "--only", "training", "--peer", "none", "--json"
    training, _ = json.loads(run("bench", "models", *options).stdout)["tables"]
    assert training["rows"][0]["no replay speed-up"] > 0


def test_serving_is_timed_beside_the_fastest_peer(small, device):
    result, (table,) = bench("serving", "--device", device)
    (row,) = table["rows"]
    assert (result.exit_code, "ONNX Runtime ms" in row) == (0, device == "cpu")
    assert row["speed-up"] <= row.get("ONNX Runtime ms", row["PyTorch ms"]) / row["polykern ms"]
