"""Causal convolution of packed sequences, with states."""

import os
import random

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import testing
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.core.targets import cuda_target
from polykern.ops.depthwise.sequences import op
from polykern.testing.comparison import assert_agrees
from tests.support import sequence_references as reference

CASES = int(os.environ.get("POLYKERN_SEQUENCE_CASES", "3"))
TAPS = np.array([[[100, 10, 1]]], np.float32)


def row(*values):
    return np.array([[values]], np.float32)


def adjacent(array):
    return np.ascontiguousarray(array.transpose(0, 2, 1)).transpose(0, 2, 1)


PACKINGS = [{"seq_idx": np.int32([[0, 0, 0, 1, 1]])}, {"cu_seqlens": np.int32([0, 0, 3, 3, 5, 5])}]


@pytest.mark.parametrize("packing", PACKINGS, ids=lambda packing: next(iter(packing)))
def test_packed_sequences_do_not_meet(engine, packing):
    x = row(1, 2, 3, 4, 5)
    y = engine(pk.depthwise_conv_causal, x, TAPS, **packing)
    dx, dw, *_ = engine(
        pk.depthwise_conv_causal_backward, np.ones_like(x), None, x, TAPS, **packing
    )
    assert [each.ravel().tolist() for each in (y, dx, dw)] == [
        [1, 12, 123, 4, 45],
        [111, 11, 1, 11, 1],
        [1, 7, 15],
    ]
    y = engine(pk.depthwise_conv_causal, row(1, 2, np.nan, 4, 5), TAPS, **packing)
    np.testing.assert_array_equal(y, row(1, 12, np.nan, 4, 45))
    dy = row(1, 1, 1, np.nan, 1)
    dx = engine(pk.depthwise_conv_causal_backward, dy, None, x, TAPS, **packing)[0]
    np.testing.assert_array_equal(dx, row(111, 11, 1, np.nan, 1))


def test_empty_sequences_and_a_last_one_of_one_token(engine):
    states = np.arange(8, dtype=np.float32).reshape(4, 1, 2)
    options = {"cu_seqlens": np.int32([0, 0, 2, 2, 3]), "return_final_state": True}
    y, final = engine(pk.depthwise_conv_causal, row(1, 2, 9), TAPS, initial_state=states, **options)
    assert y.ravel().tolist() == [231, 312, 679]
    assert final[:, 0].tolist() == [[0, 1], [1, 2], [4, 5], [7, 9]]


def drawn_call(seed, dtype, taps, channels, tokens, packing, has_state, is_adjacent, multiplier=1):
    chance, draw = random.Random(seed), testing.Draw(dtype, seed)
    rows, options = 1 if packing == "cu_seqlens" else 2, {}
    count = rows

    def offsets():
        cuts = [chance.randint(0, tokens) for _ in range(chance.randint(0, 4))]
        near = [min(cut + chance.randint(0, taps), tokens) for cut in cuts]
        return np.sort([0, *cuts, *near, tokens])

    if packing == "cu_seqlens":
        options[packing] = offsets()
        count = len(options[packing]) - 1
    elif packing == "seq_idx":
        lengths = [np.diff(offsets()) for _ in range(rows)]
        ids = [[-1 if chance.random() < 0.25 else at for at in range(len(n))] for n in lengths]
        options[packing] = np.int32([np.repeat(*pair) for pair in zip(ids, lengths, strict=True)])
    arrange = adjacent if is_adjacent else np.asarray
    features, length = channels * multiplier, taps - 1 + (has_state and chance.random() < 0.3)
    if has_state:
        options["initial_state"] = arrange(draw(count, channels, length))
    seeds = arrange(draw(rows, features, tokens)), draw(count, channels, length)
    x = arrange(draw(rows, channels, tokens))
    return seeds, (x, draw(features, 1, taps), draw(features)), options


def assert_both_passes(engine, seeds, arguments, options):
    forward = {**options, "return_final_state": True}
    found = engine(pk.depthwise_conv_causal, *arguments, **forward)
    assert_agrees(found, reference.causal(*arguments, **forward), None)
    found = engine(pk.depthwise_conv_causal_backward, *seeds, *arguments, **options)
    assert_agrees(found, reference.causal_backward(*seeds, *arguments, **options), None)


@pytest.mark.parametrize(
    "form",
    [
        (bf16, 4, 20, 270, "seq_idx", True, True),
        (bf16, 4, 2, 4200, "cu_seqlens", True, False),
        (f32, 3, 3, 37, None, False, False),
        (f32, 2, 5, 30, "seq_idx", True, True, 2),
    ],
    ids=str,
)
def test_each_kernel(engine, form):
    seeds, arguments, options = drawn_call(1, *form)
    assert_both_passes(engine, seeds, arguments, options | {"activation": "silu"})


@pytest.mark.parametrize("seed", range(CASES))
def test_any_call(engine, seed):
    pick = random.Random(seed).choice
    sizes = (
        pick([4, 4, 3, 2, 1, 6, 9, 12, 40]),
        pick([1, 3, 8, 36]),
        pick([0, 1, 2, 9, 64, 300, 520]),
    )
    packing, flags = pick([None, "seq_idx", "cu_seqlens"]), [pick([False, True]) for _ in range(2)]
    dtype, multiplier = pick([bf16, f16, f32, f64]), pick([1, 1, 1, 2])
    seeds, arguments, options = drawn_call(seed, dtype, *sizes, packing, *flags, multiplier)
    assert_both_passes(engine, seeds, arguments, options | {"activation": pick([None, "silu"])})


@pytest.mark.parametrize("is_adjacent", [False, True])
def test_chunks_give_the_bits_of_the_whole(engine, is_adjacent):
    _, (x, *parameters), _ = drawn_call(0, bf16, 4, 20, 40, None, False, is_adjacent)
    whole, state = engine(pk.depthwise_conv_causal, x, *parameters, activation="silu"), None
    for chunk in (slice(0, 17), slice(17, 19), slice(19, 40)):
        options = {"initial_state": state, "return_final_state": True, "activation": "silu"}
        y, state = engine(pk.depthwise_conv_causal, x[..., chunk], *parameters, **options)
        np.testing.assert_array_equal(y, whole[..., chunk])


@pytest.mark.parametrize("offsets", [[3, 1, 2**40, -7], [-(2**40), 2], [9, 9]], ids=str)
def test_unchecked_offsets_stay_in_bounds(engine, offsets):
    x, states = row(1, 2, 3, 4, 5), np.ones((len(offsets) - 1, 1, 2), np.float32)
    options = {"cu_seqlens": np.int64(offsets), "initial_state": states, "check": False}
    found = engine(pk.depthwise_conv_causal, x, TAPS, return_final_state=True, **options)
    found += engine(pk.depthwise_conv_causal_backward, x, states, x, TAPS, **options)
    assert all(np.isfinite(each).all() for each in found if each is not None)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seq_idx": np.int32([[0, 1, 1, 0, 0]])}, ValueError, "id 0 recurs in row 0"),
        ({"seq_idx": np.int32([0] * 5)}, ValueError, r"seq_idx must have shape \(1, 5\)"),
        ({"seq_idx": np.zeros((1, 5))}, TypeError, "int32 or int64, got float64"),
        ({"cu_seqlens": np.int32([0, 3, 2, 5])}, ValueError, "has 3 and then 2"),
        ({"cu_seqlens": np.int32([0, 6])}, ValueError, "from 0 to the 5 tokens of x, got 0 to 6"),
        ({"cu_seqlens": np.int32([1, 5])}, ValueError, "got 1 to 5"),
        ({"cu_seqlens": np.int32([])}, ValueError, r"\(sequences \+ 1,\)"),
        (PACKINGS[0] | PACKINGS[1], ValueError, "not both"),
        ({"initial_state": row(1)}, ValueError, r"must have shape \(1, 1, 2\)"),
        ({"initial_state": row(1, 2), **PACKINGS[1]}, ValueError, r"must have shape \(5, 1, 2\)"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=f"depthwise_conv_causal: .*{message}"):
        pk.depthwise_conv_causal(row(1, 2, 3, 4, 5), TAPS, **options)


def test_derivatives_of_the_second_order():
    _, arguments, options = drawn_call(2, f64, 3, 2, 6, "seq_idx", True, True)
    inputs = [torch.tensor(a).requires_grad_() for a in (*arguments, options["initial_state"])]
    how = {"seq_idx": torch.tensor(options["seq_idx"]), "return_final_state": True}

    def convolve(x, weight, bias, state):
        return pk.depthwise_conv_causal(
            x, weight, bias, initial_state=state, activation="silu", **how
        )

    assert torch.autograd.gradcheck(convolve, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolve, inputs, fast_mode=True)


def test_a_plain_causal_layer_has_one_backward_kernel_and_little_scratch(engine):
    (dy, _), arguments, _ = drawn_call(0, bf16, 4, 20, 270, None, False, True)
    options = {"padding": "causal", "activation": "silu"}
    found = engine(pk.depthwise_conv_backward, dy, *arguments, **options)
    assert_agrees(
        found, reference.causal_backward(dy, None, *arguments, activation="silu")[:3], None
    )
    (choice,) = pk.explain(pk.depthwise_conv_backward, dy, *arguments, **options).choices
    assert len(choice.plan.launches) == 2
    assert choice.plan.scratch_bytes < dy.nbytes / 8


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=str)
def test_the_backward_kernel_does_not_spill(order, assemble):
    dy, x = (pk.View.dense(name, bf16, (8, 4096, 4096), order) for name in ("dy", "x"))
    weight, bias = pk.View.dense("weight", bf16, (4096, 1, 4)), pk.View.dense("bias", bf16, (4096,))
    call, target = (
        op.backward.declare(dy, None, x, weight, bias, activation="silu"),
        cuda_target(90),
    )
    plan = op.backward.choose(call, target).plan
    assert plan.scratch_bytes < x.nbytes / 16
    assert " 0 bytes spill stores" in assemble(plan.launches[0].trace(target).function, target)
