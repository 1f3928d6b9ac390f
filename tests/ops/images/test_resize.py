"""resize against Pillow, PyTorch and OpenCV, and its gradient."""

import re

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.ops.images.tables import after_adding
from tests.support import image_references as reference
from tests.support.image_references import METHODS, noise, pillow_resize
from tests.support.kernel_calls import run_kernel
from tests.support.processes import LONG

OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}
FILTERS = [(method, name) for name in ("pillow", "opencv") for method in METHODS]
FILTERS.append(("bilinear", "corners"))
SHAPES = [((37, 53), (16, 21)), ((9, 14), (31, 40)), ((40, 7), (11, 30)), ((1, 6), (3, 1))]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def hardware(request):
    """The engines that are quick enough for large images."""
    return testing.Engine(request.param)


@st.composite
def resizes(draw, most_pixels=400_000):
    """Sides from 1 to 8192, spread evenly over the octaves, where no pass makes a huge image."""

    def sides(most):
        octaves = [draw(st.integers(0, most.bit_length() - 1)) for _ in range(2)]
        return [min(draw(st.integers(1 << n, 2 << n)), most) for n in octaves]

    first = sides(8192)
    heights, widths = draw(st.permutations([first, sides(min(most_pixels // max(first), 8192))]))
    return tuple(zip(heights, widths, strict=True))


def _assert_pillow_s_bits(engine, shape, size, method, convention, channels=3):
    """As a batch and as a list, whose tables are built in different places."""
    image = noise(*shape, channels, seed=sum(shape))
    expected = pillow_resize(image, size, method, convention)
    options = {"method": method, "convention": convention}
    np.testing.assert_array_equal(engine(pk.resize, image, size, **options), expected)
    listed = engine(pk.preprocess, [image], size, **options)[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(listed, expected / np.float32(255))


@pytest.mark.parametrize(
    ("method", "convention"),
    [
        *[(m, "pillow") for m in METHODS],
        *[(m, "pillow12") for m in (METHODS if LONG else ["bicubic"])],
    ],
)
@settings(max_examples=40 if LONG else 12)
@given(resizes())
@example(((8192, 3), (1, 5)))
@example(((2, 8192), (3, 1)))
@example(((1, 1), (40, 8192)))
@example(((300, 230), (224, 224)))
def test_uint8_has_pillow_s_bits(hardware, method, convention, shapes):
    _assert_pillow_s_bits(hardware, *shapes, method, convention)


@pytest.mark.parametrize("method", METHODS if LONG else ["bicubic"])
def test_8k_down_and_up(hardware, method):
    for shape, size in ((4320, 7680), (224, 398)), ((270, 480), (4320, 7680)):
        image = noise(*shape, 1)
        result = hardware(pk.resize, image, size, method=method)
        assert np.array_equal(result, pillow_resize(image, size, method))


@pytest.mark.parametrize("method", METHODS)
def test_gpu_kernels_have_pillow_s_bits_on_the_interpreter(method):
    for shapes in [*SHAPES, ((300, 9), (2, 8)), ((700, 290), (9, 3))][
        : 4 if method == "area" else 5
    ]:
        _assert_pillow_s_bits(testing.Engine("interpreter:sm_90"), *shapes, method, "pillow")


def test_every_instruction_set_has_pillow_s_bits(cpu_level):
    for shapes in [*SHAPES, ((90, 700), (33, 50))]:
        image = noise(*shapes[0], 3)
        result = cpu_level(pk.resize, image, shapes[1], method="lanczos")
        np.testing.assert_array_equal(result, pillow_resize(image, shapes[1], "lanczos"))


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_cpu_kernels_stay_in_bounds(target):
    engine = testing.Engine(f"interpreter:{target}")
    for shape, size in ((18, 23), (5, 17)), ((21, 5), (3, 7)):
        image = noise(*shape, 3)
        result = engine(pk.preprocess, [image], size, flip=True)
        np.testing.assert_array_equal(result, reference.preprocess([image], size, flip=[True]))


@pytest.mark.parametrize("shape", [(900, 1500), (1500, 600), (20_000, 9), (2, 20_000)])
def test_flips_with_windows_of_hundreds_of_pixels(hardware, shape):
    images, options = [noise(*shape, 3)], {"flip": [True], "method": "lanczos"}
    result = hardware(pk.preprocess, images, (3, 5), **options)
    np.testing.assert_array_equal(result, reference.preprocess(images, (3, 5), **options))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_long_windows_in_any_memory_order(dtype):
    pixels = noise(3, 2501, 4).astype(dtype)
    expected = pillow_resize(pixels[..., :3], (2, 3), "bilinear")
    planes = np.moveaxis(np.moveaxis(pixels[..., :3], 2, 0).copy(), 0, 2)
    for image in pixels[..., :3], pixels[..., :3].copy(), planes:
        np.testing.assert_allclose(pk.resize(image, (2, 3)), expected, rtol=1e-5)


def test_one_channel_of_floats_has_pillow_s_mode_f(engine):
    for shape, size in ((5, 701), (2, 3)), ((3, 6), (4, 37)):
        image = noise(*shape, 1).astype(np.float32)
        expected = pillow_resize(image, size, "bilinear")
        np.testing.assert_allclose(engine(pk.resize, image, size), expected, rtol=1e-5)
    image[1, 1] = np.inf  # an axis that keeps its size has weights of one, and zeros after them
    assert np.isinf(engine(pk.resize, image, (5, 6))).any(0)[:, 0].tolist() == [0, 1, 0, 0, 0, 0]


def test_a_long_window_ignores_an_infinity_under_a_zero_weight():
    image = np.ones((1, 3003, 3), np.float32)
    image[0, 1501] = np.inf  # the middle output's centre, where its neighbours' triangles end
    assert np.isinf(pk.resize(image, (1, 3))[0, :, 0]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 9, 40, 21), (70, 75)), ((1, 30, 7, 300), (4, 9)), ((1, 3, 2, 8200), (5, 3))],
)
def test_feature_maps_and_their_gradients_agree_with_pytorch(shape, size):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)).movedim(3, 1)
    found = pk.resize(x.requires_grad_(), size, data_format="channels_first")
    expected = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *[torch.autograd.grad(y, x, expected) for y in (found, expected)], atol=1e-4, rtol=1e-5
    )


def test_deep_lines_and_long_sums_stay_in_bounds():
    engine = testing.Engine("interpreter:avx2")
    for shape, size in ((5, 4, 70), (6, 7)), ((9, 6, 9), (8, 2)), ((1, 700, 3), (1, 1)):
        image = noise(*shape)
        found = engine(pk.resize, image, size, method="bicubic")
        np.testing.assert_array_equal(found, pillow_resize(image, size, "bicubic"))


@pytest.mark.parametrize("level", ["sm_75", "sm_90"])
def test_the_gpu_kernel_leaves_room_for_five_blocks(assemble, level):
    with testing.Engine(f"interpreter:{level}").running():
        (choice,) = pk.explain(pk.resize, noise(9, 9, 3), 4).choices
    launch = choice.plan.launches[-1]
    report = assemble(launch.trace(choice.target).function, choice.target)
    assert int(re.search(r"Used (\d+) registers", report)[1]) * launch.threads * 5 <= 1 << 16


@pytest.mark.parametrize("channels", [1, 4, 5, 37] if LONG else [1, 5, 37])
def test_any_number_of_channels(engine, channels):
    image = noise(21, 45, channels)
    for size in (12, 18), (5, 44):
        expected = pillow_resize(image, size, "bicubic")
        np.testing.assert_array_equal(engine(pk.resize, image, size, method="bicubic"), expected)


@pytest.mark.parametrize("method", ["bilinear", "area", "lanczos"])
def test_white_stays_white(method):
    white = np.full((1500, 1500, 3), 255, np.uint8)
    for side in 7, 11, 223, 1499:
        assert (pk.resize(white, side, method=method) == 255).all()


def test_hamming_has_pillow_s_bits():
    image = noise(60, 33, 3)
    expected = Image.fromarray(image).resize((50, 21), Image.HAMMING)
    options = {"method": Image.HAMMING, "convention": reference.INSTALLED}
    np.testing.assert_array_equal(pk.resize(image, (21, 50), **options), expected)


def test_the_order_of_the_passes_tells_the_releases_apart():
    image = noise(200, 60, 3)
    assert (pk.resize(image, (40, 50)) != pk.resize(image, (40, 50), convention="pillow12")).any()


@pytest.mark.parametrize("method", METHODS)
def test_floats_agree_with_pillow_s_mode_f(engine, method):
    for shape, size in SHAPES:
        image = noise(*shape, 3) / np.float32(3)
        expected = pillow_resize(image, size, method)
        np.testing.assert_allclose(
            engine(pk.resize, image, size, method=method), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    ("convention", "options"),
    [
        ("pillow", {"mode": "bilinear", "antialias": True}),
        ("pillow", {"mode": "bicubic", "antialias": True}),
        ("opencv", {"mode": "bicubic"}),
        ("corners", {"mode": "bilinear", "align_corners": True}),
    ],
)
def test_floats_and_gradients_agree_with_pytorch(device, convention, options):
    for shape, size in SHAPES[:3]:
        x = torch.randn(2, 3, *shape, dtype=torch.float64, device=device, requires_grad=True)
        theirs = torch.nn.functional.interpolate(x, size, **options)
        ours = pk.resize(
            x, size, method=options["mode"], convention=convention, data_format="channels_first"
        )
        dy = torch.randn_like(ours)
        results = [(y, *torch.autograd.grad(y, x, dy)) for y in (ours, theirs)]
        torch.testing.assert_close(*results, atol=1e-12, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=20 if LONG else 6)
@given(resizes(20_000))
@example(((2, 2460), (7, 333)))
@example(((3143, 4), (700, 129)))
def test_opencv_s_convention_agrees_with_cv2(hardware, method, shapes):
    shape, size = shapes
    image, options = noise(*shape, 3), {"method": method, "convention": "opencv"}
    # OpenCV holds positions in float32, so its floats stray further along a longer side.
    for x, bound in (image, 1), (image / np.float32(255), 1e-5 + 2e-7 * sum(shape)):
        expected = cv2.resize(x, size[::-1], interpolation=OPENCV[method]).astype(np.float64)
        result = hardware(pk.resize, x, size, **options)
        assert abs(result - expected).max() <= (0 if method == "nearest" else bound)
        listed = hardware(pk.preprocess, [x], size, scale=1 / 255, **options)[0]
        np.testing.assert_allclose(listed.transpose(1, 2, 0) * 255, result, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("method", "convention"), FILTERS)
def test_the_gradient_is_the_transpose(engine, method, convention):
    rng, options = np.random.default_rng(0), {"method": method, "convention": convention}
    for shape, size in ((17, 23), (6, 9)), ((9, 4), (5, 35)), ((1, 2), (2, 40)):
        x, dy = rng.standard_normal((*shape, 3)), rng.standard_normal((*size, 3))
        y = engine(pk.resize, x, size, **options)
        dx = engine(pk.resize_grad, dy, x.shape, **options)
        assert (y * dy).sum() == pytest.approx((x * dx).sum(), abs=1e-11)


@pytest.mark.parametrize(
    ("data_format", "dtype"),
    [
        *[("channels_last", dtype) for dtype in ("uint8", "bfloat16", "float32")],
        *[("channels_last", "float16")] * LONG,
        ("channels_first", "float64"),
    ],
)
def test_resize_conforms(engine, data_format, dtype):
    def sample(draw, size):
        shape = (2, 7, size, 3) if size else (0, 7, 5, 3)
        x = draw(*shape) if data_format == "channels_last" else draw(shape[0], 3, *shape[1:3])
        return testing.Case(x, (5, size * 2 // 3 + 2), method="bicubic", data_format=data_format)

    # Each layout and dtype is a kernel to compile, so only two dtypes take them all.
    thorough = data_format == "channels_last" and dtype in ("uint8", "float32")
    testing.check(
        pk.resize,
        reference.resize,
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=(0, 1, 2, 22, 33, 46, 65) if thorough else (33,),
        **({} if thorough else {"layouts": ()}),
        nonfinite=thorough,
        gradients=dtype != "float16",
    )


def test_resize_grad_conforms(engine):
    def transposed(dy, input_shape):
        rows, columns = (
            reference.resize(np.eye(size)[..., None], (resized, size))[..., 0]
            for size, resized in zip(input_shape[1:3], dy.shape[1:3], strict=True)
        )
        return np.einsum("nyxc,yi,xj->nijc", dy, rows, columns)

    def sample(draw, size):
        return draw(2, 9, size + 1, 3), (2, 4, size * 2 + 1, 3)

    testing.check(
        pk.resize_grad,
        transposed,
        sample,
        engines=engine,
        dtypes=["float32"],
        sizes=(0, 7, 33),
        gradients=True,
    )


def test_an_infinity_under_a_zero_weight_is_ignored(engine):
    image = np.ones((3, 9, 3), np.float32)
    image[1, 2] = np.inf  # outputs fall exactly on pixels 1, 4 and 7
    assert (engine(pk.resize, image, (3, 3), convention="opencv") == 1).all()


def test_long_sums_are_blocked(hardware):
    image = np.full((2, 300_000, 3), 0.1, np.float32)
    np.testing.assert_allclose(hardware(pk.resize, image, (1, 1), method="area"), 0.1, rtol=2e-5)


@pytest.mark.parametrize("dtype", ["bool", "int16", "int64", "complex128"])
def test_nearest_moves_any_dtype(engine, dtype):
    image = noise(5, 9, 2)
    result = engine(
        pk.resize,
        (image * (1 + 1j) if "x" in dtype else image).astype(dtype),
        (7, 4),
        method="nearest",
    )
    expected = pillow_resize(image, (7, 4), "nearest")
    np.testing.assert_array_equal(
        result, (expected * (1 + 1j) if "x" in dtype else expected).astype(dtype)
    )


@pytest.mark.parametrize("channels", [1, 3, 40])
def test_resizes_that_need_no_weights_stay_in_bounds(channels):
    engine, image = testing.Engine("interpreter:avx2"), noise(6, 70, channels)
    for x in image, np.moveaxis(np.moveaxis(image, 2, 0).copy(), 0, 2)[::-1, :, :2]:
        cases = ((6, 70), "lanczos"), ((13, 91), "nearest"), ((2, 9), "nearest"), ((3, 35), "area")
        for size, method in cases[: 3 if channels > 4 else 4]:
            expected = cv2.resize(x, size[::-1], interpolation=OPENCV[method])
            result = engine(pk.resize, x, size, method=method, convention="opencv")
            difference = result - expected.reshape(result.shape).astype(int)
            assert abs(difference).max() <= (method == "area" and x.shape[2] == 2)  # OpenCV's ties


def test_the_same_size_is_a_copy(engine):
    image = noise(2, 7, 9, 3).astype(np.float32)[:, ::-1]
    np.testing.assert_array_equal(engine(pk.resize, image, (7, 9), method="lanczos"), image)
    assert "resample" not in str(engine(pk.explain, pk.resize, image, (7, 9)))


@kl.kernel
def _added_up(steps, times, result):
    for at in kl.loop(result.shape[0]):
        result.store(at, after_adding(steps.load(at) * 0.5, steps.load(at), times.load(at)))


def test_nearest_jumps_to_the_very_positions_that_pillow_adds_up():
    """Steps with few bits left over are those whose roundings tie."""
    rng = np.random.default_rng(0)
    steps = np.concatenate([rng.integers(1, 9999, 300) / 977, 1 + 2.0 ** -np.arange(30, 53)])
    steps, times = np.tile(steps, 3), np.repeat([0, 3, 20_011], len(steps))
    wanted = [np.cumsum([step / 2, *[step] * n])[-1] for step, n in zip(steps, times, strict=True)]
    found = run_kernel(_added_up, steps, times.astype(float), out=(kl.f64, [len(steps)]))
    np.testing.assert_array_equal(found, wanted)


def test_a_long_row_has_pillow_s_nearest_pixels(engine):
    _assert_pillow_s_bits(engine, (2, 1501), (3, 1102), "nearest", "pillow")


def test_the_result_keeps_the_memory_order():
    planes = noise(2, 3, 20, 30)
    assert pk.resize(planes.transpose(0, 2, 3, 1), 10).transpose(0, 3, 1, 2).flags.c_contiguous
    assert pk.resize(planes, 10, data_format="CHANNELS_FIRST").shape == (2, 3, 10, 15)


@pytest.mark.parametrize("name", ["cpu", "interpreter:sm_90"])
def test_there_is_no_intermediate_image(name):
    """Only tables, and those do not grow with the other axis."""
    with testing.Engine(name).running():
        (batch,) = pk.explain(pk.resize, noise(2, 150, 90, 3), (20, 10)).choices
        (listed,) = pk.explain(pk.preprocess, [noise(150, 90, 3)], (20, 10)).choices
    assert batch.plan.scratch_bytes == 0
    assert {view.buffer for view in listed.plan.scratch} == {"windows", "weights"}


@pytest.mark.parametrize("method", ["lanczos", "hamming", "bicubic"])
def test_a_size_keeps_its_bits_once_it_recurs(method, device):
    generator = torch.Generator().manual_seed(0)
    for height in range(33, 38):
        x = torch.rand(height, 32, 3, dtype=torch.float64, generator=generator).to(device)
        first = pk.resize(x, (84, 107), method=method)
    assert all(torch.equal(pk.resize(x, (84, 107), method=method), first) for _ in range(20))
