"""The pieces of a GGUF vocabulary that are not text: its markers, its ends and its padding.

Files name few of them and often give them the wrong type, so they are known by their spelling too.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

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
        if "<|end|>" in spelt and {"<|call|>", "<|calls|>"} & {*spelt}:
            spelt.remove("<|end|>")  # there it parts the messages of one reply
        return [piece for piece in dict.fromkeys([*map(self.named, _END_KEYS), *spelt]) if piece]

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
