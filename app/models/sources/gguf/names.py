"""GGUF's names for tensors, as those that transformers and our families know them by."""

from .. import renamed
from .keys import Keys

_STEPS = ("gate", "up", "down")
_MODULES = {
    "blk": "layers",
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _STEPS},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in (*_STEPS, "gate_up")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _STEPS},
}
_POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
_GEMMA = _POST_NORM | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_RECURRENT = {"ssm_a": "A_log", "ssm_dt_bias": "dt_bias", "ssm_conv1d": "conv1d"}
_RECURRENT |= {"ssm_norm": "norm", "ssm_out": "out_proj"}
_MAMBA = _RECURRENT | {"ssm_in": "in_proj", "ssm_d": "D"}
_DELTA = _RECURRENT | {
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    # Qwen3-Next's, which take each key head's rows in turn. Only its first files have `ssm_in`.
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
    # Two layers each, one below the other, as in the newer files of Qwen3.5.
    "attn_qkv_gate": "in_proj_qkv+in_proj_z",
    "ssm_beta_alpha": "in_proj_b+in_proj_a",
}
_QWEN35 = _POST_NORM | {name: f"linear_attn.{to}" for name, to in _DELTA.items()}
_LFM2 = {"token_embd_norm": "norm", "shortconv": "conv"}
_OWN_MODULES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "glm4moe": _POST_NORM | {f"ffn_{n}_shexp": f"mlp.shared_experts.{n}_proj" for n in _STEPS},
    "gpt-oss": _POST_NORM,
    **{"gemma2": _GEMMA, "gemma3": _GEMMA, "gemma4": _GEMMA4},
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN35),
    "granitehybrid": {
        **{name: f"mamba.{to}" for name, to in _MAMBA.items()},
        **{f"ffn_{name}": f"mlp.shared_expert.{name}_proj" for name in _STEPS},
    },
}
# Where more than the module differs. These come first.
_PATTERNS = {
    r"exp_probs_b\.bias": "mlp.gate.e_score_correction_bias",
    r"ffn_(\w+)\.(\d+)": r"mlp.experts.\2.\1_proj",  # Mixtral's first files have each apart
    r"ssm_dt\.bias": "ssm_dt_bias",
    r"attn_sinks\.weight": "self_attn.sinks",
    r"layer_output_scale\.weight": "layer_scalar",
}


def name_of(name: str, keys: Keys) -> str:
    modules = _MODULES | _OWN_MODULES.get(keys.architecture, {})
    if name.partition(".attn_qkv.")[0] + ".ssm_a" in keys.file.tensors:  # a recurrent layer's
        modules["attn_qkv"] = "linear_attn.in_proj_qkv"
    if keys.architecture == "gemma4":
        name = name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    return ".".join(modules.get(part, part) for part in renamed(name, (), _PATTERNS).split("."))
