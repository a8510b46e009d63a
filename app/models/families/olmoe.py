"""OLMoE, which normalizes all of a row's queries together, and all of its keys."""

from functools import partial
from typing import Any

import torch

from ...errors import UnsupportedModelError
from ...kernels.interface import Norm, Rotary
from ..blocks import Mixture, SelfAttention
from ..loader import Loader
from ..rotary import scaled_context
from . import Family, llama


def check(config: Any) -> None:
    llama.check(config)
    if config.clip_qkv is not None:
        raise UnsupportedModelError("clip_qkv is not implemented")


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}
    scales = [
        load.row(f"layers.{layer}.self_attn.{name}_norm.weight", count * rotary.head_size)
        for name, count in heads.items()
    ]
    scales = [torch.cat(scales)] if heads["q"] == heads["k"] else scales
    norms, bias = [Norm(each, config.rms_norm_eps) for each in scales], config.attention_bias
    return llama.attention_layer(config, load, layer, rotary, bias, bias, norms=norms)


def mixture(config: Any, load: Loader, layer: int) -> Mixture:
    sizes = config.num_experts, config.intermediate_size
    return Mixture(llama.experts(config, load, layer, *sizes, normalized=config.norm_topk_prob))


FAMILY = Family(
    ("olmoe",),
    check,
    partial(llama.build, attention=self_attention, feed_forward=mixture),
    scaled_context,
)
