"""`tokenmill translate`: a file's segments through the engine, and back into its own format."""

import logging
import time
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import Any

from ...errors import DatasetError
from ...service.defaults import checked_layer
from ...service.parameters import Parameters
from ...settings import Settings
from ...text.codes import language_name
from ...text.segments import Segment, plain
from ...translation.detection import detect
from ..files import replaced
from ..flags import parameters_flag
from .glossary import read_glossary
from .job import FLAGS, TranslationJob
from .outcomes import has_words, translate_segments
from .reading import read_document

__all__ = ["TranslationJob", "run_translation"]

logger = logging.getLogger(__name__)


async def run_translation(settings: Settings, job: TranslationJob) -> int:
    """Translate a file, and return how many segments failed and stay as they were."""
    given = _parameters(job)
    _check_target(job)
    document, began = read_document(job), time.monotonic()
    if job.src_lang == "auto":
        given["src_lang"] = _detected(document.segments)
    outcomes = await translate_segments(
        settings, document.segments, Parameters.model_validate(given)
    )
    for place, outcome in zip(document.places, outcomes, strict=True):
        level = logging.ERROR if outcome.segment is None else logging.WARNING
        for note in outcome.notes:
            logger.log(level, "%s, %s: %s", job.source, place, note)
    failed = sum(outcome.segment is None for outcome in outcomes)
    if failed and failed == sum(map(has_words, document.segments)):
        raise DatasetError(f"nothing could be translated, so {job.target} is not written")
    content = document.write([outcome.segment for outcome in outcomes])
    for warning in document.warnings:
        logger.warning("%s: %s", job.source, warning)
    _check_target(job)  # it may have appeared meanwhile
    with replaced(job.target.resolve()) as unfinished:
        unfinished.write_bytes(content)
    logger.info("Wrote %s in %.1f s", job.target, time.monotonic() - began)
    if failed:
        logger.error("%d of %d segments failed, and are not translated", failed, len(outcomes))
    return failed


def _check_target(job: TranslationJob) -> None:
    """Raise now what would otherwise stop the writing after all the work."""
    try:
        if job.target.exists():
            if job.source.exists() and job.target.samefile(job.source):
                raise DatasetError("IN and OUT are the same file")
            if not job.target.is_file():
                raise DatasetError(f"OUT must be a file, which {job.target} is not")
            if not job.overwrite:
                raise DatasetError(f"{job.target} exists; give --overwrite to replace it")
            job.target.open("ab").close()
        TemporaryFile(dir=job.target.resolve().parent).close()
    except (OSError, RuntimeError) as error:  # the second is for links that form a loop
        cause = getattr(error, "strerror", error)
        raise DatasetError(f"cannot write {job.target}: {cause}") from error


def _parameters(job: TranslationJob) -> dict[str, Any]:
    given = parameters_flag(job.parameters)
    if name := next((name for name in FLAGS if name in given), None):
        raise DatasetError(f"--parameters has `{name}`; give {FLAGS[name]} instead")
    glossary = read_glossary(job.glossary, job.src_lang, job.tgt_lang) if job.glossary else None
    flags = {"src_lang": job.src_lang, "tgt_lang": job.tgt_lang, "glossary": glossary}
    for name, value in flags.items():
        given |= {} if value is None else checked_layer({name: value}, FLAGS[name])
    return given


def _detected(segments: Sequence[Segment]) -> str:
    """By samples from all over, since a file may open with a title or names."""
    samples = segments[:: 1 + len(segments) // 40]
    language = detect(" ".join(plain(each)[:400] for each in samples)).language
    logger.info("The source seems to be in %s", language_name(language))
    return language
