"""Granite, dense or with experts: Llama with four multipliers. Granite 4 has Mamba-2 layers too."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...errors import UnsupportedModelError
from ...kernels.interface import Rotary
from ...kernels.recurrent import Recurrence
from ..blocks import FeedForward, Mamba, Mixture, SelfAttention
from ..loader import Loader
from ..rotary import scaled_context
from ..transformer import Transformer
from . import Family, llama

_HYBRID, _MAMBA = "granitemoehybrid", ("mamba", "linear_attention")


def check(config: Any) -> None:
    llama.check(config)
    if config.model_type == _HYBRID:
        llama.require_recurrent_support(config, *_MAMBA, "attention", "full_attention")
        if tuple(getattr(config, "time_step_limit", None) or (0, math.inf)) != (0, math.inf):
            raise UnsupportedModelError("a time_step_limit is not implemented")


def mamba(config: Any, load: Loader, layer: int) -> Mamba:
    at, width, bias = f"layers.{layer}.mamba", config.hidden_size, config.mamba_proj_bias
    heads, groups, size = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head
    logs, biases, skips = (load.row(f"{at}.{name}", heads)[0] for name in ("A_log", "dt_bias", "D"))
    rule = Recurrence(heads, groups, config.mamba_d_state, size, logs.exp(), biases, skips)
    norm = load.rms_norm(f"{at}.norm", heads * size, config.rms_norm_eps)
    taps = config.mamba_d_conv
    return Mamba(
        load.linear(at, width, bias, in_proj=heads * size + rule.width + heads),
        load.linear(at, heads * size, bias, config.residual_multiplier, out_proj=width),
        load.convolution(f"{at}.conv1d", rule.width, taps, config.mamba_conv_bias, silu=True),
        rule,
        replace(norm, scale=norm.scale.view(groups, -1)),
    )


def mixer(config: Any, load: Loader, layer: int, rotary: Rotary) -> Mamba | SelfAttention:
    hybrid = config.model_type == _HYBRID
    if hybrid and config.layer_types[layer] in _MAMBA:
        return mamba(config, load, layer)
    bias, gain = config.attention_bias, config.residual_multiplier
    branch = llama.attention_layer(config, load, layer, rotary, bias, bias, gain=gain)
    if hybrid and config.position_embedding_type != "rope":
        branch = replace(branch, rotary=None)
    return replace(branch, attention=replace(branch.attention, scale=config.attention_multiplier))


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    at, inner, gain = f"layers.{layer}.mlp", config.intermediate_size, config.residual_multiplier
    if config.model_type == "granite":
        return llama.gated(config, load, at, inner, config.mlp_bias, gain)
    size, count = getattr(config, "shared_intermediate_size", 0), config.num_local_experts
    shared = llama.gated(config, load, f"{at}.shared_expert", size, gain=gain) if size else None
    if shared and not count:
        return shared
    return Mixture(llama.experts(config, load, layer, count, inner, scale=gain), shared)


def build(config: Any, load: Loader, context: int) -> Transformer:
    stack, head, rope = llama.parts(config, load, context, mixer, feed_forward)
    embedding = replace(stack.embedding, input_scale=config.embedding_multiplier)
    head = replace(head, divisors=torch.tensor(float(config.logits_scaling)))
    return Transformer(load.kernels, replace(stack, embedding=embedding), head, rope=rope)


FAMILY = Family(
    ("granite", "granitemoe", "granitemoeshared", _HYBRID),
    check,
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
