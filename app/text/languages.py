"""A translator's languages: its codes, its tags, and the tasks that open its prompts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# NLLB's eng_Latn and mBART's en_XX mark a source, and start a translation.
_CODE = re.compile(r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")
# Marian's >>fra<< and MADLAD's <2fr> go before the source, and name the target.
_TAG = re.compile(r">>(\w+)<<|<2([a-z]{2,3}(?:_\w+)?)>")
_OPENING_TAG = re.compile(rf"[\s\ufeff]*(?:{_TAG.pattern})[ \t]*")
# T5's "translate English to German:", and the looser wordings that Flan-T5 takes.
_TASK = re.compile(
    r"[\s\ufeff]*translate(?: [^:.\n]{0,40}?(\w{1,30}))?? {1,3}(?:in)?to {1,3}"
    r"([\w ()-]{0,40}?[\w)]) ?:[ \t]*",
    re.IGNORECASE,
)
_BARE_TASK = re.compile(r"\s*translate (\w{1,30}) to (\w{1,30})[.,]?\s", re.IGNORECASE)
_NO_LANGUAGE = ("following", "it", "sentence", "sentences", "text", "this")  # before "to"
_ENGLISH = ("en", "en_XX", "eng_Latn")


@dataclass(frozen=True, slots=True)
class Task:
    """The words that open a prompt to say how the rest is to be translated."""

    words: str  # with the spaces around them
    source: str = ""  # by name, in lower case
    target: str = ""

    def fits(self, pair: tuple[str, str]) -> bool:
        source, target = (name.lower() for name in pair)
        return self.target == target and self.source in (source, "")


@dataclass(frozen=True, slots=True)
class Languages:
    """A checkpoint's languages. Codes and tags come with their tokens."""

    codes: dict[str, int] = field(default_factory=dict)
    target_tags: dict[str, int] = field(default_factory=dict)
    source: str | None = None  # where the checkpoint states one
    target: str | None = None  # of a model that has only one
    pairs: Sequence[tuple[str, str]] = ()  # by name, where the model can translate no others
    bilingual: bool = False  # of a family whose models each translate one pair, or a few

    @classmethod
    def of(cls, pretrained: Any, config: Mapping[str, Any]) -> "Languages":
        """From a tokenizer, and config.json as it is written."""
        vocabulary = pretrained.get_vocab()
        codes = _matching(_CODE, vocabulary) if hasattr(pretrained, "src_lang") else {}
        codes = dict(sorted(getattr(pretrained, "lang_code_to_id", codes).items()))  # M2M100's
        tasks = config.get("task_specific_params") or {}
        source = pretrained.src_lang if codes else getattr(pretrained, "source_lang", None)
        # Such a tokenizer falls back on English, and saves that as though it had been chosen.
        if codes and source in _ENGLISH and not any("translation_en_to" in name for name in tasks):
            source = None
        target = getattr(pretrained, "target_lang", None)
        pairs = _pairs(tasks.values()) if _knows_only_its_tasks(config) else []
        bilingual = config.get("model_type") in ("marian", "fsmt")
        return cls(codes, _matching(_TAG, vocabulary), source, target, pairs, bilingual)

    @property
    def only_translates(self) -> bool:
        return self.bilingual or bool(self.codes or self.target_tags)

    @property
    def needs_target(self) -> bool:
        """A bilingual model does not, though it may have tags for its target's variants."""
        return self.only_translates and not self.bilingual

    def task(self, text: str) -> Task | None:
        """The task or the tag that a text opens with."""
        if self.only_translates:  # "translate ... to ...:" is then just some words to translate
            tag = _OPENING_TAG.match(text)
            return Task(tag[0]) if tag and (tag[1] or tag[2]) in self.target_tags else None
        if not (found := _TASK.match(text) or (self.pairs and _BARE_TASK.match(text))):
            return None
        source = (found[1] or "").lower()
        return Task(found[0], "" if source in _NO_LANGUAGE else source, found[2].lower())

    def as_trained(self, text: str) -> str:
        """A text with its task in the only wording that the model knows, if it has one."""
        if not (self.pairs and (task := self.task(text))):
            return text
        for source, target in filter(task.fits, self.pairs):
            words = f"translate {source} to {target}:"
            if not task.words.lstrip()[1:].startswith(words[1:]):  # a capital T does too
                return f"{words} {text[len(task.words) :]}"
        return text


def _matching(pattern: re.Pattern[str], vocabulary: dict[str, int]) -> dict[str, int]:
    found = [(pattern.fullmatch(piece), token) for piece, token in vocabulary.items()]
    return dict(sorted((each[1] or each[2], token) for each, token in found if each))


def _knows_only_its_tasks(config: Mapping[str, Any]) -> bool:
    """Whether this is one of the first T5 models, which follow no instructions.

    Others inherit their list of tasks: Flan-T5, whose layers are gated, and a fine-tuned model,
    whose config names the model that it was loaded from.
    """
    return not ("gated" in config.get("feed_forward_proj", "") or config.get("_name_or_path"))


def _pairs(tasks: Any) -> list[tuple[str, str]]:
    found = [_TASK.match(task.get("prefix") or "") for task in tasks if isinstance(task, dict)]
    return [(each[1], each[2]) for each in found if each and each[1]]
