"""Llama, Mistral, Qwen2, Qwen3, Phi-3 and SmolLM3: one network, which differs by config.

Other families build the same stack around branches of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import StartupError, UnsupportedModelError
from ...kernels.interface import Activation, Attention, Experts, Norm, Rotary, Router
from ..blocks import Block, FeedForward, Mixer, Mixture, PreNorm, SelfAttention, Stack
from ..layers import Head
from ..loader import Loader, activation_named, head_size
from ..rotary import Rope, rope_scaling, scaled_context
from ..transformer import Transformer
from . import Family

# Each makes a layer's branch, from the config, the loader and the layer's number.
AttentionOf = Callable[[Any, Loader, int, Rotary], Mixer]
FeedForwardOf = Callable[[Any, Loader, int], FeedForward | Mixture]


def check(config: Any) -> None:
    activation_named(config.hidden_act)
    rope_scaling(config)


def require_recurrent_support(config: Any, *layer_types: str) -> None:
    """For a family with recurrent layers, whose convolutions we follow only with SiLU."""
    if unknown := set(config.layer_types) - set(layer_types):
        raise UnsupportedModelError(f"layers of the type {min(unknown)!r} are not implemented")
    if activation_named(config.hidden_act) != "silu":
        raise UnsupportedModelError(f"{config.hidden_act!r} after a convolution is not implemented")


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    family = config.model_type
    bias = family in ("llama", "qwen3", "smollm3") and config.attention_bias
    norms = head_norms(config, load, layer) if family == "qwen3" else ()
    branch = attention_layer(
        config, load, layer, rotary, bias or family == "qwen2", bias, _window(config, layer), norms
    )
    turned = family != "smollm3" or config.no_rope_layers[layer]  # in which 1 is a layer with RoPE
    return branch if turned else replace(branch, rotary=None)


def dense(config: Any, load: Loader, layer: int) -> FeedForward:
    bias = config.model_type in ("llama", "smollm3") and config.mlp_bias
    return gated(config, load, f"layers.{layer}.mlp", config.intermediate_size, bias)


def build(
    config: Any,
    load: Loader,
    context: int,
    attention: AttentionOf = self_attention,
    feed_forward: FeedForwardOf = dense,
    norm_offset: float = 0.0,
    grids: bool = False,
) -> Transformer:
    stack, head, rope = parts(config, load, context, attention, feed_forward, norm_offset, grids)
    return Transformer(load.kernels, stack, head, rope=rope)


def parts(
    config: Any,
    load: Loader,
    context: int,
    attention: AttentionOf,
    feed_forward: FeedForwardOf,
    norm_offset: float = 0.0,
    grids: bool = False,
) -> tuple[Stack, Head, Rope]:
    """`grids` says that a picture's rows and columns are its positions (M-RoPE)."""
    in_grids = 2 * load.kernels.step_tokens if grids and load.tower else 0
    rope = Rope(config, head_size(config), context, load.kernels.device, in_grids)
    blocks, last_norm = _blocks(config, load, rope, attention, feed_forward, norm_offset)
    shape = (config.vocab_size, config.hidden_size)
    embedding, head = load.ends("embed_tokens", shape, config.tie_word_embeddings)
    return Stack(embedding, blocks, last_norm=last_norm), head, rope


def encoder(config: Any, load: Loader, context: int) -> Stack:
    rope = Rope(config, head_size(config), context, load.kernels.device)
    if rope.varies:
        raise StartupError("a RoPE scaling that depends on a text's length is not implemented")
    blocks, last_norm = _blocks(config, load, rope, self_attention, dense)
    embedding = load.embedding("embed_tokens.weight", (config.vocab_size, config.hidden_size))
    return Stack(embedding, blocks, last_norm=last_norm)


def _blocks(
    config: Any,
    load: Loader,
    rope: Rope,
    attention: AttentionOf,
    feed_forward: FeedForwardOf,
    norm_offset: float = 0.0,
) -> tuple[list[Block], Norm]:
    """All the layers, and the norm after them."""

    def norm(name: str) -> Norm:
        return load.rms_norm(name, config.hidden_size, config.rms_norm_eps, norm_offset)

    blocks: list[Block] = []
    for layer in range(config.num_hidden_layers):
        at = f"layers.{layer}"
        blocks += [
            PreNorm(norm(f"{at}.input_layernorm"), attention(config, load, layer, rope.rotary)),
            PreNorm(norm(f"{at}.post_attention_layernorm"), feed_forward(config, load, layer)),
        ]
    return blocks, norm("norm")


def attention_layer(
    config: Any,
    load: Loader,
    layer: int,
    rotary: Rotary,
    qkv_bias: bool = False,
    out_bias: bool = False,
    window: int = 0,
    norms: Sequence[Norm] = (),
    gain: float = 1.0,  # of its output
) -> SelfAttention:
    at, width = f"layers.{layer}.self_attn", config.hidden_size
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, rotary.head_size
    widths = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
    if f"{at}.qkv_proj.weight" in load.weights:
        widths = {"qkv_proj": sum(widths.values())}
    return SelfAttention(
        load.linear(at, width, qkv_bias, **widths),
        load.linear(at, heads * size, out_bias, gain, o_proj=width),
        Attention(heads, kv_heads, size, scale=size**-0.5, window=window),
        layer,
        rotary,
        norms,
    )


def head_norms(config: Any, load: Loader, layer: int, offset: float = 0.0) -> list[Norm]:
    """One norm, over each query head and then each key head."""
    at, size = f"layers.{layer}.self_attn", head_size(config)
    query, key = (load.row(f"{at}.{name}_norm.weight", size) for name in "qk")
    scales = [query] * config.num_attention_heads + [key] * config.num_key_value_heads
    return [Norm(torch.cat(scales) + offset, config.rms_norm_eps)]


def gated(
    config: Any, load: Loader, at: str, inner: int, bias: bool = False, gain: float = 1.0
) -> FeedForward:
    width = config.hidden_size
    return FeedForward(
        load.linear(at, width, bias, **load.gate_and_up(at, inner)),
        load.linear(at, inner, bias, gain, down_proj=width),
        Activation(activation_named(config.hidden_act), gated=True),
    )


def experts(
    config: Any, load: Loader, layer: int, count: int, inner: int, **routing: Any
) -> Experts:
    """A layer's routed experts. `routing` has the settings of their `Router`."""
    at, chosen = f"layers.{layer}.mlp", config.num_experts_per_tok
    router = Router(load.router(f"{at}.gate", count, config.hidden_size), chosen, **routing)
    activation = Activation(activation_named(config.hidden_act), gated=True)
    return load.experts(f"{at}.experts", router, inner, activation)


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


FAMILY = Family(
    ("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3"),
    check,
    build,
    scaled_context,
    encoder=encoder,
    leftovers=("*rotary_emb.inv_freq",),
)
