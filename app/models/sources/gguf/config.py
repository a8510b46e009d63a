"""A GGUF file's metadata as a transformers config. What it leaves out is llama.cpp's default."""

from typing import Any

import numpy as np
from gguf import dequantize
from transformers import AutoConfig

from ....errors import StartupError
from .file import GgufFile
from .tokenizer import Vocabulary

# Each with its model_type.
ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "gemma2", "smollm3", "olmoe")},
    **{"gemma3": "gemma3_text", "granite": "granite", "granitemoe": "granitemoeshared"},
    **{"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "glm4moe": "glm4_moe"},
    "mistral3": "ministral3",
}
_WITH_EXPERTS = {"llama": "mixtral", "granite": "granitemoeshared"}  # where they are optional
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_SIGMOID = 2  # GGUF's number for that router
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    k: k for k in ("top_k", "top_p", "min_p")
}
_YARN_KEYS = {"attn_factor": "attention_factor"} | {
    k: k for k in ("beta_fast", "beta_slow", "truncate")
}


class _Keys:
    """The keys that start with the architecture's name, without it."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file

    def __getitem__(self, key: str) -> Any:
        return self._file.require(f"{self._file.architecture}.{key}")

    def get(self, key: str, default: Any = None) -> Any:
        return self._file.metadata.get(f"{self._file.architecture}.{key}", default)


def config_of(file: GgufFile) -> Any:
    keys, architecture = _Keys(file), file.architecture
    _require_support(file, keys)
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    try:
        head_size = keys.get("attention.key_length", width // heads)
        values = {
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": _of_all_layers(keys["feed_forward_length"]),
            "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
            "num_attention_heads": heads,
            "num_key_value_heads": _of_all_layers(keys.get("attention.head_count_kv", heads)),
            "head_dim": head_size,
            "max_position_embeddings": keys["context_length"],
            "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "attention_bias": "blk.0.attn_output.bias" in file.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            **_rope(file, keys, head_size),
            **_particulars(architecture, keys, head_size),
        }
        model_type = ARCHITECTURES[architecture]
        if keys.get("expert_count"):
            model_type = _WITH_EXPERTS.get(architecture, model_type)
            values |= _experts(file, keys, model_type)
        elif model_type == "ministral3" and not keys.get("attention.temperature_scale"):
            model_type = "mistral"
        return AutoConfig.for_model(model_type, **values)
    except StartupError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise StartupError(f"cannot make a config from {file.path.name}: {reason}") from error


def _of_all_layers(size: Any) -> Any:
    """A size that a file may list for each layer, even where all have the same."""
    return size[0] if isinstance(size, list) and len(set(size)) == 1 else size


def generation_of(file: GgufFile) -> dict[str, Any]:
    """As a generation config: the end tokens, and the sampling that the file states."""
    vocabulary = Vocabulary.of(file)
    sampling = {
        name: round(value, 6)  # of its float32's noise
        for key, name in _SAMPLING.items()
        if (value := file.metadata.get(f"general.sampling.{key}", -1)) >= 0
    }
    if sampling.keys() - {"repetition_penalty"}:
        sampling["do_sample"] = sampling.get("temperature") != 0
    return {"eos_token_id": [vocabulary.ids[piece] for piece in vocabulary.ends()], **sampling}


def _require_support(file: GgufFile, keys: _Keys) -> None:
    name, kind = file.path.name, file.metadata.get("general.type", "model")
    if kind != "model":
        raise StartupError(f"{name} is of the type {kind!r}, and not a model")
    if file.architecture not in ARCHITECTURES:
        raise StartupError(
            f"{name} has the architecture {file.architecture!r}. In GGUF, those supported are "
            f"{', '.join(ARCHITECTURES)}; for others, serve the model's safetensors checkpoint"
        )
    for unsupported, what in (
        (np.any(keys.get("rope.dimension_sections")), "has positions for pictures"),
        (keys.get("expert_gating_func", _SIGMOID) != _SIGMOID, "sets expert_gating_func"),
        (keys.get("attention.causal") is False, "is an encoder"),
        (keys.get("rope.scaling.yarn_ext_factor", 1) != 1, "sets yarn_ext_factor"),
        (
            keys.get("rope.scaling.finetuned") is False and "granite" in file.architecture,
            "has no RoPE",
        ),
        ("token_embd.weight" not in file.tensors, "has no token_embd.weight"),
    ):
        if unsupported:
            raise StartupError(f"{name} {what}, which is not supported in GGUF")


def _rope(file: GgufFile, keys: _Keys, head_size: int) -> dict[str, Any]:
    context, kind = keys["context_length"], keys.get("rope.scaling.type", "linear")
    original = keys.get("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    values = {"rope_theta": keys.get("rope.freq_base", 10000.0)}
    turned = keys.get("rope.dimension_count", head_size)
    if turned != head_size or file.architecture == "glm4moe":  # whose config assumes a half
        values["partial_rotary_factor"] = turned / head_size
    always, short, long = (
        dequantize(stored.read(), stored.kind).tolist() if stored else None
        for stored in map(file.tensors.get, ROPE_TENSORS)
    )
    scaling: dict[str, Any]
    if always or long:  # Llama 3's scaling is stored as a divisor for each frequency, like LongRoPE
        original = context if always else original
        values["original_max_position_embeddings"] = original
        scaling = {"short_factor": always or short, "long_factor": always or long}
        scaling["attention_factor"] = keys.get("rope.scaling.attn_factor", 1.0)
        kind, factor = "longrope", context / original
    elif kind == "yarn":
        given = {ours: keys.get(f"rope.scaling.yarn_{own}") for own, ours in _YARN_KEYS.items()}
        scaling = {name: value for name, value in given.items() if value is not None}
        if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
            scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        if beta := keys.get("attention.temperature_scale"):
            scaling["llama_4_scaling_beta"] = beta
    elif kind == "none" or factor == 1:
        return values
    else:
        return values | {"rope_scaling": {"rope_type": kind, "factor": factor}}
    scaling |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    return values | {"rope_scaling": scaling}


def _experts(file: GgufFile, keys: _Keys, model_type: str) -> dict[str, Any]:
    """Some files omit the experts' widths, so those come from the tensors."""

    def inner(kind: str) -> int:
        widths = (each.shape[-1] for name, each in file.tensors.items() if f"down_{kind}.w" in name)
        return next(widths, 0)

    count, values = keys["expert_count"], {"num_experts_per_tok": keys["expert_used_count"]}
    if model_type in ("mixtral", "granitemoeshared"):
        return values | {"num_local_experts": count, "shared_intermediate_size": inner("shexp")}
    if model_type == "olmoe":
        return values | {"num_experts": count}
    values["moe_intermediate_size"] = inner("exps")
    if model_type in ("qwen2_moe", "qwen3_moe"):
        return values | {
            "num_experts": count,
            "norm_topk_prob": model_type == "qwen3_moe",
            "shared_expert_intermediate_size": inner("shexp"),
            "qkv_bias": "blk.0.attn_q.bias" in file.tensors,
        }
    if model_type != "glm4_moe":
        raise StartupError(f"{file.path.name} has experts, which its architecture lacks")
    return values | {
        "n_routed_experts": count,
        "n_shared_experts": keys["expert_shared_count"],
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
    }


def _particulars(architecture: str, keys: _Keys, head_size: int) -> dict[str, Any]:
    window = keys.get("attention.sliding_window")
    if architecture in ("phi3", "mistral3"):
        return {"sliding_window": window or None}
    if architecture.startswith("granite"):
        return {
            "attention_multiplier": keys.get("attention.scale") or head_size**-0.5,
            "embedding_multiplier": keys.get("embedding_scale") or 1.0,
            "residual_multiplier": keys.get("residual_scale") or 1.0,
            "logits_scaling": keys["logit_scale"],
        }
    if architecture not in _LAYERS_OF_27B:
        return {}
    # The file has no attention scale, and only the largest Gemma's is not that of its heads.
    layers, second = keys["block_count"], architecture == "gemma2"
    if layers == _LAYERS_OF_27B[architecture]:
        head_size = keys["embedding_length"] // keys["attention.head_count"]
    window = window or (4096 if second else None)
    pattern = keys.get("attention.sliding_window_pattern", 2 if second else 6) if window else 1
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(layers)]
    values = {
        "query_pre_attn_scalar": head_size,
        "sliding_window": window or keys["context_length"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0 if second else None),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0 if second else None),
    }
    return (
        values if second else values | {"rope_local_base_freq": keys.get("rope.freq_base_swa", 1e4)}
    )
