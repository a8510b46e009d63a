"""What `tokenmill translate` was asked to do."""

from dataclasses import dataclass
from pathlib import Path

# The parameters that have a flag of their own.
FLAGS = {"src_lang": "--from", "tgt_lang": "--to", "glossary": "--glossary", "format": "--format"}


@dataclass(frozen=True, slots=True)
class TranslationJob:
    """The command's arguments."""

    source: Path
    target: Path
    tgt_lang: str
    src_lang: str | None = None
    format: str | None = None
    glossary: Path | None = None
    parameters: str = "{}"
    encoding: str | None = None
    overwrite: bool = False
    fuzzy: bool = False
