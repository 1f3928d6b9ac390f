"""A program, given a device: small models on the stand-in, beside their sequences one by one."""

import importlib.util
import itertools
import re
import sys

import torch

import polykern as pk
import polykern.causal_conv1d
from polykern.bench.language_models import small_model
from tests.support.paths import ROOT

# The recurrent part of a model needs a package of its own to keep packed sequences apart.
NEEDS = {"LFM2": "torch", "Mamba2": "mamba_ssm", "Qwen3-Next": "fla"}
OFFSETS = 0, 9, 10, 24


def operators_of(function):
    return {choice.operator for choice in pk.explain(function).choices}


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        error = (one - other).abs().max() / other.abs().max()
        assert error <= 5e-3, (one.shape, error)


def generates(model, tokens):
    how = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    done = model.generate(tokens, output_logits=True, **how)
    whole = model(done.sequences[:, :-1], use_cache=False).logits[:, -4:]
    assert_close([torch.stack(done.logits, 1)], [whole])
    used = operators_of(lambda: model.generate(tokens, **how))
    assert used == {"depthwise_conv_causal", "depthwise_conv_step"}, used


def trains(model, tokens):
    def results(logits):
        learnt = [p for name, p in model.named_parameters() if "conv" in name or "embed" in name]
        return logits, *torch.autograd.grad(logits.square().mean(), learnt)

    offsets = torch.tensor(OFFSETS, device=tokens.device, dtype=torch.int32)
    ids = torch.arange(len(OFFSETS) - 1, device=tokens.device).repeat_interleave(offsets.diff())
    positions = torch.arange(OFFSETS[-1], device=tokens.device) - offsets[ids]
    packing = {
        "seq_idx": ids[None].int(),
        "position_ids": positions[None],
        "cu_seq_lens_q": offsets,
    }
    parts = [model(tokens[:, a:b], use_cache=False).logits for a, b in itertools.pairwise(OFFSETS)]
    packed = model(tokens, use_cache=False, **packing).logits
    assert_close(results(packed), results(torch.cat(parts, 1)))


def main(device, *names):
    # The manual's snippet changes the process for good, so it is run here, and not with the others.
    page = (ROOT / "docs" / "language-models.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert polykern.causal_conv1d.install()
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert causal_conv1d_varlen_states is polykern.causal_conv1d.causal_conv1d_varlen_states
    for name in names or NEEDS:
        model = small_model(name, width=64).to(device)
        tokens = torch.randint(3, 100, (1, OFFSETS[-1]), device=device)
        with torch.no_grad():
            generates(model, tokens)
        print(name, "generates", flush=True)
        if importlib.util.find_spec(NEEDS[name]) and (device == "cuda" or name == "LFM2"):
            trains(model.train(), tokens)
            print(name, "trains", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
