"""Judging the result of any call of an operator, from its arguments alone."""

from fractions import Fraction

import numpy as np

import polykern as pk
from polykern.ops.depthwise import reference
from polykern.testing.comparison import as_results, assert_agrees, is_float, widened
from polykern.testing.engines import map_arrays
from tests.support import image_references, norm_references, sequence_references


def _geometry(data_format="channels_first", dtype=None, **options):
    if data_format.lower() != "channels_first":
        raise NotImplementedError
    return map_arrays(np.ndarray.tolist, options)


def _backward(gradients, dy, x, weight, bias=None, **options):
    dx, dw, db = gradients(dy, x, weight, bias, **_geometry(**options))
    return dx, dw, None if bias is None else db


def _step_backward(dy, dstate, x, state, weight, bias=None, **options):
    window = np.concatenate([state, x[..., None]], axis=2)
    dwindow, dw, db = _backward(reference.gradients, dy[..., None], window, weight, bias, **options)
    dwindow[..., 1:] += 0 if dstate is None else dstate
    return dwindow[..., -1], dwindow[..., :-1], dw, db


def _least_times_backward(dy, x, y):
    def summed(term, like):
        if not is_float(like):
            return None
        term = term.sum(tuple(range(term.ndim - like.ndim)))
        return term.sum(tuple(a for a, size in enumerate(like.shape) if size == 1), keepdims=True)

    return summed(np.where(x < y, dy * y, 0), x), summed(dy * np.where(x < y, x, 2 * y), y)


def _logical(function):
    def logical(*operands, out=None):
        result = function(*(bool(x) if type(x) is int else x for x in operands))
        return result if out is None else np.broadcast_to(result, out.shape).astype(out.dtype)

    return logical


def _each(repeats):
    return np.asarray(repeats).astype(np.int64).ravel()


def _require_sound(repeats, check):
    """Unchecked, faulty counts may give any result."""
    if not ((_each(repeats) >= 0) & (_each(repeats) < 2**40)).all() and not check:
        raise NotImplementedError


def _repeat(x, repeats, axis=None, *, output_size=None, check=True):
    _require_sound(repeats, check)
    result = np.repeat(x, _each(repeats), axis)
    if output_size not in (None, result.shape[axis or 0]) and not check:
        raise NotImplementedError
    return result


def _repeat_grad(dy, repeats, axis=None, *, check=True):
    _require_sound(repeats, check)
    lines, counts = dy.ravel() if axis is None else np.moveaxis(dy, axis, 0), _each(repeats)
    if len(counts) == 1:
        counts = np.repeat(counts, len(lines) // counts[0])
    if counts.sum() != len(lines) and not check:
        raise NotImplementedError
    dx = np.zeros((len(counts), *lines.shape[1:]))
    np.add.at(dx, np.repeat(np.arange(len(counts)), counts), lines)
    return np.moveaxis(dx, 0, axis or 0)


def _to_index(repeats, **options):
    index = _repeat(np.arange(np.size(repeats)), repeats, **options)
    return index.astype(np.int32 if getattr(repeats, "dtype", None) == np.int32 else np.int64)


def _flat(value):
    is_nested = isinstance(value, list | tuple)
    return np.concatenate([*map(_flat, value)]) if is_nested else np.ravel(value)


def _sides(size):
    return np.broadcast_to(_flat(size), 2).tolist()


def _normalize(x, mean, std, data_format="channels_first"):
    trailing = (1, 1) if data_format.lower() == "channels_first" else ()
    mean, std = (_flat(value).astype(float).reshape(-1, *trailing) for value in (mean, std))
    return (x - mean) / std


def _has_reference(dtype, /, method="bilinear", convention="pillow", **others):
    smooth = method in ("bilinear", "bicubic", "lanczos")
    return convention == "pillow" and (smooth or dtype == np.uint8)


def _resize(image, size, *, convention="pillow", **options):
    """Other conventions have peers in their own tests. Here they must match a plain call."""
    if _has_reference(image.dtype, convention=convention, **options):
        if np.ndim(size) == 0 or image.ndim == 2 or "max_size" in options:  # as their own tests do
            raise NotImplementedError
        return image_references.resize(image, _sides(size), **options)
    return pk.resize(np.ascontiguousarray(image), size, convention=convention, **options)


def _resize_grad(dy, input_shape, *, data_format="channels_last", **options):
    if data_format != "channels_last":
        raise NotImplementedError
    # OpenCV's area filter is another one along both axes if either grows.
    grows = any(dy.shape[axis] > input_shape[axis] for axis in (-3, -2))
    width = 1 + (grows and options.get("method") == "area")
    for axis in (-3, -2):
        size = input_shape[axis]
        matrix = _resize(np.eye(size)[:, None], (dy.shape[axis], width), **options)[:, 0]
        dy = np.moveaxis(np.tensordot(dy, matrix, (axis, 0)), -1, axis)
    return dy


def _preprocess(images, size, **options):
    known = {"crop", "flip", "mean", "std", "method", "convention", "dtype", "channels_last"}
    usual = {"scale": 1 / 255, "data_format": "channels_last", "boxes": options.get("boxes")}
    is_plain = all(name in known or value == usual.get(name) for name, value in options.items())
    if not is_plain or not _has_reference(images[0].dtype, **options) or images[0].ndim != 3:
        plain = map_arrays(np.ascontiguousarray, images)
        return pk.preprocess(plain, size, **options | {"dtype": "float64"})
    spellings = {
        "crop": _sides,
        "flip": lambda flip: np.broadcast_to(flip, len(images)),
        **dict.fromkeys(("mean", "std"), _flat),
    }
    for name in spellings.keys() & options.keys():
        options[name] = None if options[name] is None else spellings[name](options[name])
    size = int(_flat(size)[0]) if len(_flat(size)) == 1 else _sides(size)
    return widened(image_references.preprocess(images, size, **options))


def _letterbox(images, size, **options):
    """Its own tests have the peer. Here it must match a plain call."""
    plain = map_arrays(np.ascontiguousarray, images)
    return pk.letterbox(plain, size, **options | {"dtype": "float64"})


def _to_tensor(image, dtype=None, scale=None, data_format=None):
    last = image.ndim > 2 and "first" not in (data_format or "")
    planes = np.moveaxis(image, -1, -3) if last else image.reshape(-1, *image.shape[-2:])
    return planes * float(1 / 255 if scale is None else scale)


_REFERENCES = {
    "depthwise_conv": lambda *a, **options: reference.convolve(*a, **_geometry(**options)),
    "depthwise_conv_backward": lambda *a, **options: _backward(reference.gradients, *a, **options),
    "depthwise_conv_grad_input": lambda dy, weight, shape, **options: _backward(
        reference.gradients, dy, np.zeros(shape), weight, **options
    )[0],
    "depthwise_conv_grad_weight": lambda x, dy, shape, **options: _backward(
        reference.gradients, dy, x, np.zeros(shape), **options
    )[1],
    "depthwise_conv_transpose": lambda *a, **o: reference.transpose(*a, **_geometry(**o)),
    "depthwise_conv_transpose_backward": lambda *a, **options: _backward(
        reference.transpose_gradients, *a, **options
    ),
    **sequence_references.BY_NAME,
    "depthwise_conv_step_backward": _step_backward,
    **norm_references.BY_NAME,
    "least_times": lambda x, y: np.where(x < y, x, y) * y,
    "backward": _least_times_backward,
    **{name: _logical(getattr(np, name)) for name in pk.__all__ if name.startswith("logical")},
    "repeat_interleave": _repeat,
    "repeat_interleave_grad": _repeat_grad,
    "repeats_to_index": _to_index,
    "to_tensor": _to_tensor,
    "normalize": _normalize,
    "normalize_grad": lambda dy, std, **options: _normalize(dy, 0, std, **options),
    "resize": _resize,
    "resize_grad": _resize_grad,
    "preprocess": _preprocess,
    "letterbox": _letterbox,
}


def _judge_pvals(result, pvals):
    pvals = np.asarray(pvals)
    assert result is None
    assert (pvals >= 0).all()
    assert (pvals.sum(-1) <= 1.02).all()


def _judge_counts(counts, n, pvals, size=None, *, seed=None, check=True):
    assert counts.dtype == np.int64
    assert (counts >= 0).all()
    if check:
        assert (counts.sum(-1) == n).all()
        assert not (counts * (np.asarray(pvals) == 0))[..., :-1].any()


def _judge_draws(indices, weights, num_samples=1, **options):
    weights = np.asarray(weights)
    if options.get("return_logprobs"):
        indices, logprobs = indices
        assert (logprobs[indices >= 0] <= 0).all()
    assert (indices.dtype, indices.shape) == (np.int64, (*weights.shape[:-1], num_samples))
    assert ((indices >= -1) & (indices < weights.shape[-1])).all()
    if not options.get("check", True) or not indices.size:
        return
    assert (indices >= 0).all()
    drawn = np.take_along_axis(weights, indices, -1)
    assert (drawn > (-np.inf if options.get("logits") else 0)).all()
    assert options.get("replacement") or np.diff(np.sort(indices)).all()
    if type(top_k := options.get("top_k")) is int and top_k > 0:
        assert (drawn >= np.sort(weights)[..., -top_k:][..., :1]).all()


def _judge_probabilities(found, weights, **options):
    assert found.shape == np.shape(weights)
    if options.get("check", True):
        np.testing.assert_allclose(found.sum(-1, np.float64), 1, rtol=1e-4)


_JUDGES = {
    "filtered_probabilities": _judge_probabilities,
    "check_pvals": _judge_pvals,
    "multinomial": _judge_counts,
    "categorical": _judge_draws,
}


def _plain(array):
    return np.array(widened(_native(array)))


def _native(array):
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def judge_of(name, case):
    """A function that raises AssertionError for a wrong result. Make it before the call."""
    given = [float(value) if type(value) is Fraction else value for value in case.arguments]
    arguments, options = map_arrays(_plain, (given, case.options))
    if name in _JUDGES:
        return lambda result: _JUDGES[name](result, *arguments, **options)

    def judge(result):
        result = map_arrays(_native, result)
        with np.errstate(all="ignore"):
            expected = _REFERENCES[name](*arguments, **options)
        finite = all(np.isfinite(array).all() for array in arguments if is_float(array))
        if not finite and name.startswith(("depthwise", "resize_grad")):
            expected = list(map(_unless_nonfinite, as_results(expected), as_results(result)))
        assert_agrees(result, expected, _tolerance(name, case, result))

    return judge


def _unless_nonfinite(expected, result):
    """Whether a NaN or infinity meets a zero, as of padding, depends on how a sum is written."""
    if expected is None or result is None:
        return expected
    return np.where(np.isfinite(expected) & np.isfinite(result), expected, widened(result))


def _tolerance(name, case, result):
    """An activation's gradient is rounded on its way, and images are weighed in float32."""
    narrow = any(is_float(array) and array.itemsize == 2 for array in as_results(result))
    if name.endswith("backward") and case.options.get("activation") and narrow:
        return 2e-2
    if "_norm" in name:  # a small variance magnifies every error
        return 1e-10 if as_results(result)[0].itemsize == 8 else 1e-4
    is_image = name in ("preprocess", "letterbox", "resize", "resize_grad", "to_tensor")
    return 2e-5 if is_image and is_float(as_results(result)[0]) else None
