"""What every depthwise schedule promises, each tested as one contract over all of them."""

import numpy as np
import pytest

import polykern as pk
from polykern.core.dtypes import f32
from polykern.lang import kernels
from polykern.ops.depthwise import planners, reference
from polykern.runtime import frontend
from polykern.testing.comparison import assert_agrees
from tests.support import paths
from tests.support.depthwise_families import LAYERS, ON_A_CPU, ON_A_GPU, every_schedule
from tests.support.depthwise_layers import (
    TOLERANCES,
    check_layer,
    check_transposed,
    kernels_of,
    laid_out,
    last_alternatives,
)

HALVES = [name for name, layer in LAYERS.items() if layer.dtype.is_half]


def check(engine, layer, checker=check_layer, **more):
    return checker(
        engine, layer.shape, layer.kernel, layer.dtype, (layer.layout,) * 2, **layer.options, **more
    )


def all_passes(dy, x, weight, bias, **options):
    y = pk.depthwise_conv(x, weight, bias, **options)
    return y, *pk.depthwise_conv_backward(dy, x, weight, bias, **options)


def expected_of(dy, x, weight, bias, **options):
    y = reference.convolve(x, weight, bias, **options)
    return y, *reference.gradients(dy, x, weight, bias, **options)


def test_every_family_has_a_layer_a_folder_and_a_section_under_its_name():
    page = (paths.ROOT / "docs" / "schedules.md").read_text()
    for _, family, _ in planners.FAMILIES:
        assert family.__name__ in LAYERS
        assert family.__name__ in family.__module__.split(".")
        assert f"# `{family.__name__}`" in page


@every_schedule()
def test_every_pass_is_right_and_runs_on_the_family_s_kernels(engine, layer):
    choices = check(engine, layer)
    assert {choice.planner.removesuffix("_gradients") for choice in choices} == {layer.family}
    assert any(name.startswith(layer.kernels) for name in kernels_of(choices[:1]))


@pytest.mark.filterwarnings("ignore:invalid value")
@every_schedule()
def test_an_infinity_reaches_only_what_depends_on_it(engine, layer):
    arrays = dy, x, _, _ = layer.arrays()
    x[0, 0].flat[-1], x[1, 1].flat[0], x[0, 2].flat[x.shape[-1] - 1] = np.inf, -np.inf, np.nan
    dy[(1, -1, *(size // 2 for size in dy.shape[2:]))] = np.inf
    results, tolerance = engine(all_passes, *arrays, **layer.geometry), TOLERANCES[layer.dtype]
    expected = expected_of(*arrays, **layer.geometry)
    results[2][-1] = expected[2][-1] = 0  # an infinite dy may or may not meet the padding's zeros
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual.astype(float), wanted, 2 * tolerance, 1e-3)


@every_schedule()
def test_subnormals_are_kept(engine, layer):
    _, x, weight, bias = layer.arrays()
    bits = np.arange(x.size, dtype=f"u{x.itemsize}").reshape(x.shape) % 127 + 1
    tiny, weight[...] = laid_out(bits.view(x.dtype), layer.layout), 0
    weight[(..., *(size // 2 for size in layer.kernel))] = 1
    y = engine(pk.depthwise_conv, tiny, weight, 0 * bias, **layer.geometry)
    np.testing.assert_array_equal(
        y.astype(float), reference.convolve(tiny, weight, **layer.geometry)
    )


@every_schedule(HALVES)
def test_float32_parameters_are_rounded_as_they_load(engine, layer):
    (dy, x, *_), (*_, weight, bias) = layer.arrays(), layer._replace(dtype=f32).arrays()
    rounded = dy, x, weight.astype(x.dtype), bias.astype(x.dtype)
    found = engine(all_passes, dy, x, weight, bias, **layer.geometry)
    for first, second in zip(
        found[:2], engine(all_passes, *rounded, **layer.geometry), strict=False
    ):
        assert first.tobytes() == second.tobytes()
    assert [each.dtype for each in found[2:]] == [np.float32] * 2
    assert_agrees(found[2:], expected_of(*rounded, **layer.geometry)[2:], None)


@every_schedule(["row_vectors", "channel_vectors_buffered, planes", *ON_A_GPU])
def test_an_activation_is_fused_and_its_results_are_rounded_once(engine, layer):
    arrays, options = layer.arrays(), layer.geometry | {"activation": "silu"}
    (choice,) = engine(pk.explain, pk.depthwise_conv, *arrays[1:], **options).choices
    assert choice.planner == layer.family
    assert_agrees(engine(all_passes, *arrays, **options), expected_of(*arrays, **options), None)


@every_schedule()
def test_a_transposed_layer_adds_its_bias(engine, layer):
    assert layer.family in {choice.planner for choice in check(engine, layer, check_transposed)}


@every_schedule(ON_A_CPU)
def test_bits_do_not_depend_on_the_thread_count(engine, layer):
    arrays, results = layer._replace(shape=(600, *layer.shape[1:])).arrays(), set()
    for count in (1, 3):
        pk.set_num_threads(count)
        results.add(b"".join(array.tobytes() for array in all_passes(*arrays, **layer.geometry)))
    assert len(results) == 1


@every_schedule(ON_A_GPU)
def test_64_bit_indices(monkeypatch, engine, layer):
    monkeypatch.setattr(kernels, "NARROW_INDEX_LIMIT", 0)
    frontend.forget_calls()
    check(engine, layer)
    frontend.forget_calls()


@every_schedule([name for name in ON_A_GPU if name != "large_filters"])
def test_what_autotuning_may_choose_is_right(engine, layer):
    with last_alternatives() as counts:
        check(engine, layer)
    assert counts
