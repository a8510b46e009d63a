"""LibreTranslate's protocol: translating, detecting a language, and the list of languages."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ..errors import NotFoundError
from ..llm import AsyncLLM
from ..service.calls import Call
from ..service.parameters import LanguageCode, Parameters, Terms
from ..text.codes import language_name
from ..translation.detection import detect
from ..translation.languages import Languages
from ..validation import Items, Strict, at_most, check_json, if_given, option, text_or, unsupported
from .base import Caller, Failure, Operation

_SAMPLE = 4000  # characters of each text of a list, by which its language is detected
_Texts: Any = text_or(Items[str])


def _from_json(given: Any) -> Any:
    try:
        return check_json(json.loads(given)) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON object; in a form, send its JSON text") from None


class DetectBody(Strict):
    """A text whose language is wanted."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"q": "Le chat dort sur le mur."}]})

    q: _Texts = Field(description="A text, or a list of texts in one language.")
    api_key: str | None = option("The server's API key, in place of a header.")
    secret: str | None = option("Ignored; LibreTranslate's own page sends it.")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """A form has no null. The key has been checked, and no error may repeat it."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if k == "q" or (v != "" and k != "api_key")}

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q


class TranslateBody(DetectBody):
    """What to translate, and between which languages."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"q": "Good morning.", "source": "en", "target": "de"}]}
    )

    source: LanguageCode = Field(description="A code from `/languages`, or `auto`.")
    target: LanguageCode = Field(description="One of that language's `targets`.")
    format: Literal["text", "html", "markdown"] | None = option("What `q` is; `text` by default.")
    alternatives: int | None = option("Only 0.", strict=False)
    glossary: Annotated[Terms | None, BeforeValidator(_from_json)] = option(
        "Terms of the source, each with the translation that it must get."
    )

    @field_validator("alternatives")
    @classmethod
    def _no_alternatives(cls, wanted: int | None) -> int | None:
        if wanted and wanted > 0:
            raise unsupported("only 0 is supported; `/generate` gives a sentence's other beams")
        return wanted


class DetectedLanguage(BaseModel):
    """The likeliest language of `q`."""

    confidence: float = Field(description="From 0 to 100.")
    language: str = Field(description="Its code.")


class Translated(BaseModel):
    """The translation. Where `q` is a list, so are its first two fields."""

    model_config = ConfigDict(serialize_by_alias=True)

    text: str | list[str] = Field(serialization_alias="translatedText", description="As `q` is.")
    detected: DetectedLanguage | list[DetectedLanguage] | None = if_given(
        "With `auto`.", serialization_alias="detectedLanguage"
    )
    warnings: list[str] | None = if_given("What may have been lost.")


class OfferedLanguage(BaseModel):
    """One of the model's languages."""

    code: str = Field(description="For `source` or `target`.")
    name: str = Field(description="In English.")
    targets: list[str] = Field(description="What it can be translated into, with itself.")


class LibreTranslateError(BaseModel):
    """An error, as LibreTranslate sends it."""

    error: str = Field(description="What went wrong, naming the field and its limit.")


class _LibreTranslate(Operation):
    """What translating and detecting have in common."""

    tag, error_type, takes_forms, needs_languages = "translate", LibreTranslateError, True, True
    statuses = {401: 403, 422: 400, 424: 500}  # noqa: RUF012

    def __init__(self, body: DetectBody, llm: AsyncLLM, caller: Caller) -> None:
        self._texts, self._languages = body.texts, _languages_of(llm)
        most, what = llm.settings.max_client_batch_size, "the number of texts in {field}"
        at_most("q", len(self._texts), most, "MAX_CLIENT_BATCH_SIZE", what)
        most, what = llm.settings.max_document_characters, "the characters of {field}"
        at_most("q", sum(map(len, self._texts)), most, "MAX_DOCUMENT_CHARACTERS", what)

    async def _detect(self, llm: AsyncLLM, caller: Caller) -> DetectedLanguage:
        sample = "\n".join(text[:_SAMPLE] for text in self._texts)
        among = [*self._languages.sources, *self._languages.targets]
        language, confidence = await llm.workers.run(caller.owner, partial(detect, sample, among))
        return DetectedLanguage(confidence=round(100 * confidence), language=language)

    @classmethod
    def error(cls, failure: Failure) -> LibreTranslateError:
        return LibreTranslateError(error=failure.message)


class Translate(_LibreTranslate):
    """LibreTranslate's route. The fields may also be a form or a query string; a bad key is 403."""

    name, body_type, reply_type = "translate", TranslateBody, Translated

    def __init__(self, body: TranslateBody, llm: AsyncLLM, caller: Caller) -> None:
        super().__init__(body, llm, caller)
        self._body, self._detects = body, body.source.lower() == "auto"
        source = "detectedLanguage" if self._detects else "source"
        self.field_names = {"inputs": "q", "src_lang": source, "tgt_lang": "target"}

    async def answer(self, llm: AsyncLLM, caller: Caller) -> Translated:
        detected = await self._detect(llm, caller) if self._detects else None
        source = detected.language if detected else self._body.source
        texts, warnings, several = [*self._texts], [], isinstance(self._body.q, list)
        places = [place for place, text in enumerate(texts) if text.strip()]
        if places and not self._languages.are_one(source, self._body.target):
            call = self._call([texts[place] for place in places], source, caller)
            for place, reply in zip(places, await llm.replies(call), strict=True):
                texts[place] = reply.answers[0].text
                warnings += [f"`q.{place}`: " * several + each for each in reply.warnings]
        return Translated(
            text=texts if several else texts[0],
            detected=[detected] * len(texts) if detected and several else detected,
            warnings=warnings or None,
        )

    def _call(self, texts: Sequence[str], source: str, caller: Caller) -> Call:
        parameters = Parameters(
            src_lang=source,
            tgt_lang=self._body.target,
            format=self._body.format or "text",
            glossary=self._body.glossary,
            split="sentences",  # so that one sentence, too, keeps the spaces around it
        )
        return Call(texts, parameters, record=caller.record, owner=caller.owner)


class Detect(_LibreTranslate):
    """The language of a text, as a list of one. It needs the `translate` extra."""

    name, body_type, reply_type = "detect", DetectBody, list[DetectedLanguage]

    async def answer(self, llm: AsyncLLM, caller: Caller) -> list[DetectedLanguage]:
        return [await self._detect(llm, caller)]


def offered_languages(llm: AsyncLLM) -> list[OfferedLanguage]:
    """A language that is only a target is listed too, since some clients read only the codes."""
    directions = _languages_of(llm).directions()
    return [
        OfferedLanguage(
            code=code, name=language_name(code), targets=sorted({code, *directions.get(code, ())})
        )
        for code in sorted({*directions}.union(*directions.values()))
    ]


def _languages_of(llm: AsyncLLM) -> Languages:
    if not (languages := llm.model.languages).targets:
        raise NotFoundError(
            "this model has no languages to translate between; serve a translator, T5, or a model "
            "with a chat template"
        )
    return languages
