"""A program, given a device: small models on the stand-in, beside their sequences one by one."""

import contextlib
import importlib.util
import itertools
import re
import sys
from unittest import mock

import torch

import polykern as pk
import polykern.causal_conv1d
from polykern.bench.language_models import small_model
from tests.support.paths import ROOT

MODELS = "LFM2", "Mamba2", "Qwen3-Next"
# Each recurrence, and the package without which it runs across the ends of packed sequences.
SCANS = {
    "Mamba2": ("mamba2_chunk_scan", "mamba_ssm"),
    "Qwen3-Next": ("torch_chunk_gated_delta_rule", "fla"),
}
OFFSETS = 0, 9, 10, 24


def operators_of(function):
    return {choice.operator for choice in pk.explain(function).choices}


def worst_error(found, expected):
    pairs = zip(found, expected, strict=True)
    errors = [(one - other).abs().max() / other.abs().max() for one, other in pairs]
    return torch.stack(errors).max().item()


def skip_autotuning():
    """Triton would compile every configuration of every kernel, which takes minutes."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]
    Autotuner._bench = lambda *_, **__: [0.0]


def scanning_apart(model, scan_name):
    """Have transformers' own recurrence take a packed row one sequence at a time."""
    module = sys.modules[type(model).__module__]
    scan = getattr(module, scan_name)

    def one_by_one(*arguments, seq_idx=None, cu_seqlens=None, **options):
        def part(given):
            has_tokens = isinstance(given, torch.Tensor) and given.shape[:2] == (1, OFFSETS[-1])
            return given[:, start:end] if has_tokens else given

        outputs = []
        for start, end in itertools.pairwise(OFFSETS):  # noqa: B007
            found = scan(*map(part, arguments), **{k: part(v) for k, v in options.items()})
            outputs.append(found[0] if isinstance(found, tuple) else found)
        whole = torch.cat(outputs, 1)
        return (whole, None) if isinstance(found, tuple) else whole

    return mock.patch.object(module, scan_name, one_by_one)


def generation_error(model, tokens):
    how = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    done = model.generate(tokens, output_logits=True, **how)
    whole = model(done.sequences[:, :-1], use_cache=False).logits[:, -4:]
    used = operators_of(lambda: model.generate(tokens, **how))
    assert used == {"depthwise_conv_causal", "depthwise_conv_step"}, used
    return worst_error([torch.stack(done.logits, 1)], [whole])


def training_error(model, tokens, while_packed):
    def logits_of(tokens, **packing):
        # In transformers 5.17, Mamba2ForCausalLM does not pass seq_idx on to its backbone.
        return model.lm_head(model.base_model(tokens, use_cache=False, **packing)[0])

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
    # Each starts a row of the same length, since Triton would compile anew for other lengths.
    parts = [
        logits_of(tokens.roll(-start, 1))[:, : end - start]
        for start, end in itertools.pairwise(OFFSETS)
    ]
    with while_packed:
        packed = logits_of(tokens, **packing)
    return worst_error(results(packed), results(torch.cat(parts, 1)))


def main(device, *names):
    # The manual's snippet changes the process for good, so it is run here, and not with the others.
    page = (ROOT / "docs" / "language-models.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert polykern.causal_conv1d.install()
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert causal_conv1d_varlen_states is polykern.causal_conv1d.causal_conv1d_varlen_states
    for name in names or MODELS:
        model = small_model(name, width=64).to(device)
        tokens = torch.randint(3, 100, (1, OFFSETS[-1]), device=device)
        scan, package = SCANS.get(name, (None, None))
        while_packed, tolerance = contextlib.nullcontext(), 1e-4
        has_package = bool(scan and device == "cuda" and importlib.util.find_spec(package))
        if has_package:
            skip_autotuning()
            tolerance = 5e-3  # those kernels multiply in TF32
        elif scan:
            while_packed = scanning_apart(model, scan)
        with torch.no_grad():
            generating = generation_error(model, tokens)
        print(f"{name} generates, within {generating:.1e}", flush=True)
        # In training mode Mamba2 calls a fused function that only mamba_ssm has.
        model.train(has_package or name != "Mamba2")
        training = training_error(model, tokens, while_packed)
        print(f"{name} trains, within {training:.1e}", flush=True)
        assert generating <= tolerance
        assert training <= tolerance


if __name__ == "__main__":
    main(*sys.argv[1:])
