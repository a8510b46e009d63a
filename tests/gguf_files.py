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
from tokenmill.models.loader import head_size

# The gguf package cannot make these types, so their blocks are random. Each has its float16 scales
# at these places, and these values give weights of about the size of the others.
_RANDOM = {
    Kind.Q4_K: ([0, 2], [0.001, 0.007]),
    Kind.Q5_K: ([0, 2], [0.0005, 0.007]),
    Kind.Q6_K: ([208], [0.0001]),
    Kind.IQ4_NL: ([0], [0.003]),
    Kind.IQ4_XS: ([0], [0.00015]),
    Kind.NVFP4: ([0, 2], np.uint16([0x1007, 0x1500]).view(np.float16)),  # four scales of a byte
}
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {"granitemoeshared": "granitemoe", "ministral3": "mistral3"}
_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe", "mistral3")


def stored(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (weight.size // weights, size), dtype=torch.uint8).numpy()
    for place, scale in zip(*_RANDOM[kind], strict=True):
        blocks[:, place : place + 2] = np.float16([scale]).view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def write(folder, path, kind_of=lambda name: Kind.F32, keys=None, more=None, **options):
    """Convert a checkpoint of `tiny`. Returns the folder of what the file's weights stand for."""
    config = AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, **options)
    _describe(writer, config)
    _describe_mixture(writer, config)
    add_tokenizer(writer, tiny.tokenizer())
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arch = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    rounded = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for own, parts in _tensors(rounded, names, architecture).items():
        tensor = torch.stack(parts) if "_exps" in own else parts[0]
        shift = architecture.startswith("gemma") and own.endswith("norm.weight")
        kind = kind_of(own) if tensor.dim() > 1 and "gate_inp" not in own else Kind.F32
        data = stored((tensor + shift).numpy(), kind)
        restored = torch.from_numpy(gguf.dequantize(data, kind)) - int(shift)
        for part, values in zip(parts, restored.view(-1, *parts[0].shape), strict=True):
            part[:] = values
        if architecture in _INTERLEAVED and re.search(r"attn_[qk]\.", own):
            size = head_size(config)
            rows = np.arange(len(data)).reshape(-1, 2, size // 2)
            data = data[rows.swapaxes(1, 2).ravel()]
        writer.add_tensor(own, data[0] if "inp_shexp" in own else data, raw_dtype=kind)
    for name, tensor in (more or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    floats = shutil.copytree(folder, path.with_suffix(".floats"))
    tiny.edit_weights(floats, lambda _: rounded)
    return floats


def _tensors(weights, names, architecture):
    """Each of the file's tensors, as views of the weights: one, or one for each expert."""
    found = {}
    for name in sorted(weights, key=lambda name: (len(name), name)):  # experts in their order
        tensor, at = weights[name], "blk." + "".join(re.findall(r"\d+", name)[:1])
        if fused := re.search(r"(sparse_moe|shared_mlp)\.(in|out)put_linear", name):
            steps = ("gate", "up") if fused[2] == "in" else ("down",)
            kind = "exps" if tensor.dim() == 3 else "shexp"
            for step, part in zip(steps, tensor.chunk(len(steps), dim=-2), strict=True):
                found[f"{at}.ffn_{step}_{kind}.weight"] = [*part] if kind == "exps" else [part]
        elif "correction_bias" in name:
            found[f"{at}.exp_probs_b.bias"] = [tensor]
        elif architecture == "glm4moe" and "post_attention" in name:
            found[f"{at}.post_attention_norm.weight"] = [tensor]
        else:
            merged = re.sub(r"experts\.\d+", "experts", name)
            merged = re.sub(
                r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", merged
            )
            own = names.get_name(merged, try_suffixes=(".weight", ".bias"))
            found.setdefault(own, []).append(tensor)
    return found


def _describe(writer, config):
    size = head_size(config)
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


def _describe_mixture(writer, config):
    if count := getattr(config, "num_local_experts", getattr(config, "num_experts", 0)):
        writer.add_expert_count(count)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if inner := getattr(config, "moe_intermediate_size", 0):
        writer.add_expert_feed_forward_length(inner)
    for name in ("shared_intermediate_size", "shared_expert_intermediate_size"):
        if inner := getattr(config, name, 0):
            writer.add_expert_shared_feed_forward_length(inner)
    if config.model_type == "glm4_moe":
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_leading_dense_block_count(config.first_k_dense_replace)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(config.routed_scaling_factor)
        writer.add_expert_weights_norm(config.norm_topk_prob)
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)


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
