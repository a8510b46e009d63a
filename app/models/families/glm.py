"""GLM-4 MoE, which is GLM-4.5 and later: dense layers first, then experts behind sigmoids."""

from functools import partial
from typing import Any

from ...kernels.interface import Rotary
from ..blocks import FeedForward, Mixture, SelfAttention
from ..loader import Loader
from ..rotary import scaled_context
from . import Family, llama


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    norms = llama.head_norms(config, load, layer) if config.use_qk_norm else ()
    return llama.attention_layer(config, load, layer, rotary, config.attention_bias, norms=norms)


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    if layer < config.first_k_dense_replace:
        return llama.dense(config, load, layer)
    at, count, inner = f"layers.{layer}.mlp", config.n_routed_experts, config.moe_intermediate_size
    routed = llama.experts(
        config,
        load,
        layer,
        count,
        inner,
        normalized=config.norm_topk_prob,
        sigmoid=True,
        bias=load.row(f"{at}.gate.e_score_correction_bias", count)[0],
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    if not (shared := inner * config.n_shared_experts):
        return Mixture(routed)
    return Mixture(routed, llama.gated(config, load, f"{at}.shared_experts", shared))


FAMILY = Family(
    ("glm4_moe",),
    llama.check,
    partial(llama.build, attention=self_attention, feed_forward=feed_forward),
    scaled_context,
    leftovers=("layers.{config.num_hidden_layers}.*",),  # which predicts a second token
)
