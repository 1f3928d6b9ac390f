"""Models of transformers, built from small configurations with random weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers

VOCABULARY = 512


def small_model(name: str, width: int, layers: int = 2) -> Any:
    """In eval mode. The same arguments give the same weights."""
    common = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 2 * width}
    alternating = (["conv", "full_attention"] * layers)[:layers]
    gated_delta = {
        "layer_types": [kind.replace("conv", "linear_attention") for kind in alternating],
        "head_dim": width // 4,
        "linear_key_head_dim": width // 4,
        "linear_value_head_dim": width // 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mlp_only_layers": list(range(layers)),
    }
    state_space = {"num_heads": 4, "head_dim": width // 2, "n_groups": 1, "chunk_size": 16}
    configurations: dict[str, tuple[str, dict[str, Any]]] = {
        "Llama": ("llama", common | attention),
        "Mamba": ("mamba", common),
        "Mamba2": ("mamba2", common | state_space | {"state_size": 16}),
        "LFM2": ("lfm2", common | attention | {"layer_types": alternating}),
        "Qwen3-Next": ("qwen3_next", common | attention | gated_delta),
        "SegFormer": ("segformer", {}),
    }
    kind, options = configurations[name]
    config = transformers.AutoConfig.for_model(kind, **options)
    auto: Any = transformers.AutoModelForCausalLM
    if name == "SegFormer":  # its default configuration is the smallest, B0
        auto = transformers.AutoModelForSemanticSegmentation
    torch.manual_seed(0)
    return auto.from_config(config).eval()
