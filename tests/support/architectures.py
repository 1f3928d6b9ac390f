"""Networks of many families, cut down to one block of each kind, with real statistics."""

import functools
import itertools

import pytest
import torch
from torch import nn

from polykern.bench.models import weights
from tests.support.processes import LONG

SIDE = 64


def from_timm(name, **options):
    import timm

    config = timm.get_pretrained_cfg(name)
    sized = {"img_size": SIDE} if config and config.fixed_input_size else {}
    return timm.create_model(name, num_classes=10, **sized | options), (3, SIDE, SIDE)


def from_torchvision(name, shape=(3, SIDE, SIDE), **options):
    import torchvision

    return torchvision.models.get_model(name, weights=None, num_classes=10, **options), shape


def ssdlite():
    from polykern.bench.models import zoo

    return zoo.Workload(zoo.DETECTOR, 1, SIDE, torch.float32, "cpu", 1, True).task().model, (
        3,
        SIDE,
        SIDE,
    )


class LastHiddenState(nn.Module):
    def __init__(self, model, argument):
        super().__init__()
        self.model, self.argument = model, argument

    def forward(self, x):
        return self.model(**{self.argument: x})[0]


def from_transformers(name, argument="pixel_values", shape=(3, SIDE, SIDE), **options):
    import transformers

    config = getattr(transformers, f"{name}Config")(**options)
    return LastHiddenState(getattr(transformers, f"{name}Model")(config), argument), shape


_SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
_TEXT = {**_SMALL, "argument": "inputs_embeds", "shape": (12, 32), "vocab_size": 8}
_SPEECH = {
    **_SMALL,
    "argument": "input_values",
    "shape": (400,),
    "num_hidden_layers": 1,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "mask_time_prob": 0.0,
}
_TIMM = {
    "test_efficientnet": {"drop_path_rate": 0.2},
    "test_convnext": {"drop_path_rate": 0.2},
    "tf_efficientnetv2_b0": {},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_035": {},
    "mixnet_s": {},
    "efficientnet_cc_b0_4e": {},
    "ghostnetv2_100": {},
    "convnextv2_atto": {},
    "inception_next_atto": {},
    "edgenext_xx_small": {},
    "fastvit_t8": {},
    "repvit_m0_9": {},
    "mobileone_s0": {},
    "mobilevit_xxs": {},
    "efficientvit_b0": {},
    "efficientformerv2_s0": {},
    "poolformer_s12": {},
    "starnet_s050": {},
    "mambaout_femto": {},
    "rexnet_100": {},
    "regnety_002": {},
    "test_nfnet": {},
    "test_resnet": {},
    "test_byobnet": {},
    "test_vit": {},
    "pvt_v2_b0": {},
    "resnetv2_50d_gn": {"channels": (128,) * 4},
}
ARCHITECTURES = {
    **{name: functools.partial(from_timm, name, **options) for name, options in _TIMM.items()},
    "shufflenet_v2": functools.partial(from_torchvision, "shufflenet_v2_x0_5"),
    "mnasnet": functools.partial(from_torchvision, "mnasnet0_5"),
    "squeezenet": functools.partial(from_torchvision, "squeezenet1_1"),
    "lraspp": functools.partial(
        from_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None
    ),
    "r2plus1d": functools.partial(from_torchvision, "r2plus1d_18", (3, 4, 16, 16)),
    "ssdlite": ssdlite,
    "conformer": functools.partial(
        from_transformers, "Wav2Vec2Conformer", **_SPEECH, conv_depthwise_kernel_size=5
    ),
    "segformer": functools.partial(
        from_transformers, "Segformer", depths=[1] * 4, hidden_sizes=[8, 16, 20, 32]
    ),
    "swin": functools.partial(
        from_transformers,
        "Swin",
        image_size=SIDE,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[1, 2],
        window_size=4,
    ),
    "llama": functools.partial(
        from_transformers, "Llama", **_TEXT, num_hidden_layers=1, use_cache=False
    ),
    "lfm2": functools.partial(
        from_transformers,
        "Lfm2",
        **_TEXT,
        num_hidden_layers=2,
        num_key_value_heads=1,
        full_attn_idxs=[1],
        use_cache=False,
    ),
    "bert": functools.partial(from_transformers, "Bert", **_TEXT, num_hidden_layers=1),
}


OF_ONE_SIZE = {"test_vit", "efficientformerv2_s0", "swin"}


def tolerance(name):
    """Some compute parts in float32, whatever their dtype."""
    return 1e-6 if name in ("llama", "lfm2", "efficientvit_b0") else 1e-9


class ExactSixths(torch.overrides.TorchFunctionMode):
    """For the reference. In float64, PyTorch's hard sigmoid and hard swish take 1/6 in float32."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in (nn.functional.hardsigmoid, nn.functional.hardswish):
            return function(*arguments, **(keywords or {}))
        x = arguments[0]
        gate = (x + 3).clamp(0, 6) / 6
        return gate if function is nn.functional.hardsigmoid else x * gate


def chosen(*in_ci):
    return pytest.mark.parametrize("name", list(ARCHITECTURES) if LONG else in_ci)


def build(name, batch_size=3):
    """A float64 model in eval mode, and a batch for it."""
    torch.manual_seed(0)
    model, shape = ARCHITECTURES[name]()
    _drop_repeated_blocks(model)
    model, batch = model.double(), torch.randn(batch_size, *shape, dtype=torch.float64)
    weights.perturb(model)
    weights.calibrate(model, batch)
    return model, batch


def _drop_repeated_blocks(model):
    def kind(block):
        return type(block), [weight.shape for weight in block.parameters()]

    for holder in list(model.modules()):
        if type(holder) is nn.Sequential:
            for (_, first), (name, second) in itertools.pairwise(list(holder.named_children())):
                if kind(first) == kind(second) and len(kind(first)[1]) > 3:
                    setattr(holder, name, nn.Identity())
