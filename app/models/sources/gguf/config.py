"""A GGUF file's metadata as a transformers config. What it leaves out is llama.cpp's default."""

from typing import Any

from gguf import dequantize
from transformers import AutoConfig

from ....errors import StartupError
from .file import GgufFile
from .tokenizer import Vocabulary

ARCHITECTURES = ("llama", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "smollm3")
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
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
            "intermediate_size": keys["feed_forward_length"],
            "num_hidden_layers": keys["block_count"],
            "num_attention_heads": heads,
            "num_key_value_heads": keys.get("attention.head_count_kv", heads),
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
        return AutoConfig.for_model(architecture.replace("gemma3", "gemma3_text"), **values)
    except StartupError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise StartupError(f"cannot make a config from {file.path.name}: {reason}") from error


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
        (keys.get("expert_count"), "is a mixture of experts"),
        (keys.get("attention.causal") is False, "is an encoder"),
        (keys.get("rope.scaling.yarn_ext_factor", 1) != 1, "sets yarn_ext_factor"),
        (keys.get("rope.scaling.yarn_log_multiplier"), "sets yarn_log_multiplier"),
        ("token_embd.weight" not in file.tensors, "has no token_embd.weight"),
    ):
        if unsupported:
            raise StartupError(f"{name} {what}, which is not supported in GGUF")


def _rope(file: GgufFile, keys: _Keys, head_size: int) -> dict[str, Any]:
    context, kind = keys["context_length"], keys.get("rope.scaling.type", "linear")
    original = keys.get("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    values = {"rope_theta": keys.get("rope.freq_base", 10000.0)}
    if (turned := keys.get("rope.dimension_count", head_size)) != head_size:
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
    elif kind == "none" or factor == 1:
        return values
    else:
        return values | {"rope_scaling": {"rope_type": kind, "factor": factor}}
    scaling |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    return values | {"rope_scaling": scaling}


def _particulars(architecture: str, keys: _Keys, head_size: int) -> dict[str, Any]:
    window = keys.get("attention.sliding_window")
    if architecture == "phi3":
        return {"sliding_window": window or None}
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
