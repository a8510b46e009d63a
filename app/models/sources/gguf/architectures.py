"""GGUF's architectures, each with the fields of a transformers config that are its own.

What a file leaves out is llama.cpp's default. Some files omit their experts' widths, so those come
from the tensors.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .keys import Keys

Fields = dict[str, Any]

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


class Architecture(NamedTuple):
    model_type: str  # unless its fields name another
    fields: Callable[[Keys], Fields] = lambda _: {}


def _layer_types(kind: str, is_of_kind: Iterable[object]) -> Fields:
    return {"layer_types": [kind if each else "full_attention" for each in is_of_kind]}


def _all_but_each(keys: Keys, pattern: int | list[bool]) -> Iterable[object]:
    """A flag for each layer, from a list of them or from the period of the layers that lack it."""
    if isinstance(pattern, list):
        return pattern[: len(keys.layers)]
    return [(layer + 1) % pattern for layer in keys.layers]


def _recurrent_without_keys(keys: Keys, kind: str) -> Fields:
    return _layer_types(kind, [not heads for heads in keys.each("attention.head_count_kv")])


def _routing(keys: Keys, count: str) -> Fields:
    return {count: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def _llama(keys: Keys) -> Fields:
    if not keys.get("expert_count"):
        return {}
    return {"model_type": "mixtral", **_routing(keys, "num_local_experts")}


def _window(keys: Keys) -> Fields:
    return {"sliding_window": keys.get("attention.sliding_window") or None}


def _mistral3(keys: Keys) -> Fields:
    is_older = not keys.get("attention.temperature_scale")
    return _window(keys) | ({"model_type": "mistral"} if is_older else {})


def _granite(keys: Keys) -> Fields:
    fields = {
        "attention_multiplier": keys.get("attention.scale") or keys.head_size**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }
    if not keys.get("expert_count"):
        return fields
    shared = {"shared_intermediate_size": keys.inputs("ffn_down_shexp")}
    return (
        fields | shared | _routing(keys, "num_local_experts") | {"model_type": "granitemoeshared"}
    )


def _granite_hybrid(keys: Keys) -> Fields:
    dense = {"num_local_experts": 0, "shared_intermediate_size": keys.inputs("ffn_down")}
    return {
        **dense | _granite(keys),
        **_recurrent_without_keys(keys, "mamba"),
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else None,
        "mamba_expand": keys["ssm.inner_size"] // keys["embedding_length"],
        "mamba_n_heads": keys["ssm.time_step_rank"],
        "mamba_n_groups": keys["ssm.group_count"],
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
    }


def _qwen_moe(keys: Keys) -> Fields:
    return {
        **_routing(keys, "num_experts"),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "shared_expert_intermediate_size": keys.inputs("ffn_down_shexp"),
        "norm_topk_prob": keys.architecture != "qwen2moe",
        "qkv_bias": keys.has("attn_q.bias") or keys.has("attn_qkv.bias"),
    }


def _qwen35(keys: Keys) -> Fields:
    pattern = keys.get("attention.recurrent_layers", keys.get("full_attention_interval", 4))
    return {
        **_layer_types("linear_attention", _all_but_each(keys, pattern)),
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
    }


def _qwen35_moe(keys: Keys) -> Fields:
    return _qwen35(keys) | _qwen_moe(keys)


def _glm4_moe(keys: Keys) -> Fields:
    return {
        **_routing(keys, "n_routed_experts"),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "n_shared_experts": keys["expert_shared_count"],
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "attention_bias": keys.has("attn_q.bias") or keys.has("attn_qkv.bias"),
        "use_qk_norm": keys.has("attn_q_norm.weight"),
    }


def _lfm2(keys: Keys) -> Fields:
    return {
        **_recurrent_without_keys(keys, "conv"),
        "norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "conv_L_cache": keys["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,  # the file has the adjusted width
    }


def _lfm2_moe(keys: Keys) -> Fields:
    return {
        **_lfm2(keys) | _routing(keys, "num_experts"),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "num_dense_layers": keys.get("leading_dense_block_count", 0),
    }


def _gemma(keys: Keys) -> Fields:
    # The file has no attention scale, and only the largest Gemma's is not that of its heads.
    size, second = keys.head_size, keys.architecture == "gemma2"
    if len(keys.layers) == _LAYERS_OF_27B[keys.architecture]:
        size = keys["embedding_length"] // keys["attention.head_count"]
    window = keys.get("attention.sliding_window") or (4096 if second else None)
    pattern = keys.get("attention.sliding_window_pattern", 2 if second else 6) if window else 1
    return {
        **_layer_types("sliding_attention", _all_but_each(keys, pattern)),
        "query_pre_attn_scalar": size,
        "sliding_window": window or keys["context_length"],
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0 if second else None),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0 if second else None),
        **({} if second else {"rope_local_base_freq": keys.get("rope.freq_base_swa", 1e4)}),
    }


def _gemma4(keys: Keys) -> Fields:
    slides = list(_all_but_each(keys, keys["attention.sliding_window_pattern"]))
    if slides[-1]:  # which transformers would change
        raise ValueError("its last layer has a sliding window")
    kv_heads, inner = keys.each("attention.head_count_kv"), keys.each("feed_forward_length")
    with_values = keys.having("attn_v.weight") + keys.having("attn_qkv.weight")
    table = keys.file.tensors.get("per_layer_token_embd.weight")
    return {
        **_layer_types("sliding_attention", slides),
        "sliding_window": keys["attention.sliding_window"],
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys.head_size,
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": all(slides[layer] for layer in with_values),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "enable_moe_block": keys.has("ffn_gate_inp.weight"),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
    }


def _gpt_oss(keys: Keys) -> Fields:
    pattern = keys.get("attention.sliding_window_pattern", 2)
    return {
        **_layer_types("sliding_attention", _all_but_each(keys, pattern)),
        **_routing(keys, "num_local_experts"),
        "sliding_window": keys["attention.sliding_window"],
        "intermediate_size": keys.inputs("ffn_down_exps"),
        "swiglu_limit": 7.0,
    }


ARCHITECTURES = {
    "llama": Architecture("llama", _llama),
    "mistral3": Architecture("ministral3", _mistral3),
    "phi3": Architecture("phi3", _window),
    "smollm3": Architecture("smollm3"),
    "olmoe": Architecture("olmoe", lambda keys: _routing(keys, "num_experts")),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen_moe),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen_moe),
    "qwen3next": Architecture("qwen3_next", _qwen35_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe),
    "gemma2": Architecture("gemma2", _gemma),
    "gemma3": Architecture("gemma3_text", _gemma),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "granite": Architecture("granite", _granite),
    "granitemoe": Architecture("granite", _granite),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe),
}
