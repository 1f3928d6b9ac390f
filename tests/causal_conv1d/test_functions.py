"""The stand-in's functions, beside PyTorch's own convolution."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from polykern.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
    cpp_functions,
)
from polykern.frontends.torch import FRONTEND
from polykern.ops.depthwise.sequences import indices

pytestmark = pytest.mark.usefixtures("exact_float32")

CHANNELS, WIDTH = 12, 4


def tensors(device, tokens=21, dtype=torch.float32, rows=2):
    """x is part of a wider projection, as in a model."""
    x = torch.randn(rows, tokens, 2 * CHANNELS, device=device).to(dtype).mT[:, CHANNELS:]
    state = torch.randn(rows, CHANNELS, WIDTH - 1, device=device).to(dtype)
    weight, bias = torch.randn(CHANNELS, WIDTH, device=device), torch.randn(CHANNELS, device=device)
    return [each.requires_grad_() for each in (x, weight, bias, state)]


def stock(x, weight, bias, state=None):
    joined = F.pad(x, (WIDTH - 1, 0)) if state is None else torch.cat([state, x], 2)
    y = F.silu(F.conv1d(joined.double(), weight[:, None].double(), bias.double(), groups=CHANNELS))
    return y.to(x.dtype), joined[..., 1 - WIDTH :]


def with_gradients(results, inputs):
    seeds = [torch.linspace(-1, 1, r.numel()).view(r.shape).to(r) for r in results]
    return *results, *torch.autograd.grad(results, inputs, seeds)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_states_and_gradients_with_float32_weights(tokens, dtype, device):
    x, weight, bias, state = inputs = tensors(device, tokens, dtype)
    expected = with_gradients(stock(*inputs), inputs)
    tolerance = (
        {"rtol": 0.02, "atol": 0.02} if dtype.itemsize == 2 else {"rtol": 1e-4, "atol": 1e-5}
    )
    for out in (None, None, None, torch.empty_like(state)):  # a call that repeats takes a short cut
        with torch.autocast(device, torch.float16):
            results = causal_conv1d_fn(x, weight, bias, None, state, True, out, "swish")
        assert out is None or results[1] is out
        torch.testing.assert_close(with_gradients(results, inputs), expected, **tolerance)
    torch.testing.assert_close(results[0], expected[0])


def test_one_array_may_carry_the_state_from_chunk_to_chunk(device):
    x, weight, bias, _ = inputs = tensors(device)
    state, parts = torch.zeros(2, CHANNELS, WIDTH - 1, device=device), []
    for chunk in x.split([9, 2, 10], 2):
        parts.append(causal_conv1d_fn(chunk, weight, bias, None, state, True, state, "silu")[0])
    found, expected = ([torch.cat(parts, 2), state], stock(*inputs[:3]))
    torch.testing.assert_close(*(with_gradients(each, inputs[:3]) for each in (found, expected)))


def test_packing_and_each_sequence_s_last_inputs(device):
    x, weight, bias, _ = tensors(device, rows=1)
    offsets = torch.tensor([0, 2, 2, 20, 21], device=device, dtype=torch.int32)
    ids = torch.arange(4, device=device).repeat_interleave(offsets.diff())[None]
    parts = [x[..., start:end] for start, end in itertools.pairwise(offsets.tolist())]
    expected = torch.cat([stock(part, weight, bias)[0] for part in parts if part.numel()], 2)
    for packing in (
        {"seq_idx": ids},
        {"cu_seqlens": offsets},
        {"seq_idx": ids, "cu_seqlens": offsets},
    ):
        y = causal_conv1d_fn(x, weight, bias, activation="silu", **packing)
        torch.testing.assert_close(y, expected)
    states = causal_conv1d_varlen_states(x[0].T.detach(), offsets, 5)
    assert torch.equal(states, torch.cat([F.pad(part, (5, 0))[..., -5:] for part in parts]))


def test_an_array_that_changes_is_checked_again(device):
    x, weight, *_ = tensors(device, rows=1)
    offsets = torch.tensor([0, 21], device=device)
    causal_conv1d_fn(x, weight, cu_seqlens=offsets)
    with pytest.raises(ValueError, match="causal_conv1d_fn: cu_seqlens must run from 0 to the 21"):
        causal_conv1d_fn(x, weight, cu_seqlens=offsets.add_(1))


@pytest.mark.parametrize("learns", [False, True])
def test_updates_go_on_from_a_prompt(learns, device):
    x, weight, bias, _ = tensors(device)
    expected, state = stock(x, weight, bias)[0], x[..., 5:9].detach().contiguous()
    with torch.set_grad_enabled(learns):
        for at in (9, 10, 11, slice(12, 13), slice(13, 16)):
            y = causal_conv1d_update(x[..., at], state, weight, bias, "silu")
            torch.testing.assert_close(y, expected[..., at])
    assert torch.equal(state, x[..., 12:16])


@torch.no_grad()
def test_a_step_that_repeats_still_refuses_an_x_inside_the_state(device):
    memory, weight = torch.ones(256, device=device), torch.ones(CHANNELS, WIDTH, device=device)
    state = memory[:96].view(2, CHANNELS, 4)
    for _ in range(4):
        causal_conv1d_update(memory[96:120].view(2, CHANNELS), state, weight)
    with pytest.raises(ValueError, match="causal_conv1d_update: x must not share memory"):
        causal_conv1d_update(memory[80:104].view(2, CHANNELS), state, weight)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_reads_the_indices_at_each_replay():
    x, weight, bias, pool = tensors("cuda", tokens=1)
    indices, graph = torch.tensor([0, 1], device="cuda", dtype=torch.int32), torch.cuda.CUDAGraph()
    causal_conv1d_update(x, pool, weight, bias, "silu", None, indices)
    indices.copy_(indices.flip(0))
    with torch.cuda.graph(graph):
        y = causal_conv1d_update(x, pool, weight, bias, "silu", None, indices)
    indices[1] = -1
    expected = stock(x[:1], weight, bias, pool[1:])
    graph.replay()
    torch.testing.assert_close((y[:1], pool[1:]), expected)
    assert not y[1].any()


def test_the_single_passes_as_mamba_ssm_calls_them(device):
    x, weight, bias, _ = inputs = tensors(device)
    y, dy = stock(*inputs[:3])[0], torch.randn_like(x)
    expected = y, *torch.autograd.grad(y, inputs[:3], dy)
    both = torch.zeros(2, 21, 2 * CHANNELS, device=device).mT
    with torch.no_grad():
        y = cpp_functions.causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)
        arguments = x, weight, bias, dy, None, None, None, both[:, :CHANNELS], False, True
        _, dw, db, dinitial = cpp_functions.causal_conv1d_bwd_function(*arguments)
    torch.testing.assert_close((y, both[:, :CHANNELS], dw, db), expected)
    assert dinitial is None and not both[:, CHANNELS:].any()


def test_under_torch_compile():
    x, weight, bias, state = inputs = tensors("cpu")
    ids = torch.arange(21).expand(2, -1) // 8

    def layer(x, weight, bias, state):
        y, state = causal_conv1d_fn(x, weight, bias, ids, state, True, activation="silu")
        return y, causal_conv1d_update(x[..., 0], state.clone(), weight, bias)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    found, expected = (with_gradients(f(x, weight, bias, state), inputs) for f in (compiled, layer))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_gpu_s_indices_are_checked_again_after_a_change_in_any_mode(mode, monkeypatch):
    monkeypatch.setattr(indices, "_PASSED", {})
    monkeypatch.setattr(type(FRONTEND), "device", lambda *_: ("cuda", 0))
    monkeypatch.setattr(type(FRONTEND), "trial_stream", lambda *_: 0)
    with mode():
        slots, pool = torch.tensor([0, 1]), torch.empty(4)
        indices.require("step", "state_indices", slots, indices.slots, pool)
        slots.zero_()
        with pytest.raises(ValueError, match="must not repeat"):
            indices.require("step", "state_indices", slots, indices.slots, pool)
