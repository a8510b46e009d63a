"""Small random encoders of every family, and sentence-transformers as their oracle."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, processors

from tests import tiny

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "AutoModelForSequenceClassification"
POSITIONS = 64
TEXTS = [
    "the red kettle is on",
    "",
    "Tea, at night?",
    "my name is what it is; " * 4,
    "cats 🦩",
    " a ",
]

_COMMON = {"vocab_size": tiny.VOCABULARY, "max_position_embeddings": POSITIONS}
_COMMON |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
_CAUSAL = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
_GEMMA = _CAUSAL | {"sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
_MODERN = _SIZES | {"local_attention": 8, "global_attn_every_n_layers": 2}
_MODERN |= {"cls_token_id": 0, "sep_token_id": 2}
_BIASED = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
_DEBERTA = _SIZES | {"relative_attention": True, "share_att_key": True, "position_buckets": 16}
_DEBERTA |= {"pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"}
_DEBERTA |= {"position_biased_input": False, "pooler_hidden_size": 48}

OURS = {
    "bert": ("bert", _SIZES),
    "roberta": ("roberta", _SIZES),
    "xlm-roberta": ("xlm-roberta", _SIZES | {"hidden_act": "gelu_new"}),
    "camembert": ("camembert", _SIZES),
    "distilbert": ("distilbert", {"dim": 48, "hidden_dim": 70, "n_layers": 2, "n_heads": 4}),
    "mpnet": ("mpnet", _SIZES),
    "deberta": ("deberta-v2", _DEBERTA),
    "modernbert": ("modernbert", _MODERN),
    "modernbert-biased": ("modernbert", _MODERN | _BIASED | {"classifier_pooling": "mean"}),
}
CAUSAL = {
    "qwen3": ("qwen3", _CAUSAL),
    "mistral": ("mistral", _CAUSAL | {"sliding_window": 7}),
    "embeddinggemma": ("gemma3_text", _GEMMA | {"use_bidirectional_attention": True}),
}
HOSTED = {
    "electra": ("electra", _SIZES | {"embedding_size": 20}),
    "t5": ("t5", {"d_model": 48, "d_kv": 10, "d_ff": 70, "num_layers": 2, "num_heads": 3}),
}


def tokenizer(kind, template=None):
    """Its pairs have two types where the model has a use for them."""
    core = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    markers = [("<s>", 0), ("</s>", 2)]  # RoBERTa and MPNet need the padding to be token 1
    typed = kind in ("bert", "electra")
    pair = "<s> $A </s> $B:1 </s>:1" if typed else "<s> $A </s> </s> $B </s>"
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, markers)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<s>",
        eos_token="</s>",
        model_max_length=POSITIONS - 2,
        chat_template=template,
        model_input_names=["input_ids", *["token_type_ids"] * typed, "attention_mask"],
    )


def randomized(module):
    for name, weight in module.named_parameters():
        is_scale = weight.dim() == 1 and "bias" not in name
        weight.data = torch.randn(weight.shape) * 0.2 + is_scale
    return module


def save(variant, folder, auto="AutoModel", template=None, **changes):
    kind, sizes = (OURS | CAUSAL | HOSTED)[variant]
    config = transformers.AutoConfig.for_model(
        kind, **_COMMON | sizes | {"num_labels": 1} | changes
    )
    randomized(getattr(transformers, auto).from_config(config)).save_pretrained(folder)
    tokenizer(kind, template).save_pretrained(folder)
    return folder


def write_modules(folder, *modules, **files):
    """sentence-transformers' files in their old form, which most models on the hub still have."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for place, (kind, config) in enumerate(modules, 1):
        (folder / (path := f"{place}_{kind}")).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
        listed.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
    files["modules"] = [each | {"idx": n, "name": str(n)} for n, each in enumerate(listed)]
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def pooling(*flags, **others):
    flagged = {f"pooling_mode_{flag}": True for flag in flags}
    return "Pooling", {
        "word_embedding_dimension": 48,
        "pooling_mode_mean_tokens": False,
    } | flagged | others


def their_embedder(model):
    from sentence_transformers import SentenceTransformer  # it takes seconds

    return SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32})


def their_scores(model, query, texts, **options):
    from sentence_transformers import CrossEncoder

    reranker, pairs = CrossEncoder(str(model), device="cpu"), [(query, text) for text in texts]
    return reranker.predict(pairs, activation_fn=torch.nn.Sigmoid(), **options)


def in_given_order(ranking):
    return [each.relevance_score for each in sorted(ranking, key=lambda each: each.index)]


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
