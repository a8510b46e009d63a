"""A translator's languages: its codes, its tags, and the tasks that open its prompts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..text.codes import COMMON, closest, is_language, language_name, plain_code, two_letters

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
_OF_T5 = ("de", "en", "fr", "ro")  # the languages of its vocabulary


@dataclass(frozen=True, slots=True)
class TaskWords:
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
    by_task: bool = False  # it is told its languages in words, before the text
    by_chat: bool = False  # or in a message

    @classmethod
    def of(cls, pretrained: Any, config: Mapping[str, Any], name: str = "") -> "Languages":
        """From a seq2seq model's tokenizer, its config.json as it is written, and its name."""
        vocabulary = pretrained.get_vocab()
        codes = _matching(_CODE, vocabulary) if hasattr(pretrained, "src_lang") else {}
        codes = dict(sorted(getattr(pretrained, "lang_code_to_id", codes).items()))  # M2M100's
        tasks = config.get("task_specific_params") or {}
        source = getattr(pretrained, "src_lang", None) or getattr(pretrained, "source_lang", None)
        # Such a tokenizer falls back on English, and saves that as though it had been chosen.
        if codes and source in _ENGLISH and not any("translation_en_to" in task for task in tasks):
            source = None
        target = getattr(pretrained, "target_lang", None)
        if config.get("model_type") == "fsmt":
            target = getattr(pretrained, "tgt_lang", None)
        tags, listed = _matching(_TAG, vocabulary), _pairs(tasks.values())
        pairs = listed if _knows_only_its_tasks(config) else []
        bilingual = config.get("model_type") in ("marian", "fsmt")
        # The larger Flan-T5 models list no tasks.
        by_task = bool(listed or "flan-" in name.lower()) and not (codes or tags or bilingual)
        return cls(codes, tags, source, target, pairs, bilingual, by_task)

    @property
    def only_translates(self) -> bool:
        return self.bilingual or bool(self.codes or self.target_tags)

    @property
    def needs_target(self) -> bool:
        """Marian does only if its target is a group. Otherwise its tags are for variants."""
        if self.bilingual:
            return bool(self.target_tags and self.target and not is_language(self.target))
        return self.only_translates

    @property
    def sources(self) -> list[str]:
        """The codes of the languages that it reads, or some of them if it takes any."""
        if self.pairs:
            return [*dict.fromkeys(source for source, _ in self._coded_pairs)]
        if self.codes or self.by_task or self.by_chat or (self.target_tags and not self.bilingual):
            return self.targets
        if self._one_source:
            return [self._one_source]
        return [*COMMON] if self.targets else []

    @property
    def targets(self) -> list[str]:
        """Likewise of those that it writes."""
        if self.pairs:
            return [*dict.fromkeys(target for _, target in self._coded_pairs)]
        if self.by_task or self.by_chat:
            return [*(_OF_T5 if self.by_task else COMMON)]
        return [*(self.codes or self.target_tags or filter(None, [self.target]))]

    def own_source(self, code: str) -> str | None:
        """The model's code for a source language, or None if it does not read that."""
        if self.codes or self.pairs or self._one_source:
            return closest(code, self.sources, any_script=True)
        is_known = is_language(code) or code == self.source or closest(code, self.target_tags)
        return code if is_known and self.sources else None

    def own_target(self, code: str) -> str | None:
        if self.by_chat or (self.by_task and not self.pairs):
            return code if is_language(code) else None
        return closest(code, self.targets) or (code if code == self.target else None)

    def directions(self) -> dict[str, list[str]]:
        """By plain codes, each source with its targets."""
        sources, targets = (
            [plain_code(own, known) for own in known] for known in (self.sources, self.targets)
        )
        pairs = self._coded_pairs
        return {a: [b for b in targets if not pairs or (a, b) in pairs] for a in sources}

    def are_one(self, source: str, target: str) -> bool:
        """Whether these are the same language to this model, which leaves nothing to translate."""
        own_source, own_target = self.own_source(source), self.own_target(target)
        if own_source and own_target:
            return language_name(own_source) == language_name(own_target)
        return is_language(source) and closest(target, [source]) is not None

    def task_for(self, source: str | None, target: str) -> str | None:
        """The words that ask for a translation, or None if the model lacks that pair."""
        if not self.pairs:
            origin = f" {language_name(source)}" if source else ""
            return f"translate{origin} to {language_name(target)}: "
        for names in self.pairs:
            own_source, own_target = map(two_letters, names)
            if closest(target, [own_target]) and two_letters(source or own_source) == own_source:
                return "translate {} to {}: ".format(*names)
        return None

    @property
    def _one_source(self) -> str | None:
        """Marian may state a group of languages instead, such as `mul` or `ROMANCE`."""
        return self.source if self.source and is_language(self.source) else None

    @property
    def _coded_pairs(self) -> list[tuple[str, str]]:
        pairs = [(two_letters(source), two_letters(target)) for source, target in self.pairs]
        return [pair for pair in pairs if all(map(is_language, pair))]

    def task(self, text: str) -> TaskWords | None:
        """The task or the tag that a text opens with."""
        if self.only_translates:  # "translate ... to ...:" is then just some words to translate
            tag = _OPENING_TAG.match(text)
            return TaskWords(tag[0]) if tag and (tag[1] or tag[2]) in self.target_tags else None
        if not (found := _TASK.match(text) or (self.pairs and _BARE_TASK.match(text))):
            return None
        source = (found[1] or "").lower()
        return TaskWords(found[0], "" if source in _NO_LANGUAGE else source, found[2].lower())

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
