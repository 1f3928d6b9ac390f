"""`polykern compare`, and the images that it reads."""

import dataclasses
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from polykern.cli import comparison, models, preprocessing
from polykern.runtime import frontend
from polykern.runtime.operators import REGISTRY
from tests.support import small_models
from tests.support.command_runner import run
from tests.support.processes import LONG

SMALL = ["--image-size", "32", "--batch-size", "3", "--dtype", "float32"]
TINY = "tests.support.small_models:mobile"


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 1e-4)
    monkeypatch.setattr(preprocessing, "_SECONDS", 1e-4)


def compare(*arguments):
    """On the CPU, unless the arguments name another device."""
    return run("compare", "--device", "cpu", *arguments)


def test_agreement_times_and_memory_are_shown(device):
    is_whole = LONG or device == "cuda"
    result = compare("--device", device, *(["-b", 3] if is_whole else [TINY, *SMALL]))
    assert result.exit_code == 0, result.stderr
    for expected in (
        "efficientnet_b0, with seeded random weights" if is_whole else "Dropout and the like",
        "chelsea.png (451x300 RGB), coffee.png (600x400 RGB), camera.png (512x512 L)",
        "The layout is the one that stock PyTorch is faster in.",
        "They give the same bits.",
        "polykern agrees. It trains at",
        "Frozen, it serves at",
        "ONNX Runtime" if device == "cpu" else "polykern replay",
    ):
        assert expected in result.stdout
    assert "training step: compiling for polykern" in result.stderr


@pytest.mark.parametrize(("dtype", "layout"), [("bf16", "nhwc"), ("float64", "channels_first")])
def test_other_dtypes_as_json(dtype, layout, device):
    options = ["--dtype", dtype, "--layout", layout, "--device", device, "--json"]
    found = json.loads(compare(TINY, *SMALL, *options).stdout)
    assert (found["agrees"], found["preprocessing error"]) == (True, 0)
    assert (found["batch"], found["weights"]) == ([3, 3, 32, 32], "own")
    stock, ours, *_ = found["agreement"]
    assert ours["contender"] == "polykern"
    for kind in "outputs", "gradients", "statistics":
        assert ours[f"{kind} error"] < 3 * stock[f"{kind} error"] + 1e-12
    assert ours["gradients error"] > 1e-4 or dtype == "float64"
    assert {row["layout"] for row in found["times"]} == {"NHWC" if dtype == "bf16" else "NCHW"}
    assert min(row["ms"] for row in found["times"]) > 0
    assert found["times"][0]["peak MB"] > 0 or device == "cuda"
    assert found["fused calls"] > 0


def test_a_model_of_sequences_with_several_outputs():
    found = json.loads(
        compare("tests.support.small_models:TwoHeads", "-s", "2x4x6", "--json").stdout
    )
    assert (found["agrees"], found["batch"], found["photos"]) == (True, [2, 4, 6], [])


def test_a_layout_that_the_model_cannot_take_is_passed_over():
    found = json.loads(compare("tests.support.small_models:Flattener", *SMALL, "--json").stdout)
    assert (found["agrees"], found["layout"]) == (True, "NCHW")


@pytest.mark.gpu
def test_torch_compile_joins_on_request():
    result = compare(TINY, *SMALL, "--device", "cuda", "--torch-compile", "--json")
    names = [row["contender"] for row in json.loads(result.stdout)["times"][:4]]
    assert names == ["PyTorch", "torch.compile", "polykern", "polykern replay"]


@pytest.fixture
def plant(monkeypatch):
    """Gives one operator kernels that read or write the filter mirrored."""

    def plant_in(name):
        op = REGISTRY[name]
        choose = op.choose

        def mirrored(call, target):
            weight = call.weight
            step = weight.strides[-1]
            weight = dataclasses.replace(
                weight,
                strides=(*weight.strides[:-1], -step),
                byte_offset=weight.byte_offset
                + (weight.shape[-1] - 1) * step * weight.dtype.itemsize,
            )
            return choose(dataclasses.replace(call, weight=weight), target)

        monkeypatch.setattr(op, "choose", mirrored)
        frontend.forget_calls()

    yield plant_in
    frontend.forget_calls()


@pytest.mark.parametrize(
    ("operator", "first"),
    [
        ("depthwise_conv", "output 0 among the outputs"),
        ("depthwise_conv_grad_input", "0.weight among the gradients"),
        ("depthwise_conv_grad_weight", "1.weight among the gradients"),
    ],
)
def test_a_planted_wrong_kernel_is_caught(operator, first, plant):
    plant(operator)
    result = compare(TINY, *SMALL, "--layout", "nchw")
    assert (result.exit_code, " NO " in result.stdout) == (1, True)
    assert "DISAGREES" in result.stdout.splitlines()[-1]
    assert f"in training step, polykern is wrong in {first}" in result.stderr


def test_one_wrong_level_in_preprocessing_is_caught(monkeypatch):
    exact = preprocessing.Preprocess.__call__

    def one_off(self, images):
        batch = exact(self, images)
        batch[-1, 0, 0, 0] += 1 / 255
        return batch

    monkeypatch.setattr(preprocessing.Preprocess, "__call__", one_off)
    result = compare("torch.nn:PReLU", *SMALL)
    assert (result.exit_code, "from timm's transform" in result.stderr) == (1, True)


@pytest.fixture
def small_timm_model():
    @timm.models.register_model
    def one_stage(pretrained=False, **options):
        shape = {"depths": (1, 0, 0, 0), "dims": (8,) * 4, "kernel_sizes": 3}
        return timm.models.build_model_with_cfg(
            timm.models.ConvNeXt, "one_stage", pretrained, **shape | options
        )

    return one_stage


def test_pretrained_weights_give_labels(tmp_path, small_timm_model):
    model = timm.create_model("one_stage")
    torch.nn.init.constant_(model.get_classifier().bias[285], 100)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    result = compare(f"local-dir:{tmp_path}", "--pretrained", *SMALL)
    assert "with pretrained weights" in result.stdout
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["chelsea.png", *["285", "Egyptian", "cat"] * 2] in rows


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "model_state_dict": state},
        lambda state: {"model": {f"module._orig_mod.{name}": it for name, it in state.items()}},
        lambda state: {"state_dict": {f"net.{name}": it for name, it in state.items()}},
    ],
    ids=["plain", "tutorial", "compiled under DDP", "Lightning"],
)
def test_checkpoints_as_trainers_save_them(wrap, tmp_path):
    trained, model = (timm.create_model("test_resnet", num_classes=n) for n in (7, 1000))
    torch.save(wrap(trained.state_dict()), tmp_path / "last.pt")
    models.load_checkpoint(model, tmp_path / "last.pt")
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_a_checkpoint_gives_classes_or_a_reason(tmp_path):
    model, path = small_models.mobile(), tmp_path / "last.pt"
    torch.nn.init.constant_(model[-1].bias[3], 100)
    torch.save(model.state_dict(), path)
    found = json.loads(compare(TINY, *SMALL, "--checkpoint", path, "--json").stdout)
    assert found["photos"][0]["top class"]["polykern"] == 3
    assert "does not fit the model: Missing" in compare("test_resnet", "--checkpoint", path).stderr
    torch.save(model, path)
    assert "must hold a state_dict" in compare(TINY, "--checkpoint", path).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eficientnet_b0"], "timm has no model 'eficientnet_b0'. Did you mean efficientnet_b0"),
        (["convnext"], "Did you mean convnext_atto"),
        (["efficientnet_b0.nonesuch"], "timm could not load efficientnet_b0.nonesuch"),
        (["efficientnet_blur_b0_x", "--pretrained"], "timm has no model"),
        (["efficientnet_b8", "--pretrained", "--layout", "hwc"], "--layout must be nchw or nhwc"),
        ([TINY, "--pretrained"], "--checkpoint loads weights into your own"),
        ([TINY, "--checkpoint", "absent.pt"], "cannot read absent.pt"),
        ([TINY, "-s", "1,3,8,8", "-b", 2], "--input-shape takes the place of"),
        (["mixnet_xxl", "--pretrained"], "Without --pretrained it needs no download."),
        (["--dtype", "int8"], "--dtype must be float32, bfloat16, float16 or float64"),
        (["no/such/folder"], "is neither a timm model nor a file or folder"),
        (["missing.JPG"], "cannot read missing.JPG: No such file or directory"),
        (
            ["test_resnet", "--image-size", 8, "-b", 1],
            "stock test_resnet fails on a batch of 1x3x8",
        ),
    ],
)
def test_a_bad_request_is_explained(arguments, message):
    result = compare(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


# Images.

COLOURS = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)


@pytest.fixture
def album(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("b [1].JPG", "inner/a.png", "inner/c.png"):
        Image.fromarray(COLOURS).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "inner/a.png").read_bytes()[:-40])
    (tmp_path / "empty.png").touch()
    (tmp_path / "._b.jpg").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("not a photo")
    return tmp_path


def test_a_folder_skips_and_names_what_it_cannot_read(album):
    result = compare("torch.nn:PReLU", album, "--image-size", 32, "-b", 2)
    assert result.exit_code == 0
    assert f"{album}/b [1].JPG (24x16 RGB), {album}/inner/a.png (24x16 RGB)\n" in result.stdout
    assert "the first 2 of 3 images" in result.stdout
    skipped = [line for line in result.stderr.splitlines() if "skipping" in line]
    assert [line.split("/")[-1].split(":")[0] for line in skipped] == ["cut.png", "empty.png"]


def test_each_unreadable_file_is_named_with_its_cause(album):
    (album / "bare").mkdir()
    names = ["inner/a.png", "cut.png", "empty.png", "notes.txt", "gone.png", "bare"]
    result = compare(*(album / name for name in names), "-b", 1)
    assert (result.exit_code, result.stdout) == (2, "")
    for message in (
        f"cannot read {album}/cut.png: image file is truncated",
        f"cannot read {album}/empty.png: the file is empty",
        f"cannot read {album}/notes.txt: it is in no image format that Pillow knows",
        f"cannot read {album}/gone.png: No such file or directory",
        f"the folder {album}/bare holds no image files",
    ):
        assert message in result.stderr
