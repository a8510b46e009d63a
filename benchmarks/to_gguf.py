"""Write a model as a GGUF file, which llama.cpp rounds.

Usage: python -m benchmarks.to_gguf MODEL TYPE OUT.gguf, where TYPE is Q8_0, Q4_K_M or the like
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from benchmarks.random_hybrid import random_hybrid
from benchmarks.workloads import HYBRID


def from_hub(model: str) -> gguf.GGUFWriter:
    """A Llama or a Granite MoE with a byte-level BPE tokenizer."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    writer = gguf.GGUFWriter(None, config["model_type"])
    if is_granite := config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        for place in ("attention", "embedding", "residual"):
            getattr(writer, f"add_{place}_scale")(config[f"{place}_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    special = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()} | special
    vocab = [pieces[token] for token in range(len(pieces))]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if is_granite else "smollm")
    writer.add_token_list(vocab)
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocab))]
    )
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )

    architecture = gguf.MODEL_ARCH.GRANITE_MOE if is_granite else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = load_file(folder / "model.safetensors")
    for name in [each for each in tensors if each.endswith("input_linear.weight")]:
        both, layer = tensors.pop(name).half().numpy(), name.split(".")[2]
        writer.add_tensor(f"blk.{layer}.ffn_gate_exps.weight", both[:, : both.shape[1] // 2].copy())
        writer.add_tensor(f"blk.{layer}.ffn_up_exps.weight", both[:, both.shape[1] // 2 :].copy())
    for name, tensor in tensors.items():
        # GGUF rotates adjacent pairs of a head's dimensions; the hub layout rotates its two halves.
        if n := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            tensor = tensor.unflatten(0, (n, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        data = tensor.half() if tensor.ndim > 1 and "router" not in name else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data.numpy())
    return writer


def main() -> None:
    model, file_type, out = sys.argv[1:4]
    writer = random_hybrid() if model == HYBRID else from_hub(model)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file(unrounded := Path(f"{out}.f16"))
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    failed = llama_cpp.llama_model_quantize(bytes(unrounded), out.encode(), params)
    unrounded.unlink()
    sys.exit(failed)


if __name__ == "__main__":
    main()
