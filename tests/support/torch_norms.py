"""The norms as PyTorch's own functions compute them, with gradients from its autograd."""

import numpy as np
import torch
import torch.nn.functional as F


def _finished(z, activation, residual):
    z = z if residual is None else z + residual
    return getattr(F, activation)(z) if activation else z


def _channels_first(function, x, data_format):
    if data_format == "channels_first":
        return function(x.contiguous())
    return function(x.movedim(-1, 1).contiguous()).movedim(1, -1)


def _over(function, x, axis):
    axes = [axis] if isinstance(axis, int) else list(axis)
    last = list(range(-len(axes), 0))
    moved = x.movedim(axes, last)
    return function(moved, moved.shape[-len(axes) :]).movedim(last, axes)


def layer_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-5, activation=None, residual=None):
    z = _over(lambda x, shape: F.layer_norm(x, shape, weight, bias, eps), x, axis)
    return _finished(z, activation, residual)


def rms_norm(x, weight=None, *, axis=-1, eps=1e-6, activation=None, residual=None):
    z = _over(lambda x, shape: F.rms_norm(x, shape, weight, eps), x, axis)
    return _finished(z, activation, residual)


def group_norm(
    x, groups, weight=None, bias=None, *, eps=1e-5, activation=None, residual=None,
    data_format="channels_first",
):  # fmt: skip
    def function(x):
        scale = x.new_ones(x.shape[1]) if weight is None else weight
        return torch.group_norm(x, groups, scale, bias, eps)

    return _finished(_channels_first(function, x, data_format), activation, residual)


def batch_norm(
    x, running_mean=None, running_var=None, weight=None, bias=None, *, training=False,
    momentum=0.1, eps=1e-5, activation=None, residual=None, data_format="channels_first",
):  # fmt: skip
    def function(x):
        statistics = (
            None if each is None else each.detach() for each in (running_mean, running_var)
        )
        return F.batch_norm(x, *statistics, weight, bias, training, momentum, eps)

    return _finished(_channels_first(function, x, data_format), activation, residual)


def _tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(np.array(value, np.float64, order="C")).requires_grad_()


def forward(name, *arguments, **options):
    """On NumPy arrays, in float64."""
    options = {key: _tensor(value) for key, value in options.items()}
    return globals()[name](*map(_tensor, arguments), **options).detach().numpy()


def backward(name, dy, *arguments, **options):
    arguments = [*map(_tensor, arguments)]
    options = {key: _tensor(value) for key, value in options.items()}
    globals()[name](*arguments, **options).backward(_tensor(dy).detach())
    first = {"batch_norm": 3, "group_norm": 2}.get(name, 1)
    parameters = [*arguments[first:], None, None][: 1 if name == "rms_norm" else 2]
    residual = options.get("residual")
    leaves = [arguments[0], *parameters, *[residual] * (residual is not None)]
    return tuple(None if leaf is None else leaf.grad.numpy() for leaf in leaves)
