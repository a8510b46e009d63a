"""Qwen2-MoE and Qwen3-MoE. Some layers may be dense, and Qwen2's others have a shared expert."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...kernels.interface import Rotary
from ..blocks import FeedForward, Mixture, SelfAttention
from ..loader import Loader
from ..rotary import scaled_context
from . import Family, llama


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    build = partial(llama.attention_layer, config, load, layer, rotary)
    window = config.sliding_window or 0
    if config.model_type == "qwen3_moe":
        bias = config.attention_bias
        return build(bias, bias, window, llama.head_norms(config, load, layer))
    kinds = getattr(config, "layer_types", None)
    sliding = kinds[layer] == "sliding_attention" if kinds else config.use_sliding_window
    return build(getattr(config, "qkv_bias", True), window=window * sliding)


def has_experts(config: Any, layer: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    return (layer + 1) % config.decoder_sparse_step == 0 and layer not in config.mlp_only_layers


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    if not has_experts(config, layer):
        return llama.dense(config, load, layer)
    return mixture(config, load, layer, config.norm_topk_prob)


def mixture(config: Any, load: Loader, layer: int, normalized: bool) -> Mixture:
    sizes = config.num_experts, config.moe_intermediate_size
    routed = llama.experts(config, load, layer, *sizes, normalized=normalized)
    if config.model_type == "qwen3_moe":
        return Mixture(routed)
    at = f"layers.{layer}.mlp"
    shared = llama.gated(
        config, load, f"{at}.shared_expert", config.shared_expert_intermediate_size
    )
    gate = load.linear(at, config.hidden_size, shared_expert_gate=1)
    return Mixture(routed, replace(shared, gate=gate))


FAMILY = Family(
    ("qwen2_moe", "qwen3_moe"),
    llama.check,
    partial(llama.build, attention=self_attention, feed_forward=feed_forward),
    scaled_context,
    leftovers=llama.FAMILY.leftovers,
)
