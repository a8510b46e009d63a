"""Qwen3.5-0.8B's shape with random weights, in the form that llama.cpp's converter gives it."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.random_models import made_up_pieces

LAYERS, WIDTH, INNER, VOCABULARY = 24, 1024, 3584, 248320
INTERVAL, HEADS, KV_HEADS, HEAD_SIZE = 4, 8, 2, 256  # of the layers with attention
LINEAR_HEADS, LINEAR_SIZE, KERNEL = 16, 128, 4  # of the others, for keys and values alike

_LINEAR = LINEAR_HEADS * LINEAR_SIZE
_EVERY_LAYER = {
    "attn_norm": (WIDTH,),
    "post_attention_norm": (WIDTH,),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
_ATTENTION = {
    "attn_q": (2 * HEADS * HEAD_SIZE, WIDTH),  # with a gate for each head
    "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_q_norm": (HEAD_SIZE,),
    "attn_k_norm": (HEAD_SIZE,),
    "attn_output": (WIDTH, HEADS * HEAD_SIZE),
}
_RECURRENT = {
    "attn_qkv_gate": (4 * _LINEAR, WIDTH),
    "ssm_beta_alpha": (2 * LINEAR_HEADS, WIDTH),
    "ssm_conv1d": (3 * _LINEAR, KERNEL),
    "ssm_norm": (LINEAR_SIZE,),
    "ssm_out": (WIDTH, _LINEAR),
}


def random_hybrid() -> gguf.GGUFWriter:
    writer, random = gguf.GGUFWriter(None, "qwen35"), np.random.default_rng(0)
    _describe(writer)

    def drawn(*shape: int) -> NDArray[Any]:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        weights: NDArray[Any] = random.standard_normal(shape, np.float32) / shape[1] ** 0.5
        return weights.astype(np.float32 if shape[1] == KERNEL else np.float16)

    writer.add_tensor("token_embd.weight", drawn(VOCABULARY, WIDTH))
    writer.add_tensor("output_norm.weight", drawn(WIDTH))
    for layer in range(LAYERS):
        is_recurrent = (layer + 1) % INTERVAL
        for name, shape in (_EVERY_LAYER | (_RECURRENT if is_recurrent else _ATTENTION)).items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", drawn(*shape))
        if is_recurrent:  # its heads remember from about one token to about a thousand
            rates = np.geomspace(1e-3, 1, LINEAR_HEADS, dtype=np.float32)
            writer.add_tensor(f"blk.{layer}.ssm_a", -rates)
            writer.add_tensor(f"blk.{layer}.ssm_dt.bias", drawn(LINEAR_HEADS))
    return writer


def _describe(writer: gguf.GGUFWriter) -> None:
    writer.add_context_length(262144)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(INNER)
    writer.add_layer_norm_rms_eps(1e-6)

    writer.add_full_attention_interval(INTERVAL)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])

    writer.add_ssm_conv_kernel(KERNEL)
    writer.add_ssm_state_size(LINEAR_SIZE)
    writer.add_ssm_group_count(LINEAR_HEADS)
    writer.add_ssm_time_step_rank(LINEAR_HEADS)
    writer.add_ssm_inner_size(_LINEAR)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([*made_up_pieces(VOCABULARY - 1), "Ġw"])
    writer.add_token_merges(["Ġ w"])  # llama.cpp takes no empty list
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
