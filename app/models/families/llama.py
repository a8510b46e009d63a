"""Llama, Mistral, Qwen2, Qwen3, Phi-3 and SmolLM3: one network, which differs by config."""

from typing import Any

import torch

from ...kernels.interface import Activation, Attention, Norm, Rotary
from ..blocks import Block, FeedForward, PreNorm, SelfAttention, Stack
from ..loader import Loader, activation_named, head_size
from ..rotary import Rope, rope_scaling, scaled_context
from ..transformer import Transformer
from . import Family


def check(config: Any) -> None:
    activation_named(config.hidden_act)
    rope_scaling(config)


def build(config: Any, load: Loader, context: int) -> Transformer:
    width, vocabulary = config.hidden_size, config.vocab_size
    rope = Rope(config, head_size(config), context, load.kernels.device)

    def norm(name: str) -> Norm:
        return Norm(load.row(f"{name}.weight", width), config.rms_norm_eps)

    blocks: list[Block] = []
    for layer in range(config.num_hidden_layers):
        at = f"layers.{layer}"
        blocks += [
            PreNorm(
                norm(f"{at}.input_layernorm"), self_attention(config, load, layer, rope.rotary)
            ),
            PreNorm(
                norm(f"{at}.post_attention_layernorm"), feed_forward(config, load, f"{at}.mlp")
            ),
        ]
    embedding, head = load.ends("embed_tokens", (vocabulary, width), config.tie_word_embeddings)
    stack = Stack(embedding, blocks, last_norm=norm("norm"))
    return Transformer(load.kernels, stack, head, rope=rope)


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    at, family = f"layers.{layer}.self_attn", config.model_type
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, rotary.head_size
    parts = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
    if family == "phi3":
        parts = {"qkv_proj": sum(parts.values())}
    head_norm = None
    if family == "qwen3":
        query, key = (load.row(f"{at}.{name}_norm.weight", size) for name in "qk")
        head_norm = Norm(torch.cat([query] * heads + [key] * kv_heads), config.rms_norm_eps)
    bias = family in ("llama", "qwen3", "smollm3") and config.attention_bias
    turned = family != "smollm3" or config.no_rope_layers[layer]  # in which 1 is a layer with RoPE
    return SelfAttention(
        load.linear(at, config.hidden_size, bias or family == "qwen2", **parts),
        load.linear(at, heads * size, bias, o_proj=config.hidden_size),
        Attention(heads, kv_heads, size, scale=size**-0.5, window=_window(config, layer)),
        layer,
        rotary if turned else None,
        head_norm,
    )


def _window(config: Any, layer: int) -> int:
    if config.model_type == "llama":
        return 0
    sliding = True
    if config.model_type.startswith("qwen"):
        kinds = getattr(config, "layer_types", None)
        sliding = (
            kinds[layer] == "sliding_attention" if kinds else layer >= config.max_window_layers
        )
        sliding = sliding and config.use_sliding_window
    elif config.model_type == "smollm3":
        sliding = config.layer_types[layer] == "sliding_attention"
    return (config.sliding_window or 0) if sliding else 0


def feed_forward(config: Any, load: Loader, at: str) -> FeedForward:
    width, inner = config.hidden_size, config.intermediate_size
    fused = config.model_type == "phi3"
    parts = {"gate_up_proj": 2 * inner} if fused else {"gate_proj": inner, "up_proj": inner}
    bias = config.model_type in ("llama", "smollm3") and config.mlp_bias
    return FeedForward(
        load.linear(at, width, bias, **parts),
        load.linear(at, inner, bias, down_proj=width),
        Activation(activation_named(config.hidden_act), gated=True),
    )


FAMILY = Family(
    ("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3"),
    check,
    build,
    scaled_context,
    leftovers=("*rotary_emb.inv_freq",),
)
