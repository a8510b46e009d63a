"""Gemma 4: dense, with experts, or with an embedding for each layer and shared keys (the E models).

Of a checkpoint that also hears sound, the ears are left out.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedModelError
from ...kernels.interface import ActivationName, Attention, Experts, Norm, Router
from ..blocks import Block, LayerInputs, SandwichNorm, SelfAttention, Stack
from ..layers import Pass, Projection
from ..loader import Loader
from ..rotary import Rope
from ..transformer import Transformer
from ..vision.gemma import Gemma4Vision
from . import Family, gemma


@dataclass(frozen=True, slots=True)
class DenseAndExperts:
    """The block that adds a dense network and a mixture, each between norms of its own."""

    dense: SandwichNorm
    routing: Norm
    before: Norm
    experts: Experts
    after: Norm
    joined: Norm

    @property
    def branch(self) -> Any:
        return self.dense.branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        norm, dense = run.kernels.norm, self.dense
        first = norm(dense.branch(run, norm(x, dense.before)), dense.after)
        inputs, routed_by = norm(x, self.before), norm(x, self.routing)
        second = run.kernels.mix_experts(inputs, self.experts, run.batch, routed_by=routed_by)
        return norm(norm(second, self.after, residual=first), self.joined, residual=x)


@dataclass(frozen=True, slots=True)
class LayerInput:
    """The block that gates a layer's own embedding, and adds it."""

    gate: Projection
    out: Projection
    activation: ActivationName
    after: Norm
    columns: slice  # of `Pass.layer_inputs`
    branch = None

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        assert run.layer_inputs is not None
        own = run.layer_inputs[:, self.columns]
        gated = run.kernels.gate(own, self.gate(run, x), self.activation)
        return run.kernels.norm(self.out(run, gated), self.after, residual=x)


def check(config: Any) -> None:
    gemma.check(config)
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        raise UnsupportedModelError("it has no keys of its own, and only drafts for another model")


def _unit(config: Any, load: Loader, groups: int, size: int) -> Norm:
    return Norm(load.placed(torch.ones(groups, size)), config.rms_norm_eps)


def self_attention(config: Any, load: Loader, layer: int, rope: Rope) -> SelfAttention:
    at, width, bias = f"layers.{layer}.self_attn", config.hidden_size, config.attention_bias
    kind, size, heads = config.layer_types[layer], rope.rotary.head_size, config.num_attention_heads
    kv_heads = config.per_layer_config[layer].num_key_value_heads
    window = config.sliding_window if kind == gemma.LOCAL else 0
    # A shared layer reads the cache of the last layer of its kind that has one.
    with_keys = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    cache = max(other for other, each in enumerate(with_keys[: layer + 1]) if each == kind)
    counts = {"q": heads} | ({"k": kv_heads} if cache == layer else {})
    scales = [load.row(f"{at}.{name}_norm.weight", size).repeat(n, 1) for name, n in counts.items()]
    if cache == layer and (window or not config.attention_k_eq_v):
        counts["v"] = kv_heads
    if cache != layer:  # checkpoints and adapters may have these all the same
        load.leftovers += [f"{at}.[kv]_*"]
    # Even where a picture's vectors attend both ways, they do so only in the local layers.
    ahead = bool(load.tower and window and config.use_bidirectional_attention == "vision")
    return SelfAttention(
        load.linear(at, width, bias, **{f"{name}_proj": n * size for name, n in counts.items()}),
        load.linear(at, heads * size, bias, o_proj=width),
        Attention(heads, kv_heads, size, scale=1.0, window=window, looks_ahead=ahead),
        cache,
        rope.rotary,
        [Norm(torch.cat(scales), config.rms_norm_eps)],
        value_norm=_unit(config, load, kv_heads, size) if cache == layer else None,
    )


def layer_blocks(config: Any, load: Loader, layer: int, rope: Rope) -> list[Block]:
    at, width = f"layers.{layer}", config.hidden_size
    own_width = _layer_input_width(config)
    shares = layer >= config.num_hidden_layers - config.num_kv_shared_layers
    inner = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)

    def norm(name: str, gain: float = 1.0) -> Norm:
        return replace(load.rms_norm(f"{at}.{name}", width, config.rms_norm_eps), gain=gain)

    scalar = float(load.weights.take(f"{at}.layer_scalar", 1))  # of the whole layer's output
    attention = self_attention(config, load, layer, rope)
    first = SandwichNorm(norm("input_layernorm"), norm("post_attention_layernorm"), attention)
    dense = gemma.dense(config, load, layer, inner)
    last_norm = norm("post_feedforward_layernorm", 1.0 if own_width else scalar)
    sandwich = SandwichNorm(norm("pre_feedforward_layernorm"), last_norm, dense)
    blocks: list[Block] = [first, sandwich]
    if getattr(config, "enable_moe_block", False):
        count, gate = config.num_experts, f"{at}.mlp.gate"
        routing = Norm(load.row(f"{gate}.scale", width) * width**-0.5, config.rms_norm_eps)
        gains = load.weights.take(f"{gate}.per_expert_scale", count)
        router = Router(load.router(gate, count, width), config.top_k_experts)
        sizes = f"{at}.mlp.experts", router, config.moe_intermediate_size
        blocks[1] = DenseAndExperts(
            replace(sandwich, after=norm("post_feedforward_layernorm_1")),
            routing,
            norm("pre_feedforward_layernorm_2"),
            load.experts(*sizes, dense.activation, gains=gains),
            norm("post_feedforward_layernorm_2"),
            last_norm,
        )
    if own_width:
        gating = load.linear(at, width, per_layer_input_gate=own_width)
        out = load.linear(at, own_width, per_layer_projection=width)
        after = norm("post_per_layer_input_norm", scalar)
        columns = slice(layer * own_width, (layer + 1) * own_width)
        blocks.append(LayerInput(gating, out, dense.activation.name, after, columns))
    return blocks


def _layer_input_width(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0) or 0


def layer_inputs(config: Any, load: Loader) -> LayerInputs | None:
    if not (size := _layer_input_width(config)):
        return None
    layers, width = config.num_hidden_layers, config.hidden_size
    shape = config.vocab_size_per_layer_input, layers * size
    # The projection should first be divided by sqrt(width), which a norm undoes but for epsilon.
    norm = load.rms_norm("per_layer_projection_norm", size, config.rms_norm_eps * width)
    return LayerInputs(
        load.embedding("embed_tokens_per_layer.weight", shape, scale=size**0.5),
        load.linear("", width, per_layer_model_projection=layers * size),
        replace(norm, scale=norm.scale.repeat(layers, 1), gain=0.5**0.5),
        config.pad_token_id or 0,
    )


def build(config: Any, load: Loader, context: int) -> Transformer:
    sizes = {kind: gemma.head_size(config, kind) for kind in set(config.layer_types)}
    ropes = {
        kind: Rope(gemma.rope_config(config, kind), size, context, load.kernels.device)
        for kind, size in sizes.items()
    }
    blocks = [
        block
        for layer, kind in enumerate(config.layer_types)
        for block in layer_blocks(config, load, layer, ropes[kind])
    ]
    embedding, head = gemma.ends(config, load)
    last_norm = load.rms_norm("norm", config.hidden_size, config.rms_norm_eps)
    stack = Stack(embedding, blocks, None, last_norm, layer_inputs(config, load))
    return Transformer(load.kernels, stack, head)


FAMILY = Family(
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    check,
    build,
    gemma.positions,
    vision=Gemma4Vision,
    float16_overflows=True,
    prefixes=("language_model.", "model."),
    renames={
        r"(\d)\.router(\.proj)?": r"\1.mlp.gate",
        r"(\d)\.experts": r"\1.mlp.experts",
    },
    leftovers=("vision_*", "audio_*", "embed_vision.*", "embed_audio.*"),
)
