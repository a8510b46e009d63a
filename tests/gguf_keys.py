"""A transformers config as the keys that llama.cpp's converter writes for it."""

import gguf
import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenmill.models.loader import head_size


def describe(writer, config):
    last = config.per_layer_config[-1] if writer.arch == "gemma4" else config
    size = head_size(last)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    if writer.arch != "qwen35moe":
        writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(last.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.norm_eps if "lfm2" in writer.arch else config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    share = 1 if writer.arch == "gemma4" else rope.get("partial_rotary_factor", 1)
    writer.add_rope_dimension_count(int(size * share))
    if config.model_type.startswith(("gemma", "gpt_oss")):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    _scaling(writer, config, rope, size)
    _mixture(writer, config)
    if own := _OWN_KEYS.get(writer.arch):
        own(writer, config)


def _scaling(writer, config, rope, size):
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config, "cpu")[1])
        for length in ("short", "long"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))


def _mixture(writer, config):
    if count := getattr(config, "num_local_experts", getattr(config, "num_experts", 0)):
        writer.add_expert_count(count)
        chosen = "top_k_experts" if writer.arch == "gemma4" else "num_experts_per_tok"
        writer.add_expert_used_count(getattr(config, chosen))
    if inner := getattr(config, "moe_intermediate_size", 0):
        writer.add_expert_feed_forward_length(inner)
    for name in ("shared_intermediate_size", "shared_expert_intermediate_size"):
        if inner := getattr(config, name, 0):
            writer.add_expert_shared_feed_forward_length(inner)
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if config.model_type == "lfm2_moe":
        writer.add_leading_dense_block_count(config.num_dense_layers)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if config.model_type == "glm4_moe":
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_leading_dense_block_count(config.first_k_dense_replace)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(config.routed_scaling_factor)
        writer.add_expert_weights_norm(config.norm_topk_prob)
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)


def _by_layer(writer, key, sizes):
    del writer.kv_data[0][key := f"{writer.arch}.{key}"]
    writer.add_array(key, sizes)


def _no_heads_where_recurrent(writer, config):
    heads = [config.num_key_value_heads * (each == "full_attention") for each in config.layer_types]
    _by_layer(writer, "attention.head_count_kv", heads)


def _states(writer, kernel, size, groups, heads, head_size):
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_state_size(size)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * head_size)


def _qwen35(writer, config):
    keys = config.linear_key_head_dim, config.linear_num_key_heads
    values = config.linear_num_value_heads, config.linear_value_head_dim
    _states(writer, config.linear_conv_kernel_dim, *keys, *values)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    if writer.arch != "qwen3next":
        writer.add_rope_dimension_sections([1, 1, 0, 0])


def _granite_hybrid(writer, config):
    _no_heads_where_recurrent(writer, config)
    sizes = config.mamba_d_state, config.mamba_n_groups, config.mamba_n_heads, config.mamba_d_head
    _states(writer, config.mamba_d_conv, *sizes)
    writer.add_rope_scaling_finetuned(config.position_embedding_type == "rope")


def _lfm2(writer, config):
    _no_heads_where_recurrent(writer, config)
    writer.add_shortconv_l_cache(config.conv_L_cache)


def _gemma4(writer, config):
    layers, shared = [*config.per_layer_config], config.num_kv_shared_layers
    doubled = [0] * (len(layers) - shared) + [config.use_double_wide_mlp] * shared
    _by_layer(writer, "feed_forward_length", [config.intermediate_size << n for n in doubled])
    _by_layer(writer, "attention.head_count_kv", [each.num_key_value_heads for each in layers])
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_sliding_window_pattern([each == "sliding_attention" for each in config.layer_types])
    writer.add_key_length_swa(layers[0].head_dim)
    writer.add_value_length_swa(layers[0].head_dim)
    writer.add_rope_dimension_count_swa(layers[0].head_dim)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    frequencies, _ = ROPE_INIT_FUNCTIONS["proportional"](config, "cpu", layer_type="full_attention")
    writer.add_tensor("rope_freqs.weight", torch.where(frequencies > 0, 1, 1e30).numpy())


_OWN_KEYS = {"granitehybrid": _granite_hybrid, "gemma4": _gemma4, "lfm2": _lfm2, "lfm2moe": _lfm2}
_OWN_KEYS |= dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen35)
