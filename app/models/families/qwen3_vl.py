"""Qwen3-VL, dense or with experts: a Qwen3 whose first layers each add more of a picture."""

from dataclasses import replace
from typing import Any

from ...kernels.interface import Rotary
from ..blocks import AddedInput, FeedForward, Mixture, SelfAttention
from ..loader import Loader
from ..transformer import Transformer
from ..vision.qwen import QwenVision
from . import Family, llama, qwen_moe


def self_attention(config: Any, load: Loader, layer: int, rotary: Rotary) -> SelfAttention:
    bias, norms = config.attention_bias, llama.head_norms(config, load, layer)
    return llama.attention_layer(config, load, layer, rotary, bias, bias, norms=norms)


def feed_forward(config: Any, load: Loader, layer: int) -> FeedForward | Mixture:
    if not qwen_moe.has_experts(config, layer):
        return llama.dense(config, load, layer)
    count, inner, width = config.num_experts, config.moe_intermediate_size, config.hidden_size
    # The published experts are stored as [inputs, outputs], and those saved since the other way.
    for name, shape in (("gate_up_proj", [2 * inner, width]), ("down_proj", [width, inner])):
        stored = f"layers.{layer}.mlp.experts.{name}.weight"
        if stored in load.weights and load.weights.shape(stored) != [count, *shape]:
            load.weights.transpose(stored)
    return Mixture(llama.experts(config, load, layer, count, inner))


def build(config: Any, load: Loader, context: int) -> Transformer:
    stack, head, rope = llama.parts(config, load, context, self_attention, feed_forward, grids=True)
    added, width = len(load.tower.deepstack_visual_indexes) if load.tower else 0, config.hidden_size
    blocks = [*stack.blocks]
    for layer in reversed(range(min(added, config.num_hidden_layers))):
        blocks.insert(2 * layer + 2, AddedInput(slice(layer * width, (layer + 1) * width)))
    stack = replace(stack, blocks=blocks, added_inputs=added * width)
    return Transformer(load.kernels, stack, head, rope=rope)


FAMILY = Family(
    ("qwen3_vl", "qwen3_vl_moe"),
    llama.check,
    build,
    llama.FAMILY.positions,
    vision=QwenVision,
    prefixes=("language_model.", "model."),
    leftovers=("visual.*",),
)
