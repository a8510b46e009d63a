"""A GGUF file's metadata as a transformers config, and as a generation config."""

from typing import Any

import numpy as np
from transformers import AutoConfig

from ....errors import StartupError
from .architectures import ARCHITECTURES, Fields
from .file import GgufFile
from .keys import Keys
from .rope import rope_fields
from .tokenizer import Vocabulary

_SIGMOID = 2  # GGUF's number for that router
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    k: k for k in ("top_k", "top_p", "min_p")
}


def config_of(file: GgufFile) -> Any:
    _require_support(keys := Keys(file))
    model_type, own_fields = ARCHITECTURES[file.architecture]
    try:
        fields = _common_fields(keys) | rope_fields(keys) | own_fields(keys)
        if keys.get("expert_count") and not fields.keys() & {"num_experts_per_tok", "num_experts"}:
            raise ValueError("it has experts, which its architecture lacks")
        return AutoConfig.for_model(fields.pop("model_type", model_type), **fields)
    except StartupError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise StartupError(f"cannot make a config from {file.path.name}: {reason}") from error


def _common_fields(keys: Keys) -> Fields:
    """A size that is listed for each layer is the first one's. Recurrent layers list no heads."""
    heads, tensors = keys["attention.head_count"], keys.file.tensors
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys.each("feed_forward_length", 0)[0],
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": next(filter(None, keys.each("attention.head_count_kv", 0)), heads),
        "head_dim": keys.head_size,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": keys.has("attn_output.bias"),
        "mlp_bias": keys.has("ffn_down.bias"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def generation_of(file: GgufFile) -> dict[str, Any]:
    """The end tokens, and the sampling and the banned tokens that the file states."""
    vocabulary = Vocabulary.of(file)
    stated = {
        name: round(value, 6)  # of its float32's noise
        for key, name in _SAMPLING.items()
        if (value := file.metadata.get(f"general.sampling.{key}", -1)) >= 0
    }
    if stated.keys() - {"repetition_penalty"}:
        stated["do_sample"] = stated.get("temperature") != 0
    if banned := vocabulary.keys.get("suppress_tokens"):
        stated["suppress_tokens"] = [each for each in banned if 0 <= each < len(vocabulary.pieces)]
    return {"eos_token_id": [vocabulary.ids[piece] for piece in vocabulary.ends()], **stated}


def require_architecture(name: str, architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"{name} has the architecture {architecture!r}. In GGUF, the supported architectures "
            f"are {', '.join(ARCHITECTURES)}; for others, serve the model's safetensors checkpoint"
        )


def _require_support(keys: Keys) -> None:
    file, architecture = keys.file, keys.architecture
    name, kind = file.path.name, file.metadata.get("general.type", "model")
    if kind != "model":
        raise StartupError(f"{name} is of the type {kind!r}, and not a model")
    require_architecture(name, architecture)
    # Qwen3.5 has sections too, but they all turn by the one position that a text has.
    has_sections = np.any(keys.get("rope.dimension_sections")) and "qwen35" not in architecture
    is_unturned = keys.get("rope.scaling.finetuned") is False
    for unsupported, what in (
        (has_sections, "has positions for pictures"),
        (keys.get("expert_gating_func", _SIGMOID) != _SIGMOID, "sets expert_gating_func"),
        (keys.get("attention.causal") is False, "is an encoder"),
        (keys.get("rope.scaling.yarn_ext_factor", 1) != 1, "sets yarn_ext_factor"),
        (is_unturned and architecture in ("granite", "granitemoe"), "has no RoPE"),
        (keys.get("attention.sliding_window") and "lfm2" in architecture, "has a sliding window"),
        ("prism.hadamard.version" in file.metadata, "has weights under a Hadamard transform"),
        ("token_embd.weight" not in file.tensors, "has no token_embd.weight"),
    ):
        if unsupported:
            raise StartupError(f"{name} {what}, which is not supported in GGUF")
