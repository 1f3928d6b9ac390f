"""What the image operators should give, from Pillow itself and from plain float64."""

import math

import numpy as np
import PIL
from PIL import Image

FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}
METHODS = list(FILTERS)
INSTALLED = "pillow" if int(PIL.__version__.split(".")[0]) >= 13 else "pillow12"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def noise(*shape, seed=0):
    count = math.prod(shape)
    return np.frombuffer(np.random.default_rng(seed).bytes(count), np.uint8).reshape(shape).copy()


def pillow_resize(image, size, method="bilinear", convention="pillow"):
    """One call of the installed Pillow where it has the convention, and else a call an axis."""
    (height, width, channels), (new_height, new_width) = image.shape, size
    if channels == 3 and image.dtype == np.uint8:
        planes = [image]
    else:
        planes = [np.ascontiguousarray(image[..., c]) for c in range(channels)]
    # The last releases of Pillow 12 go vertically first for slivers.
    native = convention == INSTALLED and (convention == "pillow" or height <= 100 * width)
    shrinks = height - new_height
    if native:
        steps = []
    elif convention == "pillow" and shrinks > 0 and shrinks > 2 * (width - new_width):
        steps = [(width, new_height)]
    else:
        steps = [(new_width, height)]
    results = []
    for plane in planes:
        picture = Image.fromarray(plane)
        for step in [*steps, (new_width, new_height)]:
            picture = picture.resize(step, FILTERS.get(method, method))  # or its own constant
        results.append(np.asarray(picture))
    return np.dstack(results)


def _cubic(x):
    x = abs(x)
    return 1.5 * x**3 - 2.5 * x**2 + 1 if x < 1 else -0.5 * (x - 1) * (x - 2) ** 2 * (x < 2)


_SHAPES = {
    "bilinear": lambda x: max(1 - abs(x), 0),
    "bicubic": _cubic,
    "lanczos": lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3),
}


def _resample(image, axis, resized, method):
    size, lines = image.shape[axis], np.moveaxis(image, axis, 0)
    scale, results = size / resized, []
    for output in range(resized if size != resized else 0):
        distances = (np.arange(size) + 0.5 - (output + 0.5) * scale) / max(scale, 1)
        (near,) = (abs(distances) < 3).nonzero()
        weights = np.array([_SHAPES[method](x) for x in distances[near]])
        used = weights != 0
        results.append(np.tensordot(weights[used] / weights.sum(), lines[near[used]], 1))
    return np.moveaxis(np.array(results), 0, axis) if results else image


def resize(images, size, *, method="bilinear", data_format="channels_last"):
    """The Pillow convention, for one image or a batch."""
    if data_format == "channels_first":
        return np.moveaxis(resize(np.moveaxis(images, -3, -1), size, method=method), -1, -3)
    if images.dtype != np.uint8:
        return _resample(_resample(images, -2, size[1], method), -3, size[0], method)
    if images.ndim == 3:
        return pillow_resize(images, size, method)
    results = [pillow_resize(image, size, method) for image in images]
    return np.array(results, np.uint8).reshape(len(images), *size, images.shape[-1])


def preprocess(images, size, *, crop=None, boxes=None, flip=None, mean=0.0, std=1.0, **options):
    """float32 for uint8 images, with each step rounded as torchvision rounds it."""
    results = []
    for number, image in enumerate(images):
        if boxes is not None:
            top, left, height, width = boxes[number]
            image = image[top : top + height, left : left + width]
        sides = size
        if isinstance(size, int):
            sides = [int(size * side / min(image.shape[:2])) for side in image.shape[:2]]
        image = resize(image, sides, method=options.get("method", "bilinear"))
        if crop is not None:
            top, left = (round((a - b) / 2) for a, b in zip(sides, crop, strict=True))
            image = image[top : top + crop[0], left : left + crop[1]]
        results.append(image[:, ::-1] if flip is not None and flip[number] else image)
    real = np.float32 if results[0].dtype == np.uint8 else np.float64
    scaled = np.array(results, real) / real(255)
    return ((scaled - np.array(mean, real)) / np.array(std, real)).transpose(0, 3, 1, 2)
