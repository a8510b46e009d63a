"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import UnsupportedModelError
from ...kernels.interface import SWIGLU_SLOPE, Activation, Rotary, Router
from ...kernels.low_bit import regrouped, reordered
from ...kernels.matrices import Matrix
from ..blocks import Mixture, SelfAttention
from ..loader import Loader
from ..rotary import rope_scaling
from . import Family, llama


def check(config: Any) -> None:
    rope_scaling(config)
    if getattr(config, "swiglu_alpha", SWIGLU_SLOPE) != SWIGLU_SLOPE:
        raise UnsupportedModelError(f"only a swiglu_alpha of {SWIGLU_SLOPE} is implemented")


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    window = config.sliding_window if config.layer_types[layer] == "sliding_attention" else 0
    bias = config.attention_bias
    branch = llama.attention_layer(config, load, layer, rotary, bias, bias, window)
    sinks = load.row(f"layers.{layer}.self_attn.sinks", config.num_attention_heads)[0]
    return replace(branch, attention=replace(branch.attention, sinks=sinks))


def mixture(config: Any, load: Loader, layer: int) -> Mixture:
    at, weights = f"layers.{layer}.mlp.experts", load.weights
    count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    logits = load.router(f"layers.{layer}.mlp.gate", count, width, bias=True)
    router = Router(logits, config.num_experts_per_tok)
    activation = Activation("clamped_swiglu", True, getattr(config, "swiglu_limit", 7.0))
    if f"{at}.gate_up_proj.weight" not in weights:  # as in GGUF
        return Mixture(load.experts(at, router, inner, activation, bias=True))

    def each(name: str, outputs: int, inputs: int) -> list[Matrix]:
        if weights.is_packed(name := f"{at}.{name}.weight"):
            return load.each_expert(name, count, outputs, inputs)
        return [matrix.T for matrix in weights.take(name, count, inputs, outputs)]

    # The gate's outputs and the other's alternate.
    order = regrouped(inner, 1, 1)
    up = [reordered(matrix, order) for matrix in each("gate_up_proj", 2 * inner, width)]
    up_biases = weights.take(f"{at}.gate_up_proj.bias", count, 2 * inner)[:, order]
    down = each("down_proj", width, inner), weights.take(f"{at}.down_proj.bias", count, width)
    return Mixture(load.packed_experts(at, router, [(up, up_biases)], down, activation))


FAMILY = Family(
    ("gpt_oss",),
    check,
    partial(llama.build, attention=self_attention, feed_forward=mixture),
    llama.FAMILY.positions,
    float16_overflows=True,
    renames={r"mlp\.router": "mlp.gate", "_proj_bias$": "_proj.bias"},
)
