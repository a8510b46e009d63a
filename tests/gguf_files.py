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

from tests import gguf_keys, gguf_tensors, tiny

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
_ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_ARCHITECTURES |= {"gemma4_text": "gemma4", "gemma4_unified_text": "gemma4"}
_ARCHITECTURES |= {"granitemoehybrid": "granitehybrid", "gpt_oss": "gpt-oss"}
_NEVER_ROUNDED = re.compile(r"gate_inp|conv(1d)?\.weight|norm|bias|ssm_[ad]$")


def stored(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (weight.size // weights, size), dtype=torch.uint8).numpy()
    for place, scale in zip(*_RANDOM[kind], strict=True):
        blocks[:, place : place + 2] = np.float16([scale]).view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def calmed(weights):
    """With smaller norms, since sharp attention would magnify the rounding of activations."""
    return {name: each / 4 if each.dim() == 1 else each for name, each in weights.items()}


def write(folder, path, kind_of=lambda name: Kind.F32, keys=None, more=None, joins=(), **options):
    """Convert a checkpoint of `tiny`. Returns the folder of what the file's weights stand for.

    `joins` names those of `gguf_tensors.JOINS` that the file has.
    """
    config = AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, **options)
    gguf_keys.describe(writer, config)
    add_tokenizer(writer, tiny.tokenizer())
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    # It is the weights' places that are converted, so that rounded values can find their way back.
    weights, places, count = load_file(folder / "model.safetensors"), {}, 0
    for name, each in weights.items():
        places[name] = torch.arange(count, count := count + each.numel()).view(each.shape)
    flat = torch.cat([each.flatten() for each in weights.values()])
    for own, at in gguf_tensors.arranged(places, config, architecture, joins).items():
        kind = kind_of(own) if at.dim() > 1 and not _NEVER_ROUNDED.search(own) else Kind.F32
        data = stored(gguf_tensors.values(own, flat[at.contiguous()], architecture).numpy(), kind)
        if kind != Kind.F32:
            flat[at] = torch.from_numpy(gguf.dequantize(data, kind))
        writer.add_tensor(own, data, raw_dtype=kind)
    for name, tensor in (more or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    floats = shutil.copytree(folder, path.with_suffix(".floats"))
    tiny.edit_weights(floats, lambda _: {name: flat[at] for name, at in places.items()})
    return floats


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
