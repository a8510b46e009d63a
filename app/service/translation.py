"""Translators: the tokens that each kind wants for its languages, and the sign of a lost text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import InvalidRequestError
from .model import Model
from .parameters import Parameters

# A translation that has less than this share of its source's tokens has skipped some of it.
LEAST_SHARE = 0.5
LEAST_JUDGED = 32  # tokens; in a shorter source, the task's own words count for too much


@dataclass(frozen=True, slots=True)
class Direction:
    """The tokens that tell a model from which language to translate, and into which."""

    frame: tuple[Sequence[int], Sequence[int]]  # around the source
    decoder_start: int | None
    first_token: int | None
    warnings: Sequence[str]


def direction(model: Model, merged: Parameters) -> Direction:
    languages, (before, after) = model.languages, model.tokenizer.frame
    start, first, warnings = model.decoder_start, None, []
    source, target = merged.src_lang, merged.tgt_lang
    if source and languages.codes:
        # The tokenizer's own frame has one code, before the text or after its end token.
        code = _token("src_lang", source, languages.codes)
        before, after = ([t if t in model.end_tokens else code for t in s] for s in (before, after))
    elif languages.codes:
        warnings.append(f"No `src_lang` was given, so the text was read as {languages.source}.")
    elif merged.split and not languages.source:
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
    elif (
        languages.codes
        and merged.forced_bos_token is None
        and start not in languages.codes.values()
    ):
        warnings.append("No `tgt_lang` was given, so the model chose the language itself.")
    return Direction((before, after), start, first, warnings)


def dropped_text(model: Model, source: Sequence[int], output_tokens: int) -> bool:
    """Whether this is a translation, and far shorter than a whole one would be."""
    if len(source) < LEAST_JUDGED or output_tokens > LEAST_SHARE * len(source):
        return False
    languages = model.languages
    is_translator = bool(languages.source or languages.target or languages.target_tags)
    return is_translator or "translate" in model.tokenizer.decode(source[:3]).lower()  # T5's task


def _token(field: str, code: str, known: Mapping[str, int]) -> int:
    if code in known:
        return known[code]
    if not known:
        raise InvalidRequestError.about(
            "{field} is not supported by this model, which has no language codes", field
        )
    alike = [each for each in known if each[:2].lower() == code[:2].lower()] or list(known)
    raise InvalidRequestError.about(
        "{field} must be one of this model's codes, such as {some}; got {code!r}",
        field,
        some=", ".join(alike[:6]),
        code=code,
    )
