"""Causal convolution of packed sequences, one sequence at a time, by PyTorch in float64."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

ACTIVATIONS = {None: lambda z: z, "silu": F.silu, "gelu": F.gelu, "relu": F.relu}


def runs_of(ids):
    """The start and the end of each run of equal ids that is not padding."""
    start = 0
    for own, run in itertools.groupby(ids):
        end = start + len(list(run))
        if own >= 0:
            yield start, end
        start = end


def one_by_one(x, weight, bias=None, state=None, seq_idx=None, cu_seqlens=None, activation=None):
    """(y, the final states), of tensors, with gradients."""
    (rows, channels, tokens), taps = x.shape, weight.shape[-1]
    kept = taps - 1 if state is None else state.shape[2]
    y, finals = x.new_zeros(rows, len(weight), tokens), []

    def run(row, start, end, before):
        before = x.new_zeros(channels, kept) if before is None else before
        joined = torch.cat([before, x[row, :, start:end]], 1)
        if end > start:
            z = F.conv1d(joined[:, kept + 1 - taps :], weight, bias, groups=channels)
            y[row, :, start:end] = ACTIVATIONS[activation](z)
        return joined[:, joined.shape[1] - kept :]

    if cu_seqlens is not None:
        for at, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            finals.append(run(0, start, end, None if state is None else state[at]))
    for row in range(rows if cu_seqlens is None else 0):
        runs = [] if seq_idx is None else list(runs_of(seq_idx[row].tolist()))
        for start, end in runs or [(0, tokens if seq_idx is None else 0)]:
            final = run(row, start, end, None if state is None or start else state[row])
        finals.append(final)
    return y, torch.stack(finals) if finals else x.new_zeros(0, channels, kept)


def _tensors(arrays):
    return [
        a if a is None else torch.tensor(np.array(a, np.float64)).requires_grad_() for a in arrays
    ]


def causal(
    x, weight, bias=None, *, initial_state=None, return_final_state=False, check=True, **how
):
    y, final = (
        r.detach().numpy() for r in one_by_one(*_tensors((x, weight, bias, initial_state)), **how)
    )
    return (y, final) if return_final_state else y


def causal_backward(dy, dstate, x, weight, bias=None, *, initial_state=None, check=True, **how):
    inputs = _tensors((x, weight, bias, initial_state))
    pairs = zip(one_by_one(*inputs, **how), _tensors((dy, dstate)), strict=True)
    sum((result * seed).sum() for result, seed in pairs if seed is not None).backward()
    return tuple(
        t if t is None else np.zeros(t.shape) if t.grad is None else t.grad.numpy() for t in inputs
    )
