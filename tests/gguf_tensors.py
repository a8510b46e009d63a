"""A checkpoint's tensors as llama.cpp's converter names, arranges and changes them."""

import re

import gguf
import torch

from tokenmill.models.loader import head_size

_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe", "granitehybrid", "mistral3")
_SHIFTED = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
# What only some files have: a tensor of these others, one below the other.
JOINS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_in": (),  # Qwen3-Next's in_proj_qkvz, left as it is
}
# To names that the gguf package maps, or to the file's own.
_RENAMES = {
    r"experts\.\d+": "experts",
    r"model\.(.*)(block_sparse_moe|feed_forward)\.experts": r"\1feed_forward.experts",
    r"(e_score_correction|\.expert)_bias": ".exp_probs_b.bias",
    r"dt_bias": "dt_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias": "_proj.bias",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
}


def arranged(weights, config, architecture, joins):
    arch = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(arch, config.num_hidden_layers), {}
    for name in sorted(weights, key=lambda name: (len(name), name)):  # experts in their order
        for part, tensor in _parts(name, weights[name], config, joins):
            found.setdefault(_own_name(part, names, architecture), []).append(tensor)
    tensors = {
        own: _shaped(own, torch.stack(each) if each[1:] else each[0], config, architecture)
        for own, each in found.items()
    }
    for joined in joins:
        for at, end in {tuple(own.rsplit(".", 2)[::2]) for own in tensors if "blk" in own}:
            parts = [f"{at}.{part}.{end}" for part in JOINS[joined]]
            if parts and all(part in tensors for part in parts):
                axis = -1 if end == "bias" else -2
                tensors[f"{at}.{joined}.{end}"] = torch.cat([*map(tensors.pop, parts)], axis)
    return tensors


def values(own, tensor, architecture):
    if own.endswith("ssm_a"):
        return -tensor.exp()
    return tensor + (architecture in _SHIFTED and bool(re.search(r"(?<!ssm_)norm\.weight", own)))


def _own_name(name, names, architecture):
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    at = "blk." + "".join(re.findall(r"\d+", name)[:1])
    if own := re.search(r"(ffn_(gate|up|down)|exp_probs_b|attn_(qkv|gate))\w*\.\w+$", name):
        return f"{at}.{own[0]}"
    if architecture == "glm4moe" and "post_attention" in name:
        return f"{at}.post_attention_norm.weight"
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def _parts(name, tensor, config, joins):
    """The layers that a checkpoint has in one tensor, each by itself."""
    if fused := re.search(r"(sparse_moe|shared_mlp)\.(in|out)put_linear", name):
        steps = ("gate", "up") if fused[2] == "in" else ("down",)
        kind = "_exps" if tensor.dim() == 3 else "_shexp" if config.num_local_experts else ""
        for step, part in zip(steps, tensor.chunk(len(steps), dim=-2), strict=True):
            yield f"{name}.ffn_{step}{kind}.weight", part
    elif config.model_type == "gpt_oss" and "experts" in name:
        steps = ("gate", "up") if "gate_up" in name else ("down",)
        for first, step in enumerate(steps):
            part = tensor[..., first :: len(steps)]
            yield name.replace("gate_up", step), part if "bias" in name else part.mT
    elif "in_proj_qkvz" in name and "ssm_in" not in joins:
        heads, size = config.linear_num_key_heads, config.linear_key_head_dim
        own = len(tensor) // heads // 2 - size
        parts = tensor.unflatten(0, (heads, -1)).split([size, size, own, own], dim=1)
        *qkv, gate = (part.flatten(0, 1) for part in parts)
        yield f"{name}.attn_qkv.weight", torch.cat(qkv)
        yield f"{name}.attn_gate.weight", gate
    else:
        yield name, tensor


def _shaped(own, tensor, config, architecture):
    if re.search(r"conv(1d)?\.weight|inp_shexp", own):
        tensor = tensor.squeeze()
    if architecture in _INTERLEAVED and re.search(r"attn_[qk]\.", own):
        return tensor.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "granitehybrid" and re.search(r"ssm_(a|d|norm\.weight)$", own):
        return tensor.view(config.mamba_n_groups, -1) if "norm" in own else tensor[:, None]
    return _tiled(own, tensor, config) if architecture.startswith("qwen35") else tensor


def _tiled(own, tensor, config):
    """With the first value head of each key head first."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads

    def tiled(rows):
        return rows.unflatten(0, (keys, heads // keys, -1)).transpose(0, 1).flatten(0, 2)

    if re.search(r"attn_qkv|ssm_conv1d", own):
        others = 2 * keys * config.linear_key_head_dim
        return torch.cat([tensor[:others], tiled(tensor[others:])])
    if "ssm_out" in own:
        return tiled(tensor.T).T
    return tiled(tensor) if re.search(r"attn_gate|ssm_(a|dt|beta)", own) else tensor
