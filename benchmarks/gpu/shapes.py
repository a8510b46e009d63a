"""The shapes of published models, as configs."""

from typing import Any

from transformers import AutoConfig

_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_LINEAR, _SLIDING, _FULL = "linear_attention", "sliding_attention", "full_attention"
_FEW_WORDS = 32000


def _decoder(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    named = dict(zip(_SIZES, sizes, strict=True))
    return {"model_type": model_type, "max_position_embeddings": 32768} | named | others


# `layer_types` is the pattern that repeats. What is left out is the default of transformers.
SHAPES: dict[str, dict[str, Any]] = {
    "Mistral-7B": _decoder("mistral", 32, 4096, 14336, 32, 8, 128, 32000, sliding_window=None),
    "Qwen3-8B": _decoder("qwen3", 36, 4096, 12288, 32, 8, 128, 151936),
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936)
    | {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3.5-9B": _decoder("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320)
    | {"layer_types": [_LINEAR] * 3 + [_FULL]}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "Gemma-3-4B": _decoder("gemma3_text", 34, 2560, 10240, 8, 4, 256, 262208)
    | {"layer_types": [_SLIDING] * 5 + [_FULL], "sliding_window": 1024},
    "Gemma-4-31B": _decoder("gemma4_text", 60, 5376, 21504, 32, 16, 256, 262144)
    | {"layer_types": [_SLIDING] * 5 + [_FULL], "sliding_window": 1024, "global_head_dim": 512}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0},
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, num_local_experts=32)
    | {"layer_types": [_SLIDING, _FULL], "sliding_window": 128, "max_position_embeddings": 131072},
    "T5-large": {"model_type": "t5", "num_layers": 24, "decoder_start_token_id": 0}
    | {"d_model": 1024, "d_ff": 4096, "num_heads": 16},
    "BART-large": {"model_type": "bart", "encoder_layers": 12, "decoder_layers": 12}
    | {"d_model": 1024},
    "BERT-base": {"model_type": "bert", "num_hidden_layers": 12, "hidden_size": 768}
    | {"num_attention_heads": 12},
}
_TINY = dict(zip(_SIZES[1:], (64, 64, 2, 1, 16, 300), strict=True))
_TINY |= {"global_head_dim": 16, "num_global_key_value_heads": 1, "moe_intermediate_size": 16}
_TINY |= {"num_experts": 9, "num_local_experts": 5}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TINY |= {"d_model": 32, "d_ff": 64, "num_heads": 2}


def config_of(name: str, layers: int | None = None, tiny: bool = False) -> Any:
    """With `layers`, it has at least one of each kind, and a small vocabulary.

    That is not tied, since a random model would then be sure that each token comes again.
    """
    shape = SHAPES[name].copy()
    pattern = shape.get("layer_types", [_FULL])
    if layers:
        pattern = [*dict.fromkeys(pattern)]
        shape |= {key: max(layers, len(pattern)) for key in shape if key.endswith("_layers")}
        if "vocab_size" in shape:
            shape |= {"vocab_size": _FEW_WORDS, "tie_word_embeddings": False}
    if "layer_types" in shape:
        count = shape["num_hidden_layers"]
        shape["layer_types"] = (pattern * count)[:count]
    if tiny:
        shape |= {key: size for key, size in _TINY.items() if key in (*shape, "vocab_size")}
    if tiny and shape["model_type"] == "bart":
        shape |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return AutoConfig.for_model(**shape)
