"""The image operators against MXNet's recorded results, and faults reported in other libraries."""

import json

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from tests.support import paths
from tests.support.image_references import IMAGENET, noise, pillow_resize

DATA = paths.DATA / "images"
CASES = json.loads((DATA / "cases.json").read_text())
MXNET_METHODS = ["nearest", "bilinear", "bicubic", "area", "lanczos"]
BOUNDS = {"float64": 1e-14, "float32": 1e-6, "float16": 2e-3}

ALLOWED_HERE = {"normalize_p012": "two channels", "resize_p036": "float16"}
ALLOWED_HERE |= {"to_tensor_p010": "grey", "resize_p034": "grey", "resize_p037": "int32"}
REFUSED_HERE = {"normalize_p011": "a std of zero"}


def _arrays(case, part):
    with np.load(DATA / f"{case['op']}.npz") as stored:
        return {role: stored[key] for role, key in case.get(part, {}).items()}


def _run(engine, case):
    """polykern's results, by MXNet's names for them."""
    given, options = _arrays(case, "inputs"), case["params"]
    if case["op"] == "to_tensor":
        return {"y": engine(pk.to_tensor, given["x"])}
    if case["op"] == "normalize":
        mean, std = (np.float32(options[name]).tolist() for name in ("mean", "std"))
        return {
            "y": engine(pk.normalize, given["x"], mean, std),
            "dx": engine(pk.normalize_grad, given["dy"], std),
        }
    size = np.atleast_1d(options["size"]).tolist()[::-1]
    size = size * 2 if len(size) == 1 and not options["keep_ratio"] else size
    method = dict(enumerate(MXNET_METHODS)).get(options["interp"], "automatic")
    results = {"y": engine(pk.resize, given["x"], size, method=method, convention="opencv")}
    if "extra" in case:
        results["y_align_corners"] = engine(pk.resize, given["x"], size, convention="corners")
    return results


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_agrees_with_mxnet(engine, case):
    if case["id"] in REFUSED_HERE or ("error" in case and case["id"] not in ALLOWED_HERE):
        with pytest.raises((ValueError, TypeError), match=case["op"]):
            _run(engine, case)
        return
    results = _run(engine, case)
    assert np.isfinite(results["y"]).all()
    for role, expected in (_arrays(case, "expected") | _arrays(case, "extra")).items():
        assert (results[role].shape, results[role].dtype) == (expected.shape, expected.dtype)
        error = abs(results[role].astype(np.float64) - expected).max()
        if case["params"].get("interp") == 0:
            assert error == 0
        elif expected.dtype == np.uint8:
            assert error <= 1
        else:
            bound = BOUNDS["float16" if case["dtype"] == "float16" else expected.dtype.name]
            assert error <= (5e-6 if case["op"] == "resize" else bound) * max(
                1, abs(expected).max()
            )


def _row(engine, values, width, **options):
    row = np.array(values, np.uint8).reshape(1, -1, 1)
    return engine(pk.resize, row, (1, width), **options).ravel().tolist()


def test_bilinear_is_the_named_library_s(engine):
    spike = [0, 0, 0, 255, 0, 0, 0, 0]
    assert _row(engine, spike, 2) == [46, 27]
    assert _row(engine, spike, 2, convention="opencv") == [0, 0]


def test_nearest_is_the_named_library_s(engine):
    assert _row(engine, range(5), 3, method="nearest") == [0, 2, 4]
    assert _row(engine, range(5), 3, method="nearest", convention="opencv") == [0, 1, 3]
    assert _row(engine, range(8), 6, method="nearest") == [0, 2, 3, 4, 5, 7]
    ramp = np.arange(128, dtype=np.uint8).reshape(1, 128, 1)
    expected = pillow_resize(ramp, (1, 160), "nearest").ravel()
    assert (expected != ((np.arange(160) + 0.5) * 0.8).astype(int)).any()  # it accumulates
    assert _row(engine, range(128), 160, method="nearest") == expected.tolist()
    listed = engine(pk.preprocess, [ramp], (1, 160), crop=(1, 100), method="nearest")
    assert (listed.ravel() * 255).round().tolist() == expected[30:130].tolist()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_resize_sums_in_float32(engine, dtype):
    image = (noise(1, 3, 8, 8) / 7).astype(dtype)
    halves, singles = (
        engine(pk.resize, x, (4, 4), data_format="channels_first")
        for x in (image, image.astype(np.float32))
    )
    np.testing.assert_array_equal(halves, singles.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_level_is_normalised_with_one_rounding(engine, dtype):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    exact = (levels / 255 - IMAGENET["mean"]) / IMAGENET["std"]
    result = engine(pk.preprocess, levels, (16, 16), dtype=dtype, **IMAGENET).transpose(1, 2, 0)
    singles = (levels / np.float32(255) - np.float32(IMAGENET["mean"])) / np.float32(
        IMAGENET["std"]
    )
    np.testing.assert_array_equal(result, singles.astype(dtype))
    assert (result != exact.astype(dtype)).sum() <= 2
