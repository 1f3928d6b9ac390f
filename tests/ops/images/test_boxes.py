"""Float and overhanging boxes, sources, clips, padding, and parameters that stay on the device."""

import cv2
import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

import polykern as pk
from polykern import testing
from polykern.ops.images import parameters
from tests.support import image_references as reference
from tests.support.image_references import FILTERS, METHODS, noise
from tests.support.processes import LONG

IMAGES = [noise(*shape, 3, seed=seed) for seed, shape in enumerate([(40, 61), (75, 13), (18, 18)])]
BOXES = [(-3, 50, 30, 21), (-9.5, -2.5, 99.2, 17.1), (30, 2, 4, 5), (2.5, 3.5, 8, 9)]
SOURCES, FLIPS, FILL = [0, 1, 2, 0], [True, False, True, False], (9, 130, 255)


def _cut(image, box, fill=FILL):
    """Pillow's own crop says which pixels, and which places lie outside."""
    top, left, height, width = box
    edges = left, top, left + width, top + height
    inside = np.asarray(Image.new("L", image.shape[1::-1], 1).crop(edges))[..., None]
    return np.where(inside, Image.fromarray(image).crop(edges), np.uint8(fill))


def _expected(size, boxes=BOXES, sources=SOURCES, flip=FLIPS, **options):
    cuts = [_cut(IMAGES[source], box) for source, box in zip(sources, boxes, strict=True)]
    return reference.preprocess(cuts, size, flip=flip, **options)


@pytest.fixture
def unread(monkeypatch):
    """Arrays of parameters are left to the device, as they are on a GPU."""
    fetch = parameters.fetch

    def fetch_no_array(rule, given, like=None):
        if like is None or not isinstance(given, np.ndarray):
            return fetch(rule, given, like)
        return parameters.Unread(given, given.shape, given.dtype.kind)

    monkeypatch.setattr(parameters, "fetch", fetch_no_array)


@pytest.mark.parametrize("method", ["nearest", "bicubic"])
def test_boxes_that_overhang_have_pillow_s_bits(engine, method):
    options = {"boxes": BOXES, "sources": SOURCES, "flip": FLIPS, "method": method}
    result = engine(pk.preprocess, IMAGES, (11, 19), fill=FILL, **options)
    np.testing.assert_array_equal(result, _expected((11, 19), method=method))


@settings(max_examples=200 if LONG else 30)
@given(
    st.lists(
        st.tuples(*[st.floats(-90, 90)] * 2, *[st.floats(2, 300)] * 2), min_size=3, max_size=3
    ),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(METHODS if LONG else ["nearest", "bicubic"]),
)
def test_any_box(boxes, size, method):
    result = pk.preprocess(IMAGES, size, boxes=boxes, fill=FILL, method=method)
    np.testing.assert_array_equal(result, _expected(size, boxes, range(3), None, method=method))


def test_parameters_on_the_device(engine, unread):
    arrays = {"boxes": np.array(BOXES), "sources": np.array(SOURCES), "flip": np.array(FLIPS)}
    result = engine(pk.preprocess, IMAGES, 12, crop=11, fill=FILL, method="bicubic", **arrays)
    np.testing.assert_array_equal(result, _expected(12, crop=(11, 11), method="bicubic"))


def test_bad_values_on_the_device_give_the_fill(engine, unread):
    bad = [(np.nan, 0, 5, 5), (0, 0, -5, 5), (0, 0, 1e30, 5), (-np.inf, 2**40, 5, 5), (0, 0, 5, 5)]
    arrays = {
        "boxes": np.array(bad),
        "sources": np.array([0, 1, 2, 0, 3]),
        "flip": np.ones(5, bool),
    }
    result = engine(pk.preprocess, IMAGES, 12, crop=11, fill=FILL, method="bicubic", **arrays)
    assert (result == np.float32(FILL)[:, None, None] / 255).all()


def test_boxes_that_jax_traces():
    def run(images, boxes, sources, flip):
        return pk.preprocess(images, (5, 6), boxes=boxes, sources=sources, flip=flip, method=0)

    batch, arrays = noise(3, 40, 61, 3), [np.float32(BOXES), np.int32(SOURCES), np.array(FLIPS)]
    np.testing.assert_array_equal(jax.jit(run)(batch, *arrays), run(batch, *arrays))
    listed = jax.jit(lambda images, boxes: run(images, boxes, SOURCES, None))(IMAGES, arrays[0])
    np.testing.assert_array_equal(listed, run(IMAGES, arrays[0], SOURCES, None))


@pytest.mark.gpu
def test_a_graph_sees_new_boxes_flips_and_colours():
    images = [torch.from_numpy(image).cuda() for image in IMAGES]
    color = [[[2, 0.5], [1, 1.5], [3, -0.2]]] * 4
    new = {"boxes": BOXES, "sources": SOURCES, "flip": FLIPS, "color": color}
    new = {name: torch.tensor(values, device="cuda") for name, values in new.items()}
    held, graph = {name: torch.ones_like(x) for name, x in new.items()}, torch.cuda.CUDAGraph()
    pk.preprocess(images, (11, 19), fill=FILL, **held)
    with torch.cuda.graph(graph):
        result = pk.preprocess(images, (11, 19), fill=FILL, **held)
    for name, values in new.items():
        held[name].copy_(values)
    graph.replay()
    on_host = {name: values.cpu().numpy() for name, values in new.items()}
    np.testing.assert_array_equal(
        result.cpu(), pk.preprocess(IMAGES, (11, 19), fill=FILL, **on_host)
    )


def test_many_boxes_of_one_image_or_none():
    options = {"fill": FILL, "method": "nearest"}
    expected = _expected((5, 6), sources=[0] * 4, flip=None, method="nearest")
    for images in IMAGES[0], IMAGES[0][None], IMAGES, Image.fromarray(IMAGES[0]):
        result = pk.preprocess(images, (5, 6), boxes=BOXES, sources=0, **options)
        np.testing.assert_array_equal(result, expected)
        for none in {"boxes": []}, {"boxes": np.zeros((0, 4)), "sources": [], "color": []}:
            assert pk.preprocess(images, (5, 6), **none).shape == (0, 3, 5, 6)


def test_the_frames_of_a_clip_share_its_parameters(device):
    clips = torch.from_numpy(noise(2, 3, 20, 30, 3)).to(device)
    options = {"boxes": BOXES[::3], "flip": FLIPS[:2], "fill": [[7], [8]], "method": "nearest"}
    options["color"] = [[("contrast", 0.5)], [("hue", 0.2)]]
    frames = [pk.preprocess(clips[:, frame], (5, 6), **options) for frame in range(3)]
    apart = clips.transpose(0, 1).contiguous().transpose(0, 1)
    for images in clips, apart, list(clips):
        assert torch.equal(pk.preprocess(images, (5, 6), **options), torch.stack(frames, 1))
    swapped = pk.preprocess(clips.flip(0), (5, 6), sources=[1, 0], **options)
    assert torch.equal(swapped, torch.stack(frames, 1))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradients_of_one_image_s_boxes_add_up(device, compiled):
    options = {"boxes": [(-1, 2, 5, 6), (0, 0, 4, 3), (2, 1, 3, 3)], "sources": [1, 0, 1]}
    options["method"] = method = "bilinear" if LONG else "nearest"
    options |= {"fill": 0.5, "scale": 1, "dtype": "float64", "data_format": "channels_first"}

    def run(x):
        boxed, _, _ = pk.letterbox(
            x, (7, 4), scale=1, dtype="float64", convention="pillow", method=method
        )
        parts = pk.preprocess(x, (3, 4), **options), pk.preprocess([x[0], x[1]], (3, 4), **options)
        return *parts, boxed

    x = torch.rand(2, 3, 5, 3, dtype=torch.float64, device=device, requires_grad=True)
    function = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert compiled or torch.autograd.gradgradcheck(function, x, fast_mode=True)


@settings(max_examples=30)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(5, 20), st.integers(1, 9))
def test_max_size_and_a_padded_crop_are_torchvision_s(height, width, size, more):
    image = noise(height + 30, width + 30, 3)
    picture = functional.resize(Image.fromarray(image), size, FILTERS["bicubic"], size + more)
    options = {"method": "bicubic", "max_size": size + more, "convention": reference.INSTALLED}
    np.testing.assert_array_equal(pk.resize(image, size, **options), picture)
    expected = functional.to_tensor(functional.center_crop(picture, (12, 15)))
    for images in image, [image]:
        result = pk.preprocess(images, size, crop=(12, 15), pad=True, **options)
        np.testing.assert_array_equal(result.reshape(expected.shape), expected)


def _letterbox(image, size, stride=None, upscale=True):
    """The detectors' recipe, on OpenCV."""
    gain = min(wanted / side for wanted, side in zip(size, image.shape, strict=False))
    gain = gain if upscale else min(gain, 1)
    height, width = (max(round(side * gain), 1) for side in image.shape[:2])
    spare = np.subtract(size, (height, width)) % (stride or 1 << 30)
    padding = [(extra // 2, extra - extra // 2) for extra in spare]
    boxed = np.pad(cv2.resize(image, (width, height)), [*padding, (0, 0)], constant_values=114)
    return boxed.transpose(2, 0, 1), np.divide((height, width), image.shape[:2]), spare // 2


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@settings(max_examples=40)
@given(
    *[st.tuples(st.integers(1, most), st.integers(1, most)) for most in (500, 160)],
    st.sampled_from([None, 8, 32]),
    st.booleans(),
)
def test_letterbox_has_the_detectors_geometry_and_pixels(name, shape, size, stride, upscale):
    image, options = noise(*shape, 3), {"stride": stride, "upscale": upscale}
    expected, scales, offsets = _letterbox(image, size, **options)
    for images in image[None], [image]:
        found = testing.Engine(name)(pk.letterbox, images, size, **options)
        assert found[0].shape == (1, *expected.shape)
        assert abs(found[0][0] * 255 - expected).max() < 1.001
        np.testing.assert_allclose(found[1], [scales], rtol=1e-6)
        np.testing.assert_array_equal(found[2], [offsets])


def test_letterbox_of_a_list_of_other_sizes(engine):
    batch, scales, offsets = engine(pk.letterbox, IMAGES[:1] + IMAGES[2:], (40, 24), stride=8)
    assert (batch.shape, offsets.tolist()) == ((2, 3, 24, 24), [[4, 0], [0, 0]])
    np.testing.assert_allclose(scales, [[16 / 40, 24 / 61], [24 / 18] * 2])
    assert abs(batch[0] * 255 - _letterbox(IMAGES[0], (24, 24))[0]).max() < 1.001


def test_letterbox_remembers_nothing_of_a_list_but_its_sizes():
    for images, fill in (
        ([IMAGES[0]] * 2, 114),
        ([IMAGES[0][::-1], ~IMAGES[0]], 114),
        ([IMAGES[0]] * 2, 7),
    ):
        found = pk.letterbox(images, 24, fill=fill)
        expected = pk.letterbox(images, 24, fill=fill, flip=False)
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_array_equal(one, other)
            one[...] = 0


@pytest.mark.parametrize("name", ["cpu", "interpreter:avx2"])
def test_unantialiased_lines_take_any_strides_and_boxes(name):
    """They are held to the float kernels, which share no code with them but the tables."""
    image = noise(9, 5000 if name == "cpu" else 21, 4)
    planes = np.moveaxis(np.moveaxis(image, 2, 0).copy(), 0, 2)
    images = [image[..., :3], image[..., 2::-1], planes[..., 1:], image[::-1, ::-2, :3], IMAGES[2]]
    options = {"convention": "opencv", "flip": [0, 1, 1, 0, 1], "fill": FILL, "scale": 1}
    for box in (0, 0, 9, image.shape[1]), (-2, -3, 14, 17), (0, 9000, 20, 20):
        size, last = (5, box[3] // 4 + 14), box[0] < 0 and name == "cpu"
        result = testing.Engine(name)(
            pk.preprocess, images, size, boxes=box, channels_last=last, **options
        )
        expected = pk.preprocess([*map(np.float32, images)], size, boxes=box, **options)
        assert abs(result - expected).max() < 0.501


def test_letterbox_s_grey_follows_the_range_of_the_image():
    for image, scale in (np.ones((2, 4), np.float32), 1), (np.ones((2, 4), np.uint16), None):
        batch, scales, offsets = pk.letterbox(image, 4, scale=scale, method=FILTERS["nearest"])
        assert batch[0, 0, 0] == pytest.approx(114 / 255)
        assert (scales.tolist(), offsets.tolist()) == ([1, 1], [1, 0])
