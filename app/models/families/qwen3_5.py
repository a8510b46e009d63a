"""Qwen3.5 and Qwen3-Next, dense or with experts: gated delta layers, and some gated attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...kernels.interface import Attention, Rotary
from ...kernels.low_bit import regrouped
from ...kernels.recurrent import Recurrence
from ..blocks import DeltaNet, FeedForward, Mixture, SelfAttention
from ..layers import Projection
from ..loader import Loader
from ..vision.qwen import QwenVision
from . import Family, llama, qwen_moe


def check(config: Any) -> None:
    llama.check(config)
    llama.require_recurrent_support(config, "linear_attention", "full_attention")


def gated_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    at, width, bias = f"layers.{layer}.self_attn", config.hidden_size, config.attention_bias
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, rotary.head_size
    widths = {"q_proj": 2 * heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
    # Each head's query is stored before its gate. All the gates go first.
    orders = {"q_proj": regrouped(heads, size, size).roll(heads * size)}
    return SelfAttention(
        load.linear(at, width, bias, 1.0, orders, **widths),
        load.linear(at, heads * size, bias, o_proj=width),
        Attention(heads, kv_heads, size, scale=size**-0.5),
        layer,
        rotary,
        llama.head_norms(config, load, layer, offset=1),
        gated=True,
    )


def delta_net(config: Any, load: Loader, layer: int) -> DeltaNet:
    at, heads = f"layers.{layer}.linear_attn", config.linear_num_value_heads
    rule = Recurrence(
        heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        size := config.linear_value_head_dim,
        load.row(f"{at}.A_log", heads)[0].exp(),
        load.row(f"{at}.dt_bias", heads)[0],
    )
    norm = load.rms_norm(f"{at}.norm", size, config.rms_norm_eps)
    return DeltaNet(
        _inputs(load, at, config.hidden_size, rule),
        load.linear(at, heads * size, out_proj=config.hidden_size),
        load.convolution(f"{at}.conv1d", rule.width, config.linear_conv_kernel_dim, silu=True),
        rule,
        replace(norm, scale=norm.scale.repeat(heads, 1)),
    )


def _inputs(load: Loader, at: str, width: int, rule: Recurrence) -> Projection:
    """Qwen3-Next stores these in two layers, each grouped by key head."""
    heads, groups, values = rule.heads, rule.key_heads, rule.heads * rule.value_size
    widths = {"in_proj_qkv": rule.width, "in_proj_z": values}
    if f"{at}.in_proj_qkvz.weight" in load.weights:
        widths = {"in_proj_qkvz": rule.width + values}
    fused = f"{at}.in_proj_ba.weight" in load.weights
    widths |= {"in_proj_ba": 2 * heads} if fused else {"in_proj_b": heads, "in_proj_a": heads}
    orders = {
        "in_proj_qkvz": regrouped(groups, *[rule.key_size] * 2, *[values // groups] * 2),
        "in_proj_ba": regrouped(groups, *[heads // groups] * 2),
    }
    return load.linear(at, width, False, 1.0, orders, **widths)


def mixer(config: Any, load: Loader, layer: int, rotary: Rotary) -> DeltaNet | SelfAttention:
    if config.layer_types[layer] == "linear_attention":
        return delta_net(config, load, layer)
    return gated_attention(config, load, layer, rotary)


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    if config.model_type == "qwen3_5_text":
        return llama.dense(config, load, layer)
    if config.model_type == "qwen3_next":
        return qwen_moe.feed_forward(config, load, layer)
    return qwen_moe.mixture(config, load, layer, normalized=True)


FAMILY = Family(
    ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
    check,
    partial(llama.build, attention=mixer, feed_forward=feed_forward, norm_offset=1, grids=True),
    llama.FAMILY.positions,
    vision=QwenVision,
    prefixes=("language_model.", "model."),
    leftovers=("visual.*", "vision_tower.*", "mtp.*"),
)
