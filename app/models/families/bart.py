"""BART, mBART, Marian, M2M100 (NLLB) and Pegasus: one network, which differs by config."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedModelError
from ...kernels.interface import Activation, Attention, Norm
from ..blocks import (
    Block,
    Branch,
    CrossAttention,
    FeedForward,
    PostNorm,
    PreNorm,
    SelfAttention,
    Stack,
)
from ..layers import Embedding
from ..loader import Loader, activation_named
from ..transformer import Transformer
from . import Family

_LEARNED_POSITIONS = ("bart", "mbart")
_NORM_BEFORE = ("mbart", "m2m_100", "pegasus")
_TIED = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def check(config: Any) -> None:
    activation_named(config.activation_function)
    if config.encoder_attention_heads != config.decoder_attention_heads:
        raise UnsupportedModelError("unequal encoder and decoder head counts are not implemented")
    if not getattr(config, "share_encoder_decoder_embeddings", True):
        raise UnsupportedModelError("separate source and target vocabularies are not implemented")


def build(config: Any, load: Loader, context: int) -> Transformer:
    weights, shape = load.weights, (config.vocab_size, config.d_model)
    names = {
        side: weights.first(f"{side}.embed_tokens.weight", *_TIED, "lm_head.weight")
        for side in ("encoder", "decoder")
    }
    scale = config.d_model**0.5 if config.scale_embedding else 1
    tables = {name: load.embedding(name, shape, scale) for name in set(names.values())}
    head = weights.first("lm_head.weight", *(_TIED if config.tie_word_embeddings else ()))
    bias = None
    if "final_logits_bias" in weights:
        bias = weights.take("final_logits_bias", 1, config.vocab_size)[0]
    return Transformer(
        load.kernels,
        _stack(config, load, "decoder", tables[names["decoder"]]),
        load.head(head, shape, bias),
        _stack(config, load, "encoder", tables[names["encoder"]]),
    )


def _norm(load: Loader, name: str, width: int) -> Norm:
    # Some checkpoints were trained with RMSNorm throughout, and only their weights' names say so.
    if f"{name}.scale" in load.weights:
        return Norm(load.row(f"{name}.scale", width), 1e-6)
    return load.layer_norm(name, width, 1e-5)


def _positions(config: Any, load: Loader, side: str) -> Tensor:
    count, width = config.max_position_embeddings, config.d_model
    if config.model_type in _LEARNED_POSITIONS:
        return load.table(f"{side}.embed_positions.weight", count + 2, width)[2:]
    half = width // 2
    first, steps = (
        (config.pad_token_id + 1, half - 1) if config.model_type == "m2m_100" else (0, half)
    )
    frequencies = 10000.0 ** -(torch.arange(half, dtype=torch.float64) / steps)
    angles = torch.outer(torch.arange(first, first + count, dtype=torch.float64), frequencies)
    return load.placed(torch.cat([angles.sin(), angles.cos()], dim=1))


def _stack(config: Any, load: Loader, side: str, embedding: Embedding) -> Stack:
    width, heads, decoding = config.d_model, config.decoder_attention_heads, side == "decoder"
    inner = getattr(config, f"{side}_ffn_dim")
    attention = Attention(heads, heads, width // heads, (width // heads) ** -0.5, causal=decoding)
    activation = Activation(activation_named(config.activation_function), gated=False)
    kind = PreNorm if config.model_type in _NORM_BEFORE else PostNorm
    blocks: list[Block] = []
    for layer in range(getattr(config, f"{side}_layers")):
        block = f"{side}.layers.{layer}"
        at = f"{block}.self_attn"
        parts: dict[str, Branch] = {}
        parts["self_attn"] = SelfAttention(
            load.linear(at, width, bias=True, q_proj=width, k_proj=width, v_proj=width),
            load.linear(at, width, bias=True, out_proj=width),
            attention,
            cache=layer if decoding else 0,
        )
        if decoding:
            at = f"{block}.encoder_attn"
            parts["encoder_attn"] = CrossAttention(
                load.linear(at, width, bias=True, q_proj=width),
                load.linear(at, width, bias=True, k_proj=width, v_proj=width),
                load.linear(at, width, bias=True, out_proj=width),
                replace(attention, causal=False, cross=True),
                cache=layer,
            )
        parts["final"] = FeedForward(
            load.linear(block, width, bias=True, fc1=inner),
            load.linear(block, inner, bias=True, fc2=width),
            activation,
        )
        blocks += [kind(_norm(load, f"{block}.{n}_layer_norm", width), p) for n, p in parts.items()]
    learned = config.model_type in _LEARNED_POSITIONS
    embedding = load.adapted(embedding, f"{side}.embed_tokens")
    return Stack(
        replace(embedding, positions=_positions(config, load, side)),
        blocks,
        first_norm=_norm(load, f"{side}.layernorm_embedding", width) if learned else None,
        last_norm=_norm(load, f"{side}.layer_norm", width) if kind is PreNorm else None,
    )


FAMILY = Family(
    ("bart", "mbart", "marian", "m2m_100", "pegasus"),
    check,
    build,
    encoder_decoder=True,
    leftovers=(*_TIED, "*coder.version", "*coder.embed_positions.weight*"),
)
