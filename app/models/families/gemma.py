"""Gemma 2 and Gemma 3."""

from dataclasses import replace
from typing import Any

from ...kernels.interface import Activation, Attention, Norm
from ..blocks import Block, FeedForward, SandwichNorm, SelfAttention, Stack
from ..layers import Embedding, Head
from ..loader import Loader, activation_named
from ..rotary import Rope, plain_rope_config, require_steady_rope, scaled_context
from ..transformer import Transformer
from ..vision.gemma import Gemma3Vision
from . import Family, is_bidirectional, llama

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def _layer_types(config: Any) -> list[str]:
    period = 2 if config.model_type == "gemma2" else getattr(config, "sliding_window_pattern", 6)
    return getattr(config, "layer_types", None) or [
        LOCAL if (layer + 1) % period else GLOBAL for layer in range(config.num_hidden_layers)
    ]


def head_size(config: Any, layer_type: str) -> int:
    by_layer = config.model_type.startswith("gemma4")
    size: int = (config.per_layer_config[layer_type] if by_layer else config).head_dim
    return size


def rope_config(config: Any, layer_type: str) -> Any:
    """A config with the one RoPE of these layers. From Gemma 3 on, local layers have their own."""
    if config.model_type == "gemma2":
        return config
    if by_type := getattr(config, "rope_parameters", None):
        parameters = by_type[layer_type]
    elif layer_type == LOCAL:
        parameters = {"rope_theta": config.rope_local_base_freq}
    else:
        parameters = {"rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    size = head_size(config, layer_type)
    return plain_rope_config(parameters, size, config.max_position_embeddings)


def check(config: Any) -> None:
    activation_named(config.hidden_activation)
    for layer_type in set(_layer_types(config)):
        require_steady_rope(rope_config(config, layer_type))


def positions(config: Any, wanted: int | None) -> int:
    return scaled_context(rope_config(config, GLOBAL), wanted)


def dense(config: Any, load: Loader, layer: int, inner: int) -> FeedForward:
    at, width = f"layers.{layer}.mlp", config.hidden_size
    return FeedForward(
        load.linear(at, width, gate_proj=inner, up_proj=inner),
        load.linear(at, inner, down_proj=width),
        Activation(activation_named(config.hidden_activation), gated=True),
    )


def ends(config: Any, load: Loader) -> tuple[Embedding, Head]:
    shape, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
    embedding, head = load.ends("embed_tokens", shape, tied, scale=config.hidden_size**0.5)
    return embedding, replace(head, softcap=config.final_logit_softcapping or 0.0)


def build(config: Any, load: Loader, context: int) -> Transformer:
    embedding, head = ends(config, load)
    return Transformer(load.kernels, _stack(config, load, context, embedding), head)


def encoder(config: Any, load: Loader, context: int) -> Stack:
    shape = (config.vocab_size, config.hidden_size)
    embedding = load.embedding("embed_tokens.weight", shape, scale=config.hidden_size**0.5)
    return _stack(config, load, context, embedding)


def _window(config: Any) -> int:
    """EmbeddingGemma's file has the width of both sides, which transformers changes as it reads."""
    stated: int = config.sliding_window or 0
    if not (stated and is_bidirectional(config)):
        return stated
    four = type(config)(sliding_window=4, use_bidirectional_attention=True).sliding_window
    return {2: stated + 1, 3: stated, 4: stated // 2 + 1}[four]  # it differs between versions


def _stack(config: Any, load: Loader, context: int, embedding: Embedding) -> Stack:
    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads, bias = (
        config.num_attention_heads,
        config.num_key_value_heads,
        config.attention_bias,
    )
    second, layer_types, window = (
        config.model_type == "gemma2",
        _layer_types(config),
        _window(config),
    )
    rotaries = {
        kind: Rope(rope_config(config, kind), size, context, load.kernels.device).rotary
        for kind in ([GLOBAL] if second else set(layer_types))
    }
    parts = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}

    def norm(name: str) -> Norm:
        return load.rms_norm(name, width, config.rms_norm_eps, offset=1)

    blocks: list[Block] = []
    for layer, kind in enumerate(layer_types):
        at = f"layers.{layer}"
        shape = Attention(
            heads,
            kv_heads,
            size,
            scale=config.query_pre_attn_scalar**-0.5,
            causal=not is_bidirectional(config),
            window=window if kind == LOCAL else 0,
            softcap=(config.attn_logit_softcapping or 0.0) if second else 0.0,
            looks_ahead=load.tower is not None,
        )
        attention = SelfAttention(
            load.linear(f"{at}.self_attn", width, bias, **parts),
            load.linear(f"{at}.self_attn", heads * size, bias, o_proj=width),
            shape,
            layer,
            rotaries[GLOBAL if second else kind],
            [] if second else llama.head_norms(config, load, layer, offset=1),
        )
        for before, branch, after in (
            ("input", attention, "post_attention"),
            ("pre_feedforward", dense(config, load, layer, inner), "post_feedforward"),
        ):
            norms = norm(f"{at}.{before}_layernorm"), norm(f"{at}.{after}_layernorm")
            blocks.append(SandwichNorm(*norms, branch))
    return Stack(embedding, blocks, last_norm=norm("norm"))


FAMILY = Family(
    ("gemma2", "gemma3", "gemma3_text"),
    check,
    build,
    positions,
    encoder=encoder,
    vision=Gemma3Vision,
    float16_overflows=True,
    prefixes=("language_model.", "model."),
    leftovers=("vision_tower.*", "multi_modal_projector.*", "*rotary_emb*inv_freq"),
)
