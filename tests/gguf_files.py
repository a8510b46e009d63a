"""Small GGUF files, each with a checkpoint that holds the same weights as floats."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests import tiny

# The gguf package cannot make these types, so their blocks are random. Each has its float16 scales
# at these places, and these values give weights of about the size of the others.
_RANDOM = {Kind.Q4_K: ([0, 2], [0.001, 0.007]), Kind.Q6_K: ([208], [0.0001])}


def _stored(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, kind)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = torch.randint(256, (weight.size // 256, size), dtype=torch.uint8).numpy()
    for place, scale in zip(*_RANDOM[kind], strict=True):
        blocks[:, place : place + 2] = np.float16([scale]).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def write(folder, path, kind_of=lambda name: Kind.F32, keys=None, **options):
    """Convert a checkpoint of `tiny`. Returns the folder of what the file's weights stand for."""
    config = AutoConfig.from_pretrained(folder)
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(*[config.model_type] * 2)
    writer = gguf.GGUFWriter(path, architecture, **options)
    _describe(writer, config)
    add_tokenizer(writer, tiny.tokenizer())
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arch = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, rounded = gguf.get_tensor_name_map(arch, config.num_hidden_layers), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        shift = architecture.startswith("gemma") and name.endswith("norm.weight")
        kind = kind_of(own) if tensor.dim() == 2 else Kind.F32
        data = _stored((tensor + shift).numpy(), kind)
        rounded[name] = torch.from_numpy(gguf.dequantize(data, kind)) - int(shift)
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
            rows = np.arange(len(data)).reshape(-1, 2, size // 2)
            data = data[rows.swapaxes(1, 2).ravel()]
        writer.add_tensor(own, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    floats = shutil.copytree(folder, path.with_suffix(".floats"))
    tiny.edit_weights(floats, lambda _: rounded)
    return floats


def _describe(writer, config):
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if config.model_type.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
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


def add_tokenizer(writer, tokenizer, pre=None):
    """As SentencePiece pieces whose scores fall with their ids, or as byte-level BPE with `pre`."""
    pieces, kinds = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), gguf.TokenType
    kind_of = {piece: kinds.BYTE for piece in pieces if re.fullmatch("<0x..>", piece)}
    for added in tokenizer.added_tokens_decoder.values():
        kind_of[added.content] = kinds.CONTROL if added.special else kinds.USER_DEFINED
    writer.add_tokenizer_model("gpt2" if pre else "llama")
    writer.add_token_list(pieces)
    writer.add_token_types([kind_of.get(piece, kinds.NORMAL) for piece in pieces])
    if pre:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        writer.add_token_scores([-float(token) for token in range(len(pieces))])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
