"""Causal convolution of packed sequences, one sequence at a time, in float64."""

import itertools

import numpy as np

from polykern.ops.depthwise import reference


def _sequences(x, seq_idx, cu_seqlens):
    """The row and the tokens of each, and which initial and final state it has, if any."""
    if cu_seqlens is not None:
        for at, bounds in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            yield 0, slice(*bounds), at, at
        return
    for row in range(len(x)):
        runs, start = [], 0
        for own, run in itertools.groupby([0] * x.shape[2] if seq_idx is None else seq_idx[row]):
            end = start + len(list(run))
            runs += [slice(start, end)] * int(own >= 0)
            start = end
        for tokens in (runs := runs or [slice(0, 0)]):
            yield row, tokens, None if tokens.start else row, row if tokens is runs[-1] else None


def _joined(x, weight, state, seq_idx, cu_seqlens):
    """The same, after the length of a state and the sequence with its state before it."""
    kept = weight.shape[2] - 1 if state is None else state.shape[2]
    for row, tokens, first, last in _sequences(x, seq_idx, cu_seqlens):
        first = None if state is None else first
        before = np.zeros((x.shape[1], kept)) if first is None else state[first]
        joined = np.concatenate([before, x[row, :, tokens]], 1, dtype=np.float64)
        yield kept, joined, row, tokens, first, last


def causal(x, weight, bias=None, *, activation=None, return_final_state=False, **packing):
    y, finals = np.zeros((len(x), len(weight), x.shape[2])), []
    for kept, joined, row, tokens, _, last in _joined(x, weight, *_unpacked(**packing)):
        if tokens.stop > tokens.start:
            seen = joined[None, :, kept + 1 - weight.shape[2] :]
            y[row, :, tokens] = reference.convolve(seen, weight, bias, activation=activation)[0]
        finals += [joined[:, joined.shape[1] - kept :]] * (last is not None)
    return (y, np.array(finals)) if return_final_state else y


def causal_backward(dy, dstate, x, weight, bias=None, *, activation=None, **packing):
    state = packing.get("initial_state")
    dx, dw, db, dinitial = (a if a is None else np.zeros(a.shape) for a in (x, weight, bias, state))
    for kept, joined, row, tokens, first, last in _joined(x, weight, *_unpacked(**packing)):
        djoined, seen = np.zeros_like(joined), slice(kept + 1 - weight.shape[2], None)
        if tokens.stop > tokens.start:
            arguments = dy[None, row, :, tokens], joined[None, :, seen], weight, bias
            found = reference.gradients(*arguments, activation=activation)
            djoined[:, seen], dw, db = (
                found[0][0],
                dw + found[1],
                db if db is None else db + found[2],
            )
        if dstate is not None and last is not None:
            djoined[:, joined.shape[1] - kept :] += dstate[last].astype(np.float64)
        dx[row, :, tokens] = djoined[:, kept:]
        if first is not None:
            dinitial[first] = djoined[:, :kept]
    return dx, dw, db, dinitial


def _unpacked(initial_state=None, seq_idx=None, cu_seqlens=None, check=True):
    return initial_state, seq_idx, cu_seqlens


def step(x, state, weight, bias=None, *, state_indices=None, positions=None, **options):
    tokens, state = np.atleast_3d(x), state.astype(np.float64)
    y, length = np.zeros((len(x), len(weight), tokens.shape[2])), state.shape[2]
    for row, slot in enumerate(range(len(x)) if state_indices is None else state_indices):
        if slot >= 0:
            turn = 0 if positions is None else int(positions[row])
            how = {
                "initial_state": np.roll(state[None, slot], -turn, 2),
                "return_final_state": True,
            }
            y[row], last = causal(
                tokens[None, row], weight, bias, activation=options.get("activation"), **how
            )
            state[slot] = np.roll(
                last, 0 if positions is None else (turn + y.shape[2]) % max(length, 1), 2
            )
    return y.reshape(y.shape[: x.ndim]), state


BY_NAME = {
    "depthwise_conv_causal": causal,
    "depthwise_conv_causal_backward": causal_backward,
    "depthwise_conv_step": step,
}
