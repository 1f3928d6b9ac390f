"""The sampler under PyTorch's and JAX's transformations, and beside transformers."""

import numpy as np
import pytest
import torch

import polykern as pk
import polykern.torch
from polykern.runtime import hooks
from tests.support.torch_calls import Calling

LOGITS = np.random.default_rng(0).normal(0, 2, (4, 3, 40)).astype(np.float32)


def test_the_filters_keep_the_tokens_of_transformers_warpers(device):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(4, 20_001, generator=generator, dtype=torch.float64).to(device)
    options = {"temperature": 0.8, "top_k": 900, "top_p": 0.9, "min_p": 0.004}
    names, expected = ("Temperature", "TopK", "TopP", "MinP"), logits
    for name, value in zip(names, options.values(), strict=True):
        expected = getattr(warpers, f"{name}LogitsWarper")(value)(None, expected)
    found = pk.filtered_probabilities(logits, logits=True, **options)
    torch.testing.assert_close(found, expected.softmax(-1), atol=0, rtol=1e-9)


@pytest.mark.parametrize("logits", [False, True])
def test_probabilities_have_gradients(logits):
    weights = torch.tensor([[0.5, 0, 2, 1.1], [1, 3, 0.2, 2]]).double().requires_grad_()
    temperature = torch.tensor([0.7, 1.5]).double().requires_grad_()

    def function(weights, temperature):
        options = {"temperature": temperature, "top_k": 3, "logits": logits}
        return pk.filtered_probabilities(weights + 1e-3, **options)

    assert torch.autograd.gradcheck(function, (weights, temperature))
    eager = torch.autograd.grad(function(weights, temperature)[:, 0].sum(), (weights, temperature))
    traced = torch.func.grad(lambda *given: function(*given)[:, 0].sum(), (0, 1))
    torch.testing.assert_close(traced(weights, temperature), eager)


def serve(logits, seeds, offset):
    options = {"min_p": 0.1, "row_seeds": seeds, "offset": offset, "return_logprobs": True}
    return pk.categorical(logits, logits=True, check=False, **options)


def test_compiled_and_exported_calls_draw_the_same():
    arguments = torch.tensor(LOGITS[0]), torch.arange(3), torch.arange(3)
    expected = serve(*arguments)
    compiled = torch.compile(serve, backend="aot_eager", fullgraph=True)
    for function in compiled, torch.export.export(Calling(serve), arguments).module():
        torch.testing.assert_close(function(*arguments), expected, atol=0, rtol=0)


def test_a_released_program_with_signed_words_for_a_seed_keeps_its_draws():
    weights, words = torch.arange(20.0).reshape(2, 10), torch.tensor([5, -5], dtype=torch.int32)
    seed = (5 << 32) + 2**32 - 5

    def node(name, array, options):
        call = f'{{"arguments":[{{"slot":0}},{{"slot":1}}],"options":{{{options},"check":true}}}}'
        return torch.ops.polykern.call_and_wait(f"polykern.{name}", [array, words], [], call, 1)[0]

    drawn = node(
        "categorical",
        weights,
        '"weights":{"slot":0},"num_samples":3,"replacement":false,"logits":false,'
        '"temperature":1.0,"top_k":null,"top_p":null,"seed":{"slot":1}',
    )
    options = '"n":99,"pvals":{"slot":0},"size":null,"seed":{"slot":1}'
    counts = node("multinomial", weights / 200, options)
    assert torch.equal(drawn, pk.categorical(weights, 3, seed=seed))
    assert torch.equal(counts, pk.multinomial(99, weights / 200, seed=seed))
    with pytest.raises(ValueError, match="two uint32 words"):
        torch.export.export(Calling(lambda w, s: pk.categorical(w, seed=s)), (weights, words))


def test_vmap_in_pytorch_is_one_call():
    logits, seeds, calls = torch.tensor(LOGITS[0]), torch.arange(3), []

    def draw(row, seed):
        return pk.categorical(row, 2, logits=True, seed=seed)

    with hooks.observe_calls(calls.append):
        drawn = torch.func.vmap(draw)(logits, seeds)
    assert len(calls) == 1
    assert torch.equal(drawn, torch.stack([*map(draw, logits, seeds)]))
    shared = torch.func.vmap(draw, (0, None))(logits, 5)
    assert torch.equal(shared, torch.stack([draw(row, 5) for row in logits]))


def test_jax_takes_a_key_for_each_row_and_maps_in_one_call():
    jax = pytest.importorskip("jax")
    keys, logits = jax.vmap(jax.random.key)(np.arange(4)), jax.numpy.asarray(LOGITS)
    for found, expected in zip(
        jax.jit(serve)(logits[0], keys[:3], 2), serve(LOGITS[0], np.arange(3), 2), strict=True
    ):
        np.testing.assert_array_equal(found, expected)

    def draw(rows, seed, temperature):
        return pk.categorical(rows, 2, logits=True, seed=seed, temperature=temperature, check=False)

    temperatures = np.float32([0.5, 1, 2, 3])
    for axes, seed in ((0, 0, 0), keys), ((0, None, 0), 3):
        mapped, arguments = jax.vmap(draw, axes), (logits, seed, jax.numpy.asarray(temperatures))
        seeds = range(4) if seed is keys else [3] * 4
        expected = [*map(draw, LOGITS, seeds, map(np.asarray, temperatures))]
        np.testing.assert_array_equal(mapped(*arguments), expected)
    assert "scan" not in str(jax.make_jaxpr(jax.vmap(draw))(logits, keys, temperatures))


@pytest.mark.gpu
def test_a_cuda_graph_reads_each_row_s_options_at_every_replay():
    logits = 2 * torch.randn(4, 50_257, device="cuda")
    options = {
        "temperature": torch.ones(4, device="cuda"),
        "top_k": torch.zeros(4, dtype=torch.int32, device="cuda"),
        "top_p": torch.ones(4, device="cuda"),
        "min_p": torch.zeros(4, device="cuda"),
        "row_seeds": torch.arange(4, device="cuda"),
        "offset": torch.zeros(4, dtype=torch.int64, device="cuda"),
    }

    def draw(logits, options):
        return pk.categorical(logits, logits=True, return_logprobs=True, check=False, **options)

    draw(logits, options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = draw(logits, options)
    changes = [0.8, 0, 1, 2], [0, 0, 20, 999], [0.9, 1, 0.5, 0.9], [0, 0, 0, 0.1], [9] * 4, range(4)
    for array, values in zip(options.values(), changes, strict=True):
        array.copy_(torch.tensor(values))
        graph.replay()
        expected = draw(logits.cpu(), {name: each.cpu() for name, each in options.items()})
        torch.testing.assert_close([each.cpu() for each in found], list(expected), atol=0, rtol=0)
