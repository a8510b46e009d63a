"""Granite, dense or with experts: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

import torch

from ...kernels.interface import Rotary
from ..blocks import FeedForward, Mixture, SelfAttention
from ..loader import Loader
from ..rotary import scaled_context
from ..transformer import Transformer
from . import Family, llama


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    bias, gain = config.attention_bias, config.residual_multiplier
    branch = llama.attention_layer(config, load, layer, rotary, bias, bias, gain=gain)
    return replace(branch, attention=replace(branch.attention, scale=config.attention_multiplier))


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    at, inner, gain = f"layers.{layer}.mlp", config.intermediate_size, config.residual_multiplier
    if config.model_type == "granite":
        return llama.gated(config, load, at, inner, config.mlp_bias, gain)
    routed = llama.experts(config, load, layer, config.num_local_experts, inner, scale=gain)
    if not (shared := getattr(config, "shared_intermediate_size", 0)):
        return Mixture(routed)
    return Mixture(routed, llama.gated(config, load, f"{at}.shared_expert", shared, gain=gain))


def build(config: Any, load: Loader, context: int) -> Transformer:
    stack, head, rope = llama.parts(config, load, context, self_attention, feed_forward)
    embedding = replace(stack.embedding, input_scale=config.embedding_multiplier)
    head = replace(head, divisors=torch.tensor(float(config.logits_scaling)))
    return Transformer(load.kernels, replace(stack, embedding=embedding), head, rope=rope)


FAMILY = Family(
    ("granite", "granitemoe", "granitemoeshared"),
    llama.check,
    build,
    scaled_context,
    renames={
        r"block_sparse_moe\.router(\.layer)?": "mlp.gate",
        r"block_sparse_moe(\.experts)?": "mlp.experts",
        "shared_mlp": "mlp.shared_expert",
        "input_linear": "gate_up_proj",
        "output_linear": "down_proj",
    },
)
