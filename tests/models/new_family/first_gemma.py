"""Gemma 1, as the one file that a new decoder family takes."""

from tokenmill.kernels.interface import Activation, Attention, Norm
from tokenmill.models.blocks import FeedForward, PreNorm, SelfAttention, Stack
from tokenmill.models.families import Family
from tokenmill.models.rotary import Rope, rope_scaling
from tokenmill.models.transformer import Transformer


def build(config, load, context):
    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    rope = Rope(config, size, context, load.kernels.device)

    def norm(name):
        return Norm(1 + load.row(f"{name}.weight", width), config.rms_norm_eps)

    blocks = []
    for layer in range(config.num_hidden_layers):
        at, pair = f"layers.{layer}", kv_heads * size
        attention = SelfAttention(
            load.linear(f"{at}.self_attn", width, q_proj=heads * size, k_proj=pair, v_proj=pair),
            load.linear(f"{at}.self_attn", heads * size, o_proj=width),
            Attention(heads, kv_heads, size, scale=size**-0.5),
            layer,
            rope.rotary,
        )
        feed_forward = FeedForward(
            load.linear(f"{at}.mlp", width, gate_proj=inner, up_proj=inner),
            load.linear(f"{at}.mlp", inner, down_proj=width),
            Activation("gelu_tanh", gated=True),
        )
        blocks.append(PreNorm(norm(f"{at}.input_layernorm"), attention))
        blocks.append(PreNorm(norm(f"{at}.post_attention_layernorm"), feed_forward))
    embedding, head = load.ends("embed_tokens", (config.vocab_size, width), True, width**0.5)
    stack = Stack(embedding, blocks, last_norm=norm("norm"))
    return Transformer(load.kernels, stack, head, rope=rope)


FAMILY = Family(("gemma",), rope_scaling, build)
