"""A GGUF file's vocabulary as a tokenizer that splits text as llama.cpp does."""

import re
from collections.abc import Sequence
from functools import wraps
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ....errors import StartupError
from .file import GgufFile
from .markers import KEYS, Vocabulary

_TEMPLATE = "tokenizer.chat_template"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _pattern(word: str, digits: int, after_signs: str = "") -> str:
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges."""

    patterns: Sequence[str]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a piece that is a token is not built from merges
    adds_bos: bool = False  # unless the file says


_LLAMA3, _QWEN2 = (_pattern(rf"{_ENDINGS}|{_LEAD}\p{{L}}+", digits) for digits in (3, 1))
# By `tokenizer.ggml.pre`.
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting([_LLAMA3], True, True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting([_LLAMA3])),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting([_QWEN2])),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting([r"\p{N}", _GPT2])),
    **dict.fromkeys(("gpt-2", "phi-2"), _Splitting([_GPT2])),
    "tekken": _Splitting([_pattern(_CASED_WORD, 1, "/")], True, True),
    "gpt-4o": _Splitting([_pattern(f"(?:{_CASED_WORD}){_ENDINGS}?", 3, "/")]),
}


class GgufTokenizer(PreTrainedTokenizerFast):  # type: ignore[misc]
    """A tokenizer whose chats start with BOS if its texts do.

    llama.cpp adds that token to a chat by itself, so many files' templates leave it out.
    """

    opening = ""

    @wraps(PreTrainedTokenizerFast.apply_chat_template)
    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        chat = super().apply_chat_template(*arguments, **options)
        lacks = isinstance(chat, str) and not chat.lstrip().startswith(self.opening)
        return self.opening + chat if lacks else chat


def tokenizer_of(file: GgufFile) -> Any:
    vocabulary, model = Vocabulary.of(file), file.require(f"{KEYS}model")
    named = {
        name: piece
        for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items()
        if (piece := vocabulary.named(key))
    }
    if model == "llama":
        core, adds_bos = _sentencepiece(file, vocabulary, named.get("unk")), True
    elif model == "gpt2":
        splitting = _splitting(file)
        core, adds_bos = _byte_level(file, vocabulary, splitting), splitting.adds_bos
    else:
        raise StartupError(f"{file.path.name} has a {model!r} tokenizer, which is not supported")
    # Phi-3's markers swallow the white space after them, which only the model's name tells.
    strips = bool(re.search("phi-?3", file.metadata.get("general.name", ""), re.IGNORECASE))
    markers = vocabulary.markers(lambda piece: piece in core.encode(piece).tokens)
    core.add_tokens(
        [
            AddedToken(
                piece,
                normalized=False,
                special=special,
                rstrip=strips and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for piece, special in markers.items()
        ]
    )
    adds_bos = vocabulary.keys.get("add_bos_token", adds_bos)
    frame = ["bos"] * adds_bos + ["$A"] + ["eos"] * vocabulary.keys.get("add_eos_token", False)
    framing = [{"id": n, "ids": [vocabulary.ids[p]], "tokens": [p]} for n, p in named.items()]
    core.post_processor = TemplateProcessing(
        [name for name in frame if name in (*named, "$A")], special_tokens=framing
    )
    tokenizer = GgufTokenizer(
        tokenizer_object=core,
        chat_template=_chat_template(file),
        clean_up_tokenization_spaces=False,
        **{f"{name}_token": piece for name, piece in named.items()},
    )
    tokenizer.opening = named.get("bos", "") if adds_bos else ""
    return tokenizer


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    templates = {
        key.partition(f"{_TEMPLATE}.")[2] or "default": template
        for key, template in file.metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    return templates if templates.keys() - {"default"} else templates.get("default")


def _splitting(file: GgufFile) -> _Splitting:
    """Any other would tokenize without complaint, and quietly make the model worse."""
    if (name := file.metadata.get(f"{KEYS}pre")) not in _SPLITTINGS:
        raise StartupError(
            f"{file.path.name} has the pre-tokenizer {name!r} ({KEYS}pre), which is not one of "
            f"{', '.join(_SPLITTINGS)}; serve the model's safetensors checkpoint, or a newer file"
        )
    return _SPLITTINGS[name]


def _byte_level(file: GgufFile, vocabulary: Vocabulary, splitting: _Splitting) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in file.require(f"{KEYS}merges")]
    core = Tokenizer(BPE(vocabulary.ids, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary, unknown: str | None) -> Tokenizer:
    """SentencePiece merges the two neighbours whose joined piece has the best score."""
    ids, scores = vocabulary.ids, file.require(f"{KEYS}scores")
    normal = [piece for piece, token in ids.items() if vocabulary.kinds[token] == TokenType.NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    core = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    leads = file.metadata.get(f"{KEYS}add_space_prefix", True)
    spaces = [*[normalizers.Prepend("▁")] * leads, normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.normalizer = normalizers.Sequence(spaces)
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * leads])
    return core
