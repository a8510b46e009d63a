"""A GGUF file's rotary positions, as fields of a transformers config."""

from typing import Any

from gguf import dequantize

from .keys import Keys

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_PARTIAL = ("glm4moe", "qwen35", "qwen35moe", "qwen3next")  # whose configs assume a part of a head
_YARN_KEYS = {"attn_factor": "attention_factor"} | {
    k: k for k in ("beta_fast", "beta_slow", "truncate")
}
_STILL = 1e20  # a frequency that is divided by more than this stands for 0


def rope_fields(keys: Keys) -> dict[str, Any]:
    always, short, long = (
        dequantize(stored.read(), stored.kind).tolist() if stored else None
        for stored in map(keys.file.tensors.get, ROPE_TENSORS)
    )
    context, kind = keys["context_length"], keys.get("rope.scaling.type", "linear")
    original = keys.get("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    values = {"rope_theta": keys.get("rope.freq_base", 10000.0)}
    if keys.architecture == "gemma4":
        return {"rope_parameters": _by_layer_type(keys, values["rope_theta"], always, factor)}
    turned = keys.get("rope.dimension_count", keys.head_size)
    if turned != keys.head_size or keys.architecture in _PARTIAL:
        values["partial_rotary_factor"] = turned / keys.head_size
    scaling: dict[str, Any]
    if always or long:  # Llama 3's scaling is stored as a divisor for each frequency, like LongRoPE
        original = context if always else original
        values["original_max_position_embeddings"] = original
        scaling = {"short_factor": always or short, "long_factor": always or long}
        scaling["attention_factor"] = keys.get("rope.scaling.attn_factor", 1.0)
        kind, factor = "longrope", context / original
    elif kind == "yarn":
        scaling = _yarn(keys)
    elif kind == "none" or factor == 1:
        if keys.architecture != "gpt-oss":
            return values
        return values | {"rope_scaling": {"rope_type": "default"}}  # its config assumes YaRN
    else:
        return values | {"rope_scaling": {"rope_type": kind, "factor": factor}}
    scaling |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    return values | {"rope_scaling": scaling}


def _yarn(keys: Keys) -> dict[str, Any]:
    given = {ours: keys.get(f"rope.scaling.yarn_{own}") for own, ours in _YARN_KEYS.items()}
    scaling = {name: value for name, value in given.items() if value is not None}
    if keys.architecture == "gpt-oss":  # as it was trained, which only the newer files say
        scaling.setdefault("truncate", False)
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta := keys.get("attention.temperature_scale"):
        scaling["llama_4_scaling_beta"] = beta
    return scaling


def _by_layer_type(
    keys: Keys, theta: float, divisors: list[float] | None, factor: float
) -> dict[str, Any]:
    """Gemma 4's full layers turn only their fastest pairs. The others have huge divisors."""
    size, turned = keys["attention.key_length_swa"], (divisors or []).count(1)
    is_whole = keys.get("rope.dimension_count_swa", size) == size
    if not (divisors and is_whole and factor == 1 and all(d > _STILL for d in divisors[turned:])):
        raise ValueError("its RoPE is not Gemma 4's")
    full = {"rope_theta": theta, "partial_rotary_factor": turned / len(divisors)}
    sliding = {"rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
    return {
        "full_attention": {"rope_type": "proportional", **full},
        "sliding_attention": {"rope_type": "default", **sliding},
    }
