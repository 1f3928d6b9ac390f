"""Pillow images of every mode, and arrays whose axes or range are in doubt."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

import polykern as pk
from tests.support import paths
from tests.support.image_references import FILTERS, IMAGENET, INSTALLED, noise

SHALLOW = ["1", "L", "P", "PA", "LA", "La", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV"]
SHALLOW.append("LAB")
DEEP = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2", "I": "=i4", "F": "=f4"}
LEVELS = np.array([[0, 300, 30000, 65535]])


def _picture(mode, size=(23, 31)):
    image = Image.frombytes(mode, size[::-1], noise(*size, 4).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(noise(768).tobytes())
    return image


def _deep(mode, levels=LEVELS):
    return Image.frombytes(mode, levels.shape[::-1], levels.astype(DEEP[mode]).tobytes())


@pytest.mark.parametrize("mode", SHALLOW)
def test_eight_bit_modes_give_pillow_s_and_torchvision_s_own_results(mode):
    image = _picture(mode)
    for size, method in ((9, 12), "bicubic"), ((40, 33), "nearest"), ((23, 31), "bilinear"):
        result = pk.resize(image, size, method=FILTERS[method], convention=INSTALLED)
        expected = np.asarray(image.resize(size[::-1], FILTERS[method]))
        np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(pk.to_tensor(image), functional.to_tensor(image))


@pytest.mark.parametrize("mode", SHALLOW)
def test_preprocess_keeps_the_channels_unless_it_has_three_means(mode):
    # Pillow pads LAB with a deep blue, where the fill of zero is black.
    image, box = _picture(mode), (2, 3, 20, 25) if mode == "LAB" else (-2, 3, 20, 35)
    rgb = image.convert({"La": "LA", "RGBa": "RGBA"}.get(mode, mode)).convert("RGB")
    for source, statistics in (rgb if mode[0] == "P" else image, {}), (rgb, IMAGENET):
        expected = functional.to_tensor(functional.resized_crop(source, *box, (9, 12))).flip(-1)
        expected = functional.normalize(expected, **statistics) if statistics else expected
        options = {"boxes": box, "flip": True, "convention": INSTALLED, **statistics}
        np.testing.assert_array_equal(pk.preprocess(image, (9, 12), **options), expected)


def test_labels_and_alpha_keep_their_meaning():
    labels = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    labels.putpalette([9] * 768)
    assert pk.resize(labels, (1, 6), method="nearest").tolist() == [[0, 0, 1, 1, 2, 2]]
    assert pk.preprocess(labels, (1, 3), method="nearest", dtype="uint8").tolist() == [[[0, 1, 2]]]
    pair = Image.frombytes("RGBA", (2, 1), bytes([255, 0, 0, 255, 0, 255, 0, 0]))
    assert pk.resize(pair, (1, 1)).tolist() == [[[255, 0, 0, 128]]]
    assert pk.resize(pair, (1, 1), data_format="channels_first").shape == (4, 1, 1)


@pytest.mark.parametrize("mode", DEEP)
def test_deep_modes_keep_their_values(mode):
    image = _deep(mode)
    np.testing.assert_array_equal(pk.resize(image, (1, 4), method="nearest"), LEVELS)
    np.testing.assert_array_equal(pk.to_tensor(image), [LEVELS])
    scale = {} if "16" in mode else {"scale": 1 / 65535}
    expected = np.float32([LEVELS]) / np.float32(65535)
    np.testing.assert_array_equal(pk.preprocess(image, (1, 4), method="nearest", **scale), expected)
    rgb = pk.preprocess([image], (1, 4), method="nearest", mean=(0, 0, 0), **scale)
    np.testing.assert_array_equal(rgb, [expected.repeat(3, 0)])
    if scale:
        with pytest.raises(ValueError, match="no fixed range, so write scale=1"):
            pk.preprocess(image, 4)


@pytest.mark.parametrize("mode", ["I;16", "I"])
def test_deep_integers_are_resized_as_pillow_does(engine, mode):
    levels = noise(40, 17).astype(int) * 200 + (5000 if mode == "I;16" else -20000)
    for size in (9, 15), (50, 6):
        expected = np.asarray(_deep(mode, levels).resize(size[::-1], FILTERS["bicubic"]))
        options = {"method": "bicubic", "convention": INSTALLED}
        result = engine(pk.resize, levels.astype(DEEP[mode]), size, **options)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_each_image_of_a_mixed_list_keeps_its_meaning():
    images = [_picture("P", (1, 4)), _deep("I;16"), _picture("RGBA", (1, 4))]
    options = {"size": (1, 4), "method": "nearest", "mean": (0, 0, 0)}
    expected = np.stack([pk.preprocess(image, **options) for image in images])
    np.testing.assert_array_equal(pk.preprocess(images, (1, 4), method="nearest"), expected)
    np.testing.assert_array_equal(pk.preprocess(images, sources=[1, 0], **options), expected[1::-1])
    greys = pk.letterbox(images[1:], 4, method="nearest")[0][:, :, 0]
    np.testing.assert_allclose(greys, 114 / 255, rtol=1e-6)
    pixels = pk.preprocess(images, dtype="uint8", **options)
    assert pixels[1, 0].tolist() == [[0, 1, 117, 255]]


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(3, 20, 17), (2, 1, 20, 17)])
def test_a_shape_that_suggests_the_other_format_is_refused(library, shape):
    planes = noise(*shape)
    calls = [
        lambda x, **how: pk.preprocess(x, (5, 6), **how),
        lambda x, **how: pk.preprocess([x], (5, 6), **how),
        lambda x, **how: pk.preprocess(x, (5, 6), flip=True, **how),
        lambda x, **how: pk.letterbox(x, 8, **how)[0],
        pk.to_tensor,
    ]
    for call in *calls, lambda x: pk.resize(x, 8):
        with pytest.raises(ValueError, match='17 channels; write data_format="channels_first"'):
            call(library(planes))
    for call in calls[:: 1 if len(shape) == 3 else 4]:
        expected = call(np.moveaxis(planes, -3, -1))
        np.testing.assert_array_equal(call(library(planes), data_format="channels_first"), expected)
    assert pk.to_tensor(library(planes), data_format="channels_last").shape[-3] == 17


def test_doubtful_calls_are_refused_when_compiled_too():
    resize = torch.compile(lambda x: pk.resize(x, (4, 4)), backend="eager", dynamic=True)
    with pytest.raises(ValueError, match="17 channels"):
        resize(torch.zeros(3, 20, 17))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_images_with_no_fixed_range_need_a_scale(dtype):
    ones = np.ones((4, 4, 3), dtype)
    for images in ones, [ones]:
        with pytest.raises(ValueError, match=f"{dtype} images have no fixed range"):
            pk.preprocess(images, 2)
    for scale in 1, 0.3, 1 / 127.5:
        assert (pk.preprocess(ones, 2, scale=scale, method="nearest") == np.float32(scale)).all()


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "LAB"])
def test_colours_are_not_adjusted_in_channels_that_only_number_three(mode):
    with pytest.raises(ValueError, match=f"needs grey or RGB images, got mode {mode}"):
        pk.preprocess(_picture(mode), 8, color=[("saturation", 0.0)])


def test_grey_arrays_have_two_axes():
    grey = noise(20, 30)
    np.testing.assert_array_equal(pk.resize(grey, 8), pk.resize(grey[..., None], 8)[..., 0])
    np.testing.assert_array_equal(pk.to_tensor(grey), pk.to_tensor(grey[..., None]))
    expected = pk.preprocess([grey[..., None]] * 2, 8)
    np.testing.assert_array_equal(pk.preprocess([grey, grey[..., None]], 8), expected)
    for options in {}, {"flip": False}, {"flip": False, "data_format": "channels_first"}:
        np.testing.assert_array_equal(pk.preprocess(grey, 8, **options), expected[0])


def test_an_exported_program_of_format_1_keeps_the_forms_that_are_now_refused():
    import polykern.torch  # noqa: F401 - which defines the program's operators

    program = torch.export.load(paths.DATA / "images/doubtful-1.pt2").module()
    stored = torch.load(paths.DATA / "images/doubtful-1.pt")
    torch.testing.assert_close(program(stored["argument"]), stored["results"], rtol=0, atol=1e-6)
