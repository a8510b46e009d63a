"""A GGUF file's vocabulary as a tokenizer that splits text as llama.cpp does.

Files name few of their markers, ends and padding, and often give them the wrong type, so those are
known by their spelling too.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ....errors import StartupError
from .file import GgufFile

KEYS = "tokenizer.ggml."
# What ends a text in llama.cpp: keys of the file, and spellings. Code models end at a file's end.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "[EOS]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|ifm|im_end|>", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<|plamo:file_separator|>"),
)
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BARRED = re.compile(r"<[|｜]\S*\w\S*[|｜]>")  # as <|user|>, which templates may put together
_BRACKETED = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)

_Merges = list[tuple[str, str]]

_TEMPLATE = "tokenizer.chat_template"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKED = r"\p{L}\p{M}"  # letters, and the marks that combine with them
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A file's pieces, without the padding after the last one."""

    keys: Mapping[str, Any]  # the tokenizer's, without their prefix
    ids: dict[str, int]
    pieces: Sequence[str]
    kinds: Sequence[int]
    template: str  # the text of all its chat templates

    @classmethod
    def of(cls, file: GgufFile) -> "Vocabulary":
        items = file.metadata.items()
        keys = {key.removeprefix(KEYS): value for key, value in items if key.startswith(KEYS)}
        if keys.get("model") == "llama":
            keys = _SENTENCEPIECE_IDS | keys
        if keys.get("model") == "gemma4":  # whose first files deny that it needs BOS
            keys |= {"add_bos_token": True, "add_space_prefix": False}
        pieces = file.require(f"{KEYS}tokens")
        kinds = keys.get("token_type") or [TokenType.NORMAL] * len(pieces)
        template = " ".join(str(text) for key, text in items if "chat_template" in key)
        named = {value for key, value in keys.items() if key.endswith("_token_id")}

        def is_padding(token: int) -> bool:
            piece = pieces[token]
            unused = kinds[token] == TokenType.UNUSED or piece == f"[PAD{token}]"
            return unused and not (token in named or piece in _ENDS or piece in template)

        size = next((n + 1 for n in reversed(range(len(pieces))) if not is_padding(n)), 0)
        ids = {piece: token for token, piece in enumerate(pieces[:size])}
        return cls(keys, ids, pieces[:size], kinds[:size], template)

    def named(self, key: str) -> str | None:
        token = self.keys.get(f"{key}_token_id", -1)
        return self.pieces[token] if 0 <= token < len(self.pieces) else None

    def ends(self) -> list[str]:
        """The pieces that end a reply, with the file's own first."""
        spelt = [piece for piece in _ENDS if piece in self.ids]
        if "</s>" in spelt and not self._is_used_as_marker("</s>"):
            spelt.remove("</s>")  # Qwen and Gemma have it as the HTML tag
        ends = [piece for piece in dict.fromkeys([*map(self.named, _END_KEYS), *spelt]) if piece]
        if "<|end|>" in ends and {"<|call|>", "<|calls|>"} & {*ends}:
            ends.remove("<|end|>")  # there it parts the messages of one reply
        return ends

    def markers(self, is_merged_whole: Callable[[str], bool]) -> dict[str, bool]:
        """The pieces that are never cut or merged, and whether each is special, and so no text."""
        typed = zip(self.pieces, self.kinds, strict=True)
        markers = {piece: kind != TokenType.USER_DEFINED for piece, kind in typed if kind in _WHOLE}
        spelt = {*filter(_BARRED.fullmatch, self.pieces), *_BRACKETED.findall(self.template)}
        for piece in sorted(spelt & self.ids.keys() - markers.keys()):
            if not is_merged_whole(piece):  # a template's code has such brackets too, as in x[:]
                markers[piece] = not self._is_tag(piece)
        ends = [piece for piece in self.ends() if piece in _ENDS or not is_merged_whole(piece)]
        return markers | dict.fromkeys(ends, True)

    def _is_used_as_marker(self, piece: str) -> bool:
        return self.kinds[self.ids[piece]] == TokenType.CONTROL or piece in self.template

    def _is_tag(self, piece: str) -> bool:
        """Whether it is one of a pair such as <think> and </think>, which belong in a reply."""
        name = piece.removeprefix("<").removeprefix("/")
        return f"<{name}" in self.ids and f"</{name}" in self.ids


def _pattern(word: str, digits: int, after_signs: str = "", letters: str = r"\p{L}") -> str:
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges."""

    patterns: Sequence[str]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a piece that is a token is not built from merges
    adds_bos: bool = False  # unless the file says


_LLAMA3, _QWEN2 = (_pattern(rf"{_ENDINGS}|{_LEAD}\p{{L}}+", digits) for digits in (3, 1))
_QWEN35 = _pattern(rf"{_ENDINGS}|{_LEAD}[{_MARKED}]+", 1, letters=_MARKED)
# By `tokenizer.ggml.pre`.
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _Splitting([_LLAMA3], True, True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting([_LLAMA3])),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting([_QWEN2])),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting([r"\p{N}", _GPT2])),
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "granite-docling"), _Splitting([_GPT2])),
    "qwen35": _Splitting([_QWEN35]),
    "glm4": _Splitting([_LLAMA3], True),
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
    if model in ("llama", "gemma4"):
        merges = _scored_merges(file, vocabulary) if model == "llama" else _listed_merges(file)
        core, adds_bos = _sentencepiece(vocabulary, merges), True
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


def _listed_merges(file: GgufFile) -> _Merges:
    return [tuple(merge.split(" ")) for merge in file.require(f"{KEYS}merges")]


def _byte_level(file: GgufFile, vocabulary: Vocabulary, splitting: _Splitting) -> Tokenizer:
    core = Tokenizer(BPE(vocabulary.ids, _listed_merges(file), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _scored_merges(file: GgufFile, vocabulary: Vocabulary) -> _Merges:
    """SentencePiece merges the two neighbours whose joined piece has the best score."""
    ids, scores = vocabulary.ids, file.require(f"{KEYS}scores")
    normal = [piece for piece, token in ids.items() if vocabulary.kinds[token] == TokenType.NORMAL]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _sentencepiece(vocabulary: Vocabulary, merges: _Merges) -> Tokenizer:
    ids, unknown = vocabulary.ids, vocabulary.named("unknown")
    core = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    leads = vocabulary.keys.get("add_space_prefix", True)
    spaces = [*[normalizers.Prepend("▁")] * leads, normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.normalizer = normalizers.Sequence(spaces)
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * leads])
    return core
