"""LFM2, dense or with experts: gated short convolutions, and some attention."""

from copy import copy
from typing import Any

from ...kernels.interface import Rotary
from ..blocks import FeedForward, Mixture, SelfAttention, ShortConvolution
from ..loader import Loader, require_model_type
from ..transformer import Transformer
from . import Family, llama

_TEXT_TYPES = ("lfm2", "lfm2_moe")


def _with_llamas_names(config: Any) -> Any:
    named = copy(config)
    named.hidden_act, named.rms_norm_eps = "silu", config.norm_eps
    return named


def check(config: Any) -> None:
    require_model_type(config, _TEXT_TYPES)
    llama.check(config := _with_llamas_names(config))
    llama.require_recurrent_support(config, "conv", "full_attention")


def mixer(
    config: Any, load: Loader, layer: int, rotary: Rotary
) -> ShortConvolution | SelfAttention:
    if config.layer_types[layer] != "conv":
        norms = llama.head_norms(config, load, layer)
        return llama.attention_layer(config, load, layer, rotary, norms=norms)
    at, width, bias = f"layers.{layer}.conv", config.hidden_size, config.conv_bias
    return ShortConvolution(
        load.linear(at, width, bias, in_proj=3 * width),
        load.linear(at, width, bias, out_proj=width),
        load.convolution(f"{at}.conv", width, config.conv_L_cache, bias),
    )


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    at = f"layers.{layer}.mlp"
    if config.model_type == "lfm2" or layer < config.num_dense_layers:
        return llama.gated(config, load, at, _inner_width(config))
    count, bias = config.num_experts, None
    if config.use_expert_bias:
        bias = load.row(f"{at}.gate.e_score_correction_bias", count)[0]
    routing = {"normalized": config.norm_topk_prob, "scale": config.routed_scaling_factor}
    sizes = count, config.moe_intermediate_size
    return Mixture(llama.experts(config, load, layer, *sizes, sigmoid=True, bias=bias, **routing))


def _inner_width(config: Any) -> int:
    width: int = config.intermediate_size
    if not getattr(config, "block_auto_adjust_ff_dim", False):
        return width
    width = 2 * width // 3
    if config.block_ffn_dim_multiplier is not None:
        width = int(config.block_ffn_dim_multiplier * width)
        width += -width % config.block_multiple_of
    return width


def build(config: Any, load: Loader, context: int) -> Transformer:
    return llama.build(_with_llamas_names(config), load, context, mixer, feed_forward)


FAMILY = Family(
    (*_TEXT_TYPES, "lfm2_vl"),
    check,
    build,
    llama.FAMILY.positions,
    prefixes=("language_model.", "model."),
    renames={
        "operator_norm": "input_layernorm",
        r"\.ffn_norm": ".post_attention_layernorm",
        "^embedding_norm": "norm",
        r"self_attn\.out_proj": "self_attn.o_proj",
        r"\.([qk])_layernorm": r".\1_norm",
        r"\.feed_forward": ".mlp",
        "expert_bias": "gate.e_score_correction_bias",
        r"\.w1\b": ".gate_proj",
        r"\.w2\b": ".down_proj",
        r"\.w3\b": ".up_proj",
    },
    leftovers=("vision_tower.*", "multi_modal_projector.*"),
)
