"""Small random checkpoints of every family, with a tokenizer and a chat template like Mistral's."""

import json
import shutil
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY, WIDTH, CONTEXT = 400, 48, 512
PAD, BOS, EOS, UNK = 0, 1, 2, 3
_WORDS = "the and is on in a of it to red green kettle tea rain night my name cats what INST"
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_T5 = {"d_model": WIDTH, "d_kv": 10, "d_ff": 70, "num_layers": 2, "num_heads": 3}
_T5 |= {"decoder_start_token_id": PAD, "relative_attention_max_distance": 20}
_BART = {"d_model": WIDTH, "max_position_embeddings": CONTEXT, "decoder_start_token_id": EOS}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 70}
_FROM_PAD = {"decoder_start_token_id": PAD, "forced_eos_token_id": EOS}
_ORIGINAL = {"original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.5, 2, 3, 4, 5, 6.0]}
_GEMMA = _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 7}
_GEMMA3 = _GEMMA | {
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_EYE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION = {"vision_config": _EYE | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
_GPT2 = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
_GRANITE = _DECODER | {"logits_scaling": 2.0, "attention_multiplier": 0.2}
_GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
_YARN = {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0} | _ORIGINAL
_MINISTRAL = _DECODER | {"head_dim": 16}
_MINISTRAL |= {"rope_parameters": _YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.4}}
_PIXTRAL = {"vision_config": _VISION["vision_config"] | {"model_type": "pixtral", "head_dim": 8}}
# transformers multiplies by experts only if their rows are multiples of 16 bytes.
_MIXTURE = _DECODER | {"intermediate_size": 72, "num_experts_per_tok": 3}
_FINE = _MIXTURE | {"moe_intermediate_size": 36, "head_dim": 16}
_GRANITE_MOE = _GRANITE | _MIXTURE | {"num_local_experts": 5, "tie_word_embeddings": True}
_GLM = _FINE | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
_DELTA = _DECODER | {"head_dim": 16, "num_hidden_layers": 3}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA_MOE = _FINE | _DELTA | {"num_experts": 6, "shared_expert_intermediate_size": 50}
_QWEN_EYE = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_QWEN_VISION = {"vision_config": _QWEN_EYE | {"out_hidden_size": WIDTH}}
_LFM2 = _DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MAMBA = _GRANITE | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_MAMBA |= {"mamba_n_heads": 8, "mamba_d_state": 10, "shared_intermediate_size": 20}
_MAMBA |= {"mamba_chunk_size": 16}
_WINDOWS = {"head_dim": 16, "sliding_window": 7, "num_hidden_layers": 4}
_WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _DECODER | _WINDOWS | {"global_head_dim": 24, "final_logit_softcapping": 4.0}
_GEMMA4_DENSE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_E = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_E |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
_GEMMA4_MOE |= {"moe_intermediate_size": 36, "hidden_size_per_layer_input": 0}

# Those with recurrent layers, or with windows beside full attention.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True}),
    "qwen3_5-with-vision": ("qwen3_5", {"text_config": _COMMON | _DELTA, **_QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_MOE),
    "qwen3_next": ("qwen3_next", _DELTA_MOE | {"mlp_only_layers": [1]}),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 10, "conv_bias": True}),
    "lfm2_moe": (
        "lfm2_moe",
        _FINE | _LFM2 | {"num_experts": 6, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "granite4": ("granitemoehybrid", _MAMBA | {"num_local_experts": 0, "mamba_n_groups": 2}),
    "granite4_moe": (
        "granitemoehybrid",
        _MAMBA
        | {"intermediate_size": 72, "num_local_experts": 5, "num_experts_per_tok": 3}
        | {"position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "gemma4": ("gemma4_unified_text", _GEMMA4_DENSE),
    "gemma4_e": ("gemma4_text", _GEMMA4_E),
    "gemma4_e-with-vision": (
        "gemma4",
        {"text_config": _COMMON | _GEMMA4_E, "vision_config": _EYE | {"num_key_value_heads": 1}},
    ),
    "gemma4_moe": ("gemma4_text", _GEMMA4_DENSE | _GEMMA4_MOE),
    "gpt_oss": ("gpt_oss", _MIXTURE | _WINDOWS | {"num_local_experts": 5, "swiglu_limit": 1.5}),
}
MIXTURES = {
    "mixtral": ("mixtral", _MIXTURE | {"num_local_experts": 4, "sliding_window": 7}),
    "granitemoe": ("granitemoe", _GRANITE_MOE),
    "granitemoeshared": ("granitemoeshared", _GRANITE_MOE | {"shared_intermediate_size": 20}),
    "qwen2_moe": ("qwen2_moe", _FINE | {"num_experts": 6, "shared_expert_intermediate_size": 50}),
    "qwen3_moe": ("qwen3_moe", _FINE | {"num_experts": 35, "norm_topk_prob": True}),
    "olmoe": ("olmoe", _MIXTURE | {"num_experts": 7}),
    "glm4_moe": (
        "glm4_moe",
        _GLM | {"routed_scaling_factor": 1.5, "use_qk_norm": True, "attention_bias": True},
    ),
}
DECODERS = {
    "llama": ("llama", _DECODER),
    "llama-tied-biased": (
        "llama",
        _DECODER | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": ("llama", _DECODER | {"head_dim": 16, "rope_scaling": _LLAMA3 | _ORIGINAL}),
    "llama-linear": ("llama", _DECODER | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama-dynamic": (
        "llama",
        _DECODER | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "mistral": ("mistral", _DECODER | {"sliding_window": None, "rope_theta": 1e6}),
    "mistral-window": ("mistral", _DECODER | {"sliding_window": 7}),
    "qwen2": (
        "qwen2",
        _DECODER | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen2-yarn": (
        "qwen2",
        _DECODER | {"rope_scaling": {"rope_type": "yarn", "factor": 32.0} | _ORIGINAL},
    ),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 16}),
    "phi3": ("phi3", _DECODER | {"partial_rotary_factor": 0.5, "eos_token_id": [EOS, 399]}),
    "phi3-longrope": ("phi3", _DECODER | _ORIGINAL | {"rope_scaling": _LONGROPE}),
    "smollm3": ("smollm3", _DECODER | {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-with-vision": ("gemma3", {"text_config": _COMMON | _GEMMA3, **_VISION}),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "ministral3": ("ministral3", _MINISTRAL),
    "mistral3": (
        "mistral3",
        {"text_config": _COMMON | _MINISTRAL | {"model_type": "ministral3"}, **_PIXTRAL},
    ),
    **MIXTURES,
    **HYBRIDS,
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled-by-layer": (
        "gpt2",
        _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 70},
    ),
}
SEQ2SEQ = {
    "t5": ("t5", _T5),
    "t5-gated": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BART),
    "mbart": ("mbart", _BART | {"scale_embedding": True}),
    "marian": ("marian", _BART | _FROM_PAD | {"activation_function": "swish"}),
    "m2m_100": ("m2m_100", _BART),
    "pegasus": ("pegasus", _BART | _FROM_PAD | {"scale_embedding": True}),
}
# On the transformers backend: those that take our attention, and those whose jobs take turns.
HOSTED = {
    "gemma": ("gemma", _DECODER | {"head_dim": 12}),
    "phimoe": ("phimoe", _MIXTURE | {"num_local_experts": 4, "sliding_window": 7}),
    "cohere": ("cohere", _DECODER | {"logit_scale": 0.5}),
}
IN_TURN = {
    "gpt_neo": (
        "gpt_neo",
        _DECODER | {"attention_types": [[["global", "local"], 1]], "window_size": 7},
    ),
    "blenderbot": ("blenderbot", _BART | {"encoder_no_repeat_ngram_size": 0}),
}
OTHERS = HOSTED | IN_TURN
VARIANTS = DECODERS | SEQ2SEQ | OTHERS
# A source and a target, as each of `translators` names them.
LANGUAGES = {
    "nllb": ("fra_Latn", "deu_Latn"),
    "m2m100": ("fr", "de"),
    "mbart50": ("fr_XX", "de_DE"),
    "mbart": ("fr_XX", "de_DE"),
}
_GENERATION = {
    "bart": {"forced_bos_token_id": BOS, "min_length": 6, "no_repeat_ngram_size": 3},
    "marian": {"bad_words_ids": [[PAD], [300, 301]]},
}


@cache
def tokenizer():
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += "abcdefghijklmnopqrstuvwxyzINST.,;?[]/"
    merges = []
    for word in _WORDS.split():
        for end in range(len(word)):
            if (piece := f"▁{word[: end + 1]}") not in pieces:
                pieces.append(piece)
                merges.append((piece[:-1], piece[-1]))
    pieces += [f"▁w{number}" for number in range(VOCABULARY - len(pieces))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    markers = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=_TEMPLATE, model_input_names=names, **markers
    )


def token(piece):
    return tokenizer().convert_tokens_to_ids(piece)


def model_class(config):
    if config.model_type in ("mistral3", "qwen3_5", "gemma4"):
        return transformers.AutoModelForImageTextToText
    seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def save(variant, folder, seed=0, changes=None, **saving):
    kind, sizes = VARIANTS[variant]
    sizes = sizes | (changes or {})
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(_COMMON | sizes)))
    torch.manual_seed(seed)
    randomize(model := model_class(config).from_config(config))
    model.generation_config.update(**_GENERATION.get(variant, {}))
    model.save_pretrained(folder, **saving)
    tokenizer().save_pretrained(folder)
    return folder


def randomize(model):
    """The usual initial values, such as biases of 0 and scales of 1, would hide mistakes."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_scale = weight.dim() == 1 and "bias" not in name
            weight.data = torch.randn(weight.shape) * 0.2 + is_scale
            if name.endswith("A_log"):  # some heads must remember for long
                weight.data = torch.linspace(-5, 1, len(weight))
            if name.endswith(".q.weight"):  # T5 has its attention's scale in these
                weight.data /= model.config.d_kv**0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()


def save_around(tokenizer, folder, kind="llama", **config):
    """A random decoder for any tokenizer, which is saved with it."""
    sizes = _DECODER | {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    tokens = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | config)
    torch.manual_seed(0)
    model_class(config).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(weights), path, {"format": "pt"})


def blurred(folder, parent):
    """A copy of a checkpoint that agrees with it on most tokens, to draft for it."""

    def blur(weights):
        return {name: old * (1 + 0.01 * torch.randn_like(old)) for name, old in weights.items()}

    edit_weights(copy := shutil.copytree(folder, parent / "blurred"), blur)
    return str(copy)
