"""The language codes of multilingual translators, and where each model wants them."""

import re
from dataclasses import dataclass
from typing import Any

# NLLB's eng_Latn and mBART's en_XX mark a source, and start a translation.
_CODE = re.compile(r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")
# Marian's >>fra<< and MADLAD's <2fr> go before the source, and name the target.
_TAG = re.compile(r">>(\w+)<<|<2([a-z]{2,3}(?:_\w+)?)>")


@dataclass(frozen=True, slots=True)
class Languages:
    """A tokenizer's languages, each with its token."""

    codes: dict[str, int]
    target_tags: dict[str, int]
    source: str | None  # what the tokenizer takes a text to be in
    target: str | None  # of a model that has only one

    @classmethod
    def of(cls, pretrained: Any) -> "Languages":
        vocabulary = pretrained.get_vocab()
        codes = _matching(_CODE, vocabulary) if hasattr(pretrained, "src_lang") else {}
        codes = dict(sorted(getattr(pretrained, "lang_code_to_id", codes).items()))  # M2M100's
        source = pretrained.src_lang if codes else getattr(pretrained, "source_lang", None)
        target = getattr(pretrained, "target_lang", None)
        return cls(codes, _matching(_TAG, vocabulary), source, target)


def _matching(pattern: re.Pattern[str], vocabulary: dict[str, int]) -> dict[str, int]:
    found = [(pattern.fullmatch(piece), token) for piece, token in vocabulary.items()]
    return dict(sorted((each[1] or each[2], token) for each, token in found if each))
