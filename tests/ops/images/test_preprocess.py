"""preprocess, to_tensor and normalize: results, gradients, costs and errors."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image
from torch.autograd import forward_ad
from torchvision import transforms

import polykern as pk
from polykern import testing
from polykern.backends.cpu import machines
from polykern.ops.images import pictures
from polykern.runtime import hooks
from tests.support import image_references as reference
from tests.support.image_references import IMAGENET, METHODS, noise
from tests.support.processes import LONG

SHAPES = [(40, 61), (75, 33), (18, 18), (9, 130)]
BOXES = [(3, 5, 30, 41), (0, 2, 75, 26), (17, 0, 1, 18), (2, 100, 7, 30)]
FLIPS = [True, True, False, True]


def _images(channels=3):
    return [noise(*shape, channels, seed=seed) for seed, shape in enumerate(SHAPES)]


@pytest.mark.parametrize("method", METHODS if LONG else ["nearest", "bicubic"])
def test_boxes_crops_and_flips_of_a_list(engine, method):
    options = {"crop": (19, 17), "boxes": BOXES, "flip": FLIPS, "method": method, **IMAGENET}
    for size in 22, (24, 37):
        result = engine(pk.preprocess, _images(), size, **options)
        np.testing.assert_array_equal(result, reference.preprocess(_images(), size, **options))


@pytest.mark.parametrize("channels_last", [False, True])
def test_boxes_and_flips_of_a_batch(engine, channels_last):
    batch = noise(4, 80, 131, 3)
    for options in {}, {"flip": np.array(FLIPS)}, {"boxes": np.array(BOXES), "flip": FLIPS}:
        result = engine(pk.preprocess, batch, (21, 50), channels_last=channels_last, **options)
        np.testing.assert_array_equal(result, reference.preprocess(batch, (21, 50), **options))
        assert (result.transpose(0, 2, 3, 1) if channels_last else result).flags.c_contiguous


def test_each_image_of_a_list_may_have_its_own_strides(engine):
    image = noise(30, 70, 4)
    images = [
        image[..., :3],
        image[..., 2::-1],
        np.ascontiguousarray(image[..., :3])[3:, 1:],
        np.ascontiguousarray(image[..., :3].transpose(2, 0, 1)).transpose(1, 2, 0),
        image[::-1, ::-3, 1:],
        np.broadcast_to(image[..., :1], (30, 70, 3)),
    ]
    for size in (11, 33), (7, 66):
        result = engine(pk.preprocess, images, size, method="bicubic")
        np.testing.assert_array_equal(result, reference.preprocess(images, size, method="bicubic"))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "CMYK"])
def test_pillow_images_have_torchvision_s_bits(mode):
    photos = [Image.fromarray(image).convert(mode) for image in _images()]
    steps = [transforms.Resize(27), transforms.CenterCrop(24), transforms.ToTensor()]
    pipeline = transforms.Compose([*steps, transforms.Normalize(**IMAGENET)])
    expected = np.stack([pipeline(picture.convert("RGB")) for picture in photos])
    options = {"crop": 24, "convention": reference.INSTALLED, **IMAGENET}
    np.testing.assert_array_equal(pk.preprocess(photos, 27, **options), expected)
    np.testing.assert_array_equal(pk.preprocess(photos[1], 27, **options), expected[1])


def test_pillow_images_are_read_in_place_where_their_memory_allows():
    pixels = noise(9, 7, 3)
    picture = Image.fromarray(pixels)
    lent = pictures.as_array(picture.copy())
    assert lent.strides == (28, 4, 1)
    borrower = Image.fromarrow(picture, "RGB", picture.size)
    for array in lent, pictures.as_array(borrower):
        np.testing.assert_array_equal(array, pixels)
    in_blocks = Image.new("RGB", (2100, 2100), (1, 2, 3))
    assert (pk.resize(in_blocks, 2, method="nearest") == (1, 2, 3)).all()


def test_normalising_has_the_bits_of_dividing(engine):
    levels, rng = (
        np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1).repeat(3, 3),
        np.random.default_rng(0),
    )
    for size in 1, 1, 1e-3, 1e20, 1e-30:
        options = {"mean": rng.random(3).tolist(), "std": (rng.random(3) * size).tolist()}
        expected = reference.preprocess(levels, 16, **options)
        np.testing.assert_array_equal(engine(pk.preprocess, levels, 16, **options), expected)
    np.testing.assert_array_equal(engine(pk.to_tensor, levels), reference.preprocess(levels, 16))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_preprocess_conforms(engine, dtype):
    def sample(draw, size):
        boxes = [(0, 0, 9, size), (2, size // 2, 5, size - size // 2)]
        options = {"crop": (5, size // 2 + 1), "boxes": boxes, "flip": [False, True], **IMAGENET}
        return testing.Case(draw(2, 9, size, 3), (6, size // 2 + 4), **options)

    def run(images, size, **options):
        dtype = "float64" if images.dtype is torch.float64 else "float32"
        return pk.preprocess(images, size, dtype=dtype, scale=1 / 255, **options)

    testing.check(
        run,
        reference.preprocess,
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=(1, 33, 64),
        gradients=dtype == "float32",
    )


def test_gradients_of_lists_and_of_gradients(device):
    def random(*shape):
        return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)

    options = {"crop": 3, "mean": 0.3, "std": [0.01, 0.02, 0.03], "dtype": "float64", "scale": 0.7}
    boxes = [(1, 0, 4, 5), (0, 1, 2, 3)]
    for function, inputs in [
        (
            lambda *x: pk.preprocess(x, 4, boxes=boxes, flip=[1, 0], **options),
            [(6, 5, 3), (2, 4, 3)],
        ),
        (lambda x: pk.preprocess(x, 5, **options), [(2, 4, 7, 3)]),
        (lambda x: pk.resize(x, (3, 6)), [(5, 4, 3)]),
        (lambda x: pk.normalize(pk.to_tensor(x, dtype=x.dtype), 0.5, [0.01, 2, 3]), [(2, 4, 3)]),
    ]:
        tensors = [random(*shape) for shape in inputs]
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_a_tangent_in_a_list_is_not_dropped():
    image = torch.ones(6, 6, 3)
    with forward_ad.dual_level():
        y = pk.preprocess([image, forward_ad.make_dual(image, image)], 2, scale=1)
        tangent = forward_ad.unpack_dual(y).tangent
    torch.testing.assert_close(tangent, torch.arange(2.0).view(2, 1, 1, 1).expand_as(y))


def test_a_list_under_torch_compile():
    images = [torch.from_numpy(image) for image in _images()]

    def run():
        return pk.preprocess(images, (8, 9), boxes=BOXES, flip=FLIPS) + 1

    assert torch.equal(torch.compile(run, backend="eager")(), run())


def _kernels(engine, *arguments, **options):
    choices = []
    with hooks.observe_calls(choices.append):
        engine(pk.preprocess, *arguments, **options)
    (choice,) = choices
    return [launch.trace(choice.target).function for launch in choice.plan.launches]


def test_new_sizes_and_more_images_take_the_same_two_kernels(engine):
    kernels = _kernels(engine, _images()[:1], 20, crop=16)
    assert len(kernels) == 2
    assert _kernels(engine, _images() * 3, 30, crop=(25, 9), flip=True) == kernels
    assert _kernels(engine, [noise(2, 900, 3), noise(1, 1, 3)], (2, 2)) == kernels
    assert _kernels(engine, noise(1, 9, 8, 3), 5) == _kernels(engine, noise(3, 70, 50, 3), (2, 40))


def test_only_the_pixels_of_the_crop_are_computed(device):
    """The whole resized image would have 10^12 pixels."""
    image = torch.from_numpy(noise(2, 2, 3)).to(device)
    result = pk.preprocess([image], 1_000_000, crop=2)[0] * 255
    assert (result - image.float().mean((0, 1))[:, None, None]).abs().max() <= 1


def test_results_do_not_depend_on_the_threads():
    image, results = noise(700, 900, 3).astype(np.float32), []
    for threads in 1, 3, None:
        pk.set_num_threads(threads)
        results.append(pk.preprocess(image, (300, 200), scale=1).tobytes())
    assert len(set(results)) == 1


@pytest.mark.gpu
def test_an_image_past_2_31_elements():
    image = torch.zeros(27_000, 27_000, 3, dtype=torch.uint8, device="cuda")
    corner = noise(90, 80, 3)
    image[-90:, -80:] = torch.from_numpy(corner)
    expected = reference.preprocess([corner], (30, 40))
    for images in image[None], [image]:
        result = pk.preprocess(images, (30, 40), boxes=(26_910, 26_920, 90, 80))
        np.testing.assert_array_equal(result.cpu(), expected)
    result = pk.to_tensor(image, dtype="bfloat16", scale=1)
    assert torch.equal(result[:, -90:, -80:], image[-90:, -80:].permute(2, 0, 1))


@pytest.mark.gpu
def test_a_batch_can_be_captured_in_a_graph():
    batch, graph = (
        torch.zeros(2, 40, 50, 3, dtype=torch.uint8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    pk.preprocess(batch, (9, 9))
    with torch.cuda.graph(graph):
        result = pk.preprocess(batch, (9, 9))
    batch.fill_(255)
    graph.replay()
    assert (result == 1).all()


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bfloat16", "float32", "float64"])
def test_to_tensor_conforms(engine, dtype):
    def sample(draw, size):
        return testing.Case(
            draw(2, 3, size, (3, 1, 4, 5)[size % 4 if size < 30 else 0]), dtype=wanted
        )

    def expected(image, dtype):
        return np.moveaxis(image, -1, -3) / 255

    wanted = dtype if "float" in dtype else "float32"
    thorough = dtype in ("uint8", "float32")
    testing.check(
        pk.to_tensor,
        expected,
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=(0, 1, 2, 7, 33, 64, 1025) if thorough else (33, 64),
        **({} if thorough else {"layouts": ()}),
        nonfinite=True,
        gradients=dtype == "float32",
    )


@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_normalize_conforms(engine, data_format, dtype):
    last = data_format == "channels_last"

    def sample(draw, size):
        x = draw(2, 4, size, 3) if last else draw(2, 3, 4, size)
        return testing.Case(x, *IMAGENET.values(), data_format=data_format)

    def expected(x, mean, std, data_format):
        shape = (3,) if last else (3, 1, 1)
        return (x - np.reshape(mean, shape)) / np.reshape(std, shape)

    testing.check(
        pk.normalize,
        expected,
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=(0, 1, 33, 64, 1025),
        **({} if dtype == "float32" else {"layouts": ()}),
        nonfinite=True,
        gradients=True,
    )


@pytest.mark.parametrize("level", [name for name in machines.host_levels() if name != "sse2"][::2])
def test_bfloat16_is_the_float32_result_rounded_once(level):
    cpu, bfloat16 = testing.Engine(f"cpu:{level}"), ml_dtypes.bfloat16
    for channels in 3, 4:
        levels = np.resize(np.arange(257, dtype=np.int32).astype(np.uint8), (3, 99, channels))
        expected = (levels / np.float32(255)).astype(bfloat16).transpose(2, 0, 1)
        np.testing.assert_array_equal(cpu(pk.to_tensor, levels, dtype="bfloat16"), expected)
    # Every value: the first chunks have only ordinary ones, and the last the infinities and NaNs.
    bits = np.arange(1 << 16, dtype=np.uint16)
    x = (bits >> 1 | bits << 15).view(bfloat16)[:-5].repeat(3).reshape(1, -1, 3)
    mean, std = np.float32([0.485, -3, 1]), np.float32([0.229, 2, -7e-4])
    with np.errstate(all="ignore"):
        expected = ((x.astype(np.float32) - mean) / std).astype(bfloat16).astype(np.float32)
    for image in x, np.moveaxis(np.moveaxis(x, 2, 0).copy(), 0, 2):
        result = cpu(pk.normalize, image, mean, std, data_format="channels_last")
        np.testing.assert_array_equal(result.astype(np.float32), expected)


def test_new_sizes_and_statistics_are_not_planned(device, monkeypatch):
    def call(n):
        image, plans = noise(20 + n, 61 - n, 3), len(planned)
        x, mean = torch.from_numpy(image).to(device), [0.5 + n / 100] * 3
        scaled = pk.to_tensor(x, scale=0.3 + n / 1000)
        found = pk.resize(x, (9, 30 + n)), pk.preprocess(x, (9, 9), mean=mean), scaled
        planes = image.transpose(2, 0, 1) * np.float32(0.3 + n / 1000)
        expected = (
            reference.resize(image, (9, 30 + n)),
            reference.preprocess([image], (9, 9), mean=mean)[0],
        )
        expected += planes, (planes - np.float32(mean[0])) / np.float32(n + 1.5)
        for pair in zip([*found, pk.normalize(scaled, mean, n + 1.5)], expected, strict=True):
            np.testing.assert_array_equal(pair[0].cpu(), pair[1])
        return len(planned) - plans

    planned = []
    monkeypatch.setattr(hooks, "announce_planning", lambda op, call: planned.append(op))
    plans = [call(n) for n in range(40)]
    assert sum(plans[20:]) <= (8 if device == "cpu" else 30)
    assert sum(call(39) for _ in range(20)) > 0  # one that recurs gets its tables from the host


def test_scales_and_forms_of_statistics():
    image = noise(4, 5, 3)
    planes = image.transpose(2, 0, 1).astype(np.float32)
    for scale in 1, 0, -2.5, 0.3:
        np.testing.assert_array_equal(pk.to_tensor(image, scale=scale), planes * np.float32(scale))
    expected = pk.normalize(planes, (1.0, 2.0, 3.0), 2.0)
    for mean in (
        [1, 2, 3],
        np.arange(1, 4).reshape(3, 1, 1),
        torch.tensor([1.0, 2, 3]),
        [*torch.arange(1, 4)],
    ):
        np.testing.assert_array_equal(pk.normalize(planes, mean, np.float32(2)), expected)


def test_empty_batches():
    assert pk.preprocess(noise(0, 5, 6, 3), 4, crop=3, flip=[]).shape == (0, 3, 3, 3)
    assert pk.preprocess([noise(5, 6, 0)], (2, 2)).shape == (1, 0, 2, 2)


RGB, BATCH = noise(20, 30, 3), noise(2, 20, 30, 3)
PLANES = np.zeros((3, 4, 5), np.float32)
ERRORS = [
    (lambda: pk.normalize(PLANES, 0, 10**400), "std must be finite"),
    (lambda: pk.normalize(PLANES, torch.ones(3, requires_grad=True), 1), "get no gradients"),
    (lambda: pk.normalize(PLANES, 0, [1, 0, 1]), "std must be finite and not zero.*(1, 0, 1)"),
    (
        lambda: pk.normalize(PLANES, 0, 1e-60),
        "std must be finite and not zero in float32, got 1e-60",
    ),
    (lambda: pk.normalize_grad(PLANES, np.inf), "normalize_grad: std must be finite.*inf"),
    (lambda: pk.normalize(PLANES, np.nan, 1), "mean must be finite.*nan"),
    (lambda: pk.normalize(PLANES, "grey", 1), "mean must be a number.*grey"),
    (lambda: pk.normalize(PLANES.astype(int), 0, 1), "dtype of x.*int64"),
    (lambda: pk.to_tensor(RGB, scale=np.nan), "scale must be finite.*nan"),
    (lambda: pk.to_tensor(RGB, dtype="uint8"), "dtype must be one of.*uint8"),
    (lambda: pk.to_tensor(RGB[0, 0]), "must have shape.*(3,)"),
    (lambda: pk.preprocess(BATCH, 8, std=np.nan), "preprocess: std must be finite.*nan"),
    (lambda: pk.preprocess([RGB], 8, mean=[1, 2]), "mean needs one value or 3.*(1, 2)"),
    (lambda: pk.preprocess(BATCH, 0), "size must be at least 1, got 0"),
    (lambda: pk.preprocess(BATCH, (4, 0)), "size must be at least 1, got 0"),
    (lambda: pk.preprocess(BATCH, 8.5), "size must be an integer, got 8.5"),
    (lambda: pk.preprocess(BATCH, 8, crop=9), "crop (9, 9) is larger than the image.*(8, 12)"),
    (
        lambda: pk.preprocess([RGB, RGB[:, :9]], 8, crop=(8, 9)),
        "(8, 9) is larger than image 1.*(17, 8)",
    ),
    (lambda: pk.preprocess([RGB, RGB[:, :20]], 8), "image 0 becomes (8, 12) and image 1 (8, 8)"),
    (lambda: pk.preprocess([RGB, RGB[:0]], 8), "image 1 has size (0, 30)"),
    (lambda: pk.preprocess([RGB, RGB, RGB[..., :1]], 8), "channels.*has 3 and image 2 has 1"),
    (lambda: pk.preprocess([RGB, BATCH], 8), "number of frames.*image 1 (2, 20, 30, 3)"),
    (lambda: pk.preprocess([RGB, RGB / 2], 8), "one dtype.*image 1 has float64"),
    (lambda: pk.preprocess([RGB, torch.tensor(RGB)], 8), "image 1 must be a NumPy array.*Tensor"),
    (lambda: pk.preprocess([RGB, "cat.png"], 8), "image 1 must be a NumPy array.*str"),
    (lambda: pk.preprocess([RGB.astype(int)], 8), "dtype must be one of.*int64"),
    (lambda: pk.preprocess([], 8), "must not be empty"),
    (
        lambda: pk.preprocess(BATCH, 8, boxes=[(0, 0, 5, 5), (9, 0, np.nan, 5)]),
        "image 1 has size (20, 30).*(9.0, 0.0, nan, 5.0)",
    ),
    (lambda: pk.preprocess(BATCH, 8, boxes=(0, 0.6, 5, 0.7)), "not be empty.*0.6"),
    (
        lambda: pk.preprocess(BATCH, 8, boxes=[(0, 0, 5, 5), (0, 0, -5, 5)], sources=[1, 0]),
        "image 0, for box 1,.*(0, 0, -5, 5)",
    ),
    (lambda: pk.preprocess(BATCH, 8, sources=[0, 2]), "source of box 1 is image 2"),
    (lambda: pk.preprocess([RGB], 8, sources=[-1]), "source of box 0 is image -1"),
    (lambda: pk.preprocess(BATCH, 8, sources=[0.5]), "sources must be.*float64"),
    (lambda: pk.preprocess(BATCH, 8, fill=256), "0 to 255.*image 0 has fill 256"),
    (lambda: pk.preprocess(BATCH, 8, fill=[[1], [0.5]]), "whole.*image 1 has fill [0.5]"),
    (lambda: pk.preprocess([RGB], 8, fill=(1, 2)), "fill must be a number.*(2,)"),
    (lambda: pk.preprocess([RGB / 2], 8, scale=1, fill=np.inf), "finite.*fill inf"),
    (lambda: pk.preprocess(BATCH, 8, color=[[], [("hue", 0.6)]]), "hue.*image 1 has 0.6"),
    (lambda: pk.preprocess(BATCH, 8, color=[("contrast", -1)]), "contrast.*image 0 has -1"),
    (lambda: pk.preprocess(BATCH, 8, color=[[], [("gamma", 1)]]), "image 1 has [('gamma', 1)]"),
    (lambda: pk.preprocess(BATCH, 8, color=[[("hue", "0.1")], []]), "image 0 has [('hue'"),
    (lambda: pk.preprocess(BATCH, 8, color=[[]] * 3), "color must be.*3 lists"),
    (lambda: pk.preprocess(BATCH, 8, color=np.full((2, 1, 2), 4)), "-1 to 3.*image 0 has 4"),
    (lambda: pk.preprocess(RGB / 2, 8, scale=1, color=[]), "color needs uint8.*float64"),
    (lambda: pk.preprocess(RGB[..., :2], 8, color=[]), "grey or RGB.*2 channels"),
    (lambda: pk.preprocess(RGB, 8, color=[], std=0), "std must be finite"),
    (lambda: pk.preprocess(RGB, 8, dtype="uint8", mean=0.5), "with no scale, mean or std"),
    (lambda: pk.preprocess(RGB, 8, max_size=7), "max_size must be at least 8"),
    (lambda: pk.resize(RGB, (8, 8), max_size=9), "max_size needs size to be a shorter side"),
    (lambda: pk.resize(RGB, 8, method=1, convention="opencv"), "another to OpenCV"),
    (lambda: pk.letterbox(RGB, 8, stride=0), "letterbox: stride must be at least 1"),
    (lambda: pk.letterbox([RGB, RGB[:0]], 8), "letterbox:.*image 1 has size (0, 30)"),
    (lambda: pk.preprocess([RGB], 8, boxes=[(1, 1, 0, 5)]), "not be empty.*(1, 1, 0, 5)"),
    (lambda: pk.preprocess([RGB], 8, boxes=[(2**62, 0, 2**62, 5)]), "not overhang by more than"),
    (lambda: pk.preprocess(BATCH, 8, boxes=[(0, 0, 5, 5)] * 3), "boxes must be.*(3, 4)"),
    (lambda: pk.preprocess(BATCH, 8, boxes=(0, 0, "5", 5)), "boxes must be.*U"),
    (lambda: pk.preprocess(BATCH, 8, flip=[True] * 3), "flip must be.*(3,)"),
    (lambda: pk.resize(RGB, 8, method="cubic"), "method must be one of.*cubic"),
    (
        lambda: pk.resize(RGB, 8, method="area", convention="corners"),
        "only method 'bilinear'.*area",
    ),
    (lambda: pk.resize(RGB.astype(np.int16), 8), "unless method is 'nearest'.*int16"),
    (lambda: pk.resize_grad(RGB / 2, (5, 5, 4)), "input_shape (5, 5, 4).*(20, 30, 3)"),
]


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_errors_name_the_value_before_any_launch(call, message):
    launched, pattern = [], ".*".join(map(re.escape, message.split(".*")))
    with (
        hooks.observe_calls(launched.append),
        pytest.raises((ValueError, TypeError), match=pattern),
    ):
        call()
    assert not launched


@pytest.mark.parametrize("size", [10**6, (2**30, 2**30)])
def test_a_huge_result_is_refused_before_tables_are_built(device, size):
    image = torch.tensor(RGB, device=device)
    for call in lambda: pk.resize(image, size), lambda: pk.preprocess([image], size):
        with pytest.raises(MemoryError, match="too large to allocate"):
            call()
