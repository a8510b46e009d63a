"""Small random translators, each with its family's own kind of tokenizer."""

import io
import json

import sentencepiece
import torch
import transformers

from tests import tiny

_TEXT = ["the red and green tea is in the rain.", "le chat dort sur le mur. 0 1 2 3 4 5 6 7 8 9"]


def _sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXT * 20),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (path := folder / "trained.spm").write_bytes(model.getvalue())
    trained = sentencepiece.SentencePieceProcessor(str(path))
    return str(path), [
        (trained.id_to_piece(i), trained.get_score(i)) for i in range(3, len(trained))
    ]


def _tokenizer(kind, folder):
    path, scored = _sentencepiece(folder)
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [
        *markers,
        *(piece for piece, _ in scored),
        *([">>fra<<", ">>deu<<"] * (kind == "marian")),
    ]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    (table := folder / "table.json").write_text(json.dumps(vocabulary))
    if kind == "marian":
        return transformers.MarianTokenizer(path, path, str(table), source_lang="en")
    if kind == "m2m100":
        return transformers.M2M100Tokenizer(str(table), path)
    if kind == "nllb":
        codes = ["eng_Latn", *tiny.LANGUAGES[kind]]
        return transformers.NllbTokenizer(
            vocab=vocabulary, merges=[], additional_special_tokens=codes
        )
    if kind == "t5":
        unigram = [(marker, 0.0) for marker in ("<pad>", "</s>", "<unk>")] + scored
        return transformers.T5Tokenizer(vocab=unigram, extra_ids=0)
    unigram = [(marker, 0.0) for marker in markers] + scored
    family = transformers.MBart50Tokenizer if kind == "mbart50" else transformers.MBartTokenizer
    return family(vocab=unigram, src_lang="en_XX")


def save(kind, folder):
    tokenizer = _tokenizer(kind, folder)
    variant = {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart"}.get(kind, kind)
    model_type, sizes = tiny.VARIANTS[variant]
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    start = {"t5": pad, "marian": pad, "mbart": tokenizer.convert_tokens_to_ids("ro_RO")}.get(
        kind, end
    )
    tokens = {"eos_token_id": end, "pad_token_id": pad, "decoder_start_token_id": start}
    sizes = sizes | tokens | {"vocab_size": len(tokenizer) + 120, "init_std": 0.3}
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"forced_eos_token_id": None})
    torch.manual_seed(0)
    tiny.model_class(config).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
