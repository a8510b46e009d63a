"""Translators: which prompts they translate, and the tokens that each kind wants for languages."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ...chat import Conversation
from ...errors import InvalidRequestError
from ...text.codes import language_name, plain_code
from ...translation.languages import Languages, TaskWords
from ..calls import Prompt
from ..defaults import Layer, merge
from ..model import Model
from ..parameters import Parameters

# A translation that has less than this share of its source's tokens has skipped some of it.
LEAST_SHARE = 0.5
LEAST_JUDGED = 32  # tokens; in a shorter source, the task's own words count for too much


@dataclass(frozen=True, slots=True)
class Direction:
    """What tells a model from which language to translate, and into which."""

    source: str | None  # by the model's own code, where it has codes
    target: str | None
    task: str  # the words that go before the source
    cue: str  # and for a chat model, after it
    frame: tuple[Sequence[int], Sequence[int]]  # around the source
    decoder_start: int | None
    first_token: int | None


def direction(model: Model, merged: Parameters) -> Direction:
    languages, (before, after) = model.languages, model.tokenizer.frame
    start, first = model.decoder_start, None
    task = _task(languages, merged)
    target, source = _target(languages, merged), _source(languages, merged)
    if source and languages.codes:
        # The tokenizer's own frame has one code, before the text or after its end token.
        code = languages.codes[source]
        before, after = ([t if t in model.end_tokens else code for t in s] for s in (before, after))
    if target in languages.codes:
        code = languages.codes[target]
        # The first mBART starts its decoder with the code. The others put it after their start.
        start, first = (code, None) if start in languages.codes.values() else (start, code)
    elif target in languages.target_tags:
        before = [*before, languages.target_tags[target]]
    cue = ""
    if languages.by_chat and target:
        task, cue = _instruction(source, target, merged.prefix or "")
    return Direction(source, target, task, cue, (before, after), start, first)


def with_defaults(model: Model, own: Parameters, protocol: Layer | None = None) -> Parameters:
    """A call's parameters, with the defaults of its protocol, the model and the operator."""
    operator, *others = model.default_sources(protocol)
    merged = merge(own, [operator, _chat_defaults(model, own), *others])
    return _without_beaten_default(model, own, merged)


def _chat_defaults(model: Model, own: Parameters) -> Layer:
    """How a chat model translates: the same each time, and with no reasoning."""
    if not (model.languages.by_chat and (own.tgt_lang or "tgt_lang" in model.operator_defaults)):
        return {}
    thinks = "enable_thinking" in model.chat_format.reasoning_variables
    switch = {"enable_thinking": False} if thinks else {}
    return {"do_sample": False, "separate_reasoning": True, "chat_template_kwargs": switch}


def _without_beaten_default(model: Model, own: Parameters, merged: Parameters) -> Parameters:
    """On T5, `prefix` and `tgt_lang` both give the task, so the caller's beats the operator's."""
    if not model.languages.by_task or bool(own.prefix) == bool(own.tgt_lang):
        return merged
    beaten = {"prefix": None} if own.tgt_lang else {"tgt_lang": None, "src_lang": own.src_lang}
    return merged.model_copy(update=beaten)


def task_words(model: Model, merged: Parameters, prompt: Prompt) -> TaskWords | None:
    """The words that open a text to say how to translate it. `prefix` may be those words."""
    if not (isinstance(prompt, str) and model.backend.limits.encoder):
        return None
    return model.languages.task(merged.prefix or prompt)


def is_translation(model: Model, merged: Parameters, prompt: Prompt) -> bool:
    if model.languages.by_chat:
        return bool(merged.tgt_lang) and isinstance(prompt, str | Conversation)
    if not isinstance(prompt, str):
        return False
    source, target = merged.src_lang or model.languages.source, merged.tgt_lang
    if source and source in (target, merged.forced_bos_token):  # mBART also summarizes
        return False
    return model.languages.only_translates or task_words(model, merged, prompt) is not None


def require_source(model: Model, merged: Parameters) -> None:
    """Refuse a text whose language the tokenizer would take to be English."""
    languages = model.languages
    if languages.codes and not (merged.src_lang or languages.source):
        raise _missing("src_lang", "which language the text is in", languages.codes)


def check_languages(model: Model, merged: Parameters, texts: Iterable[str]) -> None:
    """Refuse texts that the model would translate into a language that nobody asked for."""
    languages = model.languages
    fixed = merged.forced_bos_token is not None or model.decoder_start in languages.codes.values()
    for text in texts:
        task = task_words(model, merged, text)
        if languages.needs_target and not (merged.tgt_lang or fixed or task):
            known = languages.codes or languages.target_tags
            raise _missing("tgt_lang", "which language to translate into", known)
        if task and languages.pairs and not any(map(task.fits, languages.pairs)):
            raise InvalidRequestError.about(
                "{field} starts with {task!r}, but this model translates only {pairs}. If it was "
                "trained on more, list the other pairs in its config's task_specific_params",
                "prefix" if merged.prefix else "inputs",
                task=task.words.strip(),
                pairs=_listed(languages.pairs),
            )


def dropped_text(model: Model, source: Sequence[int], output_tokens: int) -> bool:
    """Whether this is a translation, and far shorter than a whole one would be."""
    if len(source) < LEAST_JUDGED or output_tokens > LEAST_SHARE * len(source):
        return False
    languages = model.languages
    return languages.only_translates or bool(languages.task(model.tokenizer.decode(source[:16])))


def _source(languages: Languages, merged: Parameters) -> str | None:
    if not (code := merged.src_lang):
        return None
    if merged.in_parts and not (languages.codes or languages.source or merged.tgt_lang):
        return code  # it then only chooses the rules for sentences
    if not (own := languages.own_source(code)):
        raise _unknown("src_lang", code, languages.sources)
    if languages.by_task or languages.by_chat:
        if not merged.tgt_lang:
            raise InvalidRequestError.about("{src_lang} needs {tgt_lang} on this model")
        if language_name(own) == language_name(merged.tgt_lang):
            raise InvalidRequestError.about("{tgt_lang} must differ from {src_lang}")
    return own


def _target(languages: Languages, merged: Parameters) -> str | None:
    if not (code := merged.tgt_lang):
        return None
    if not (own := languages.own_target(code)):
        raise _unknown("tgt_lang", code, languages.targets)
    return own


def _task(languages: Languages, merged: Parameters) -> str:
    source, target = merged.src_lang, merged.tgt_lang
    if not (languages.by_task and target):
        return ""
    if not (words := languages.task_for(source, target)):
        field = "src_lang" if languages.task_for(None, target) else "tgt_lang"
        raise InvalidRequestError.about(
            "{field} is {code!r}, but this model translates only {pairs}",
            field,
            code=getattr(merged, field),
            pairs=_listed(languages.pairs),
        )
    if merged.prefix and merged.prefix != words:
        raise InvalidRequestError.about(
            "{tgt_lang} stands for the {prefix} {words!r} on this model; drop one", words=words
        )
    return words


def _instruction(source: str | None, target: str, prefix: str) -> tuple[str, str]:
    """What goes around a text for a chat model. The labels keep it from answering that text."""
    own, wanted = language_name(source) if source else "", language_name(target)
    task = f"Translate the following text{own and f' from {own}'} into {wanted}."
    return f"{prefix}{task} Reply with the translation alone.\n{own or 'Text'}: ", f"\n{wanted}:"


def _listed(pairs: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{source} to {target}" for source, target in pairs)


def _missing(field: str, what: str, known: Collection[str]) -> InvalidRequestError:
    return InvalidRequestError.about(
        "{field} must say {what}, by a code such as {some}",
        field,
        what=what,
        some=_alike(("de", "en", "fr"), known),
    )


def _unknown(field: str, code: str, known: Collection[str]) -> InvalidRequestError:
    if not known:
        return InvalidRequestError.about(
            "{field} is not supported by this model, which has no language codes, no task to "
            "translate and no chat template",
            field,
        )
    return InvalidRequestError.about(
        "{field} must be the code of one of this model's languages, such as {some}; got {code!r}",
        field,
        some=_alike((code[:2].lower(),), known),
        code=code,
    )


def _alike(starts: tuple[str, ...], known: Collection[str]) -> str:
    """A few plain codes, each with the model's own."""
    near = ([own for own in known if own.lower().startswith(starts)] or list(known))[:6]
    both = [(plain_code(own, known), own) for own in near]
    return ", ".join(own if own == plain else f"{plain} ({own})" for plain, own in both)
