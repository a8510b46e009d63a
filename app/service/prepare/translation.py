"""Translators: which prompts they translate, and the tokens that each kind wants for languages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...errors import InvalidRequestError
from ...text.languages import Task
from ..calls import Prompt
from ..model import Model
from ..parameters import Parameters

# A translation that has less than this share of its source's tokens has skipped some of it.
LEAST_SHARE = 0.5
LEAST_JUDGED = 32  # tokens; in a shorter source, the task's own words count for too much


@dataclass(frozen=True, slots=True)
class Direction:
    """The tokens that tell a model from which language to translate, and into which."""

    frame: tuple[Sequence[int], Sequence[int]]  # around the source
    decoder_start: int | None
    first_token: int | None


def direction(model: Model, merged: Parameters) -> Direction:
    languages, (before, after) = model.languages, model.tokenizer.frame
    start, first = model.decoder_start, None
    source, target = merged.src_lang, merged.tgt_lang
    if source and languages.codes:
        # The tokenizer's own frame has one code, before the text or after its end token.
        code = _token("src_lang", source, languages.codes)
        before, after = ([t if t in model.end_tokens else code for t in s] for s in (before, after))
    elif merged.in_parts and not languages.source:
        pass  # `src_lang` then only chooses the rules for sentences
    elif source and source != languages.source and not languages.target_tags:
        _token("src_lang", source, {languages.source: 0} if languages.source else {})
    if target and languages.codes:
        code = _token("tgt_lang", target, languages.codes)
        # The first mBART starts its decoder with the code. The others put it after their start.
        start, first = (code, None) if start in languages.codes.values() else (start, code)
    elif target and languages.target_tags:
        before = [*before, _token("tgt_lang", target, languages.target_tags)]
    elif target and target != languages.target:
        _token("tgt_lang", target, {languages.target: 0} if languages.target else {})
    return Direction((before, after), start, first)


def task_of(model: Model, merged: Parameters, prompt: Prompt) -> Task | None:
    """The words that open a text to say how to translate it. `prefix` may be those words."""
    if not (isinstance(prompt, str) and model.backend.limits.encoder):
        return None
    return model.languages.task(merged.prefix or prompt)


def is_translation(model: Model, merged: Parameters, prompt: Prompt) -> bool:
    if not isinstance(prompt, str):
        return False
    source, target = merged.src_lang or model.languages.source, merged.tgt_lang
    if source and source in (target, merged.forced_bos_token):  # mBART also summarizes
        return False
    return model.languages.only_translates or task_of(model, merged, prompt) is not None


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
        task = task_of(model, merged, text)
        if languages.needs_target and not (merged.tgt_lang or fixed or task):
            known = languages.codes or languages.target_tags
            raise _missing("tgt_lang", "which language to translate into", known)
        if task and languages.pairs and not any(map(task.fits, languages.pairs)):
            raise InvalidRequestError.about(
                "{field} starts with {task!r}, but this model translates only {pairs}. If it was "
                "trained on more, list those in its config's task_specific_params",
                "prefix" if merged.prefix else "inputs",
                task=task.words.strip(),
                pairs=", ".join(f"{source} to {target}" for source, target in languages.pairs),
            )


def dropped_text(model: Model, source: Sequence[int], output_tokens: int) -> bool:
    """Whether this is a translation, and far shorter than a whole one would be."""
    if len(source) < LEAST_JUDGED or output_tokens > LEAST_SHARE * len(source):
        return False
    languages = model.languages
    return languages.only_translates or bool(languages.task(model.tokenizer.decode(source[:16])))


def _missing(field: str, what: str, known: Mapping[str, int]) -> InvalidRequestError:
    return InvalidRequestError.about(
        "{field} must say {what}, by one of this model's codes, such as {some}",
        field,
        what=what,
        some=", ".join(_alike(("de", "en", "fr"), known)),
    )


def _alike(starts: tuple[str, ...], known: Mapping[str, int]) -> list[str]:
    return ([each for each in known if each.lower().startswith(starts)] or list(known))[:6]


def _token(field: str, code: str, known: Mapping[str, int]) -> int:
    if code in known:
        return known[code]
    if not known:
        raise InvalidRequestError.about(
            "{field} is not supported by this model, which has no language codes", field
        )
    raise InvalidRequestError.about(
        "{field} must be one of this model's codes, such as {some}; got {code!r}",
        field,
        some=", ".join(_alike((code[:2].lower(),), known)),
        code=code,
    )
