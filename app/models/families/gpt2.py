"""GPT-2."""

from dataclasses import replace
from typing import Any

from ...errors import UnsupportedModelError
from ...kernels.interface import Activation, Attention, Norm
from ..blocks import Block, FeedForward, PreNorm, SelfAttention, Stack
from ..loader import Loader, activation_named
from ..transformer import Transformer
from . import Family


def check(config: Any) -> None:
    activation_named(config.activation_function)
    if getattr(config, "add_cross_attention", False):
        raise UnsupportedModelError("GPT-2 with cross-attention is not implemented")


def build(config: Any, load: Loader, context: int) -> Transformer:
    width, heads = config.n_embd, config.n_head
    inner, size = config.n_inner or 4 * width, width // heads

    def norm(name: str) -> Norm:
        return load.layer_norm(name, width, config.layer_norm_epsilon)

    blocks: list[Block] = []
    for layer in range(config.n_layer):
        at, scale = f"h.{layer}", size**-0.5 if config.scale_attn_weights else 1.0
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = SelfAttention(
            load.transposed_linear(f"{at}.attn.c_attn", width, 3 * width),
            load.transposed_linear(f"{at}.attn.c_proj", width, width),
            Attention(heads, heads, size, scale),
            layer,
        )
        feed_forward = FeedForward(
            load.transposed_linear(f"{at}.mlp.c_fc", width, inner),
            load.transposed_linear(f"{at}.mlp.c_proj", inner, width),
            Activation(activation_named(config.activation_function), gated=False),
        )
        blocks += [
            PreNorm(norm(f"{at}.ln_1"), attention),
            PreNorm(norm(f"{at}.ln_2"), feed_forward),
        ]
    # A few dimensions of the last hidden state are hundreds of times the rest, and would magnify
    # the rounding of their weights. The norm's scale tells which. Powers of two divide exactly.
    sizes = load.weights.take("ln_f.weight", width).float().abs()
    gains = (sizes / sizes.median().clamp(min=1e-6)).clamp(1, 64).log2().round().exp2()
    shape, tied = (config.vocab_size, width), config.tie_word_embeddings
    embedding, head = load.ends("wte", shape, tied, gains=gains)
    embedding = replace(embedding, positions=load.table("wpe.weight", config.n_positions, width))
    return Transformer(load.kernels, Stack(embedding, blocks, last_norm=norm("ln_f")), head)


FAMILY = Family(
    ("gpt2",),
    check,
    build,
    prefixes=("transformer.",),
    leftovers=("h.*.attn.bias", "h.*.attn.masked_bias", "multiple_choice_head.*"),
)
