"""Word documents, as a format."""

from docx.oxml.ns import qn

from ...text.segments import plain
from ..files import Language, SourceFile, Translations
from .archive import MOST_UNPACKED, Archive
from .paragraphs import read_paragraph
from .rewriting import rewrite

__all__ = ["MOST_UNPACKED", "read"]

_UNREAD = {"chart+xml": "charts", "diagramData+xml": "SmartArt", "/xhtml+xml": "embedded pages"}


def read(data: bytes, target: Language) -> SourceFile:
    """Every paragraph of the body, the headers, the footers, the notes and the comments."""
    archive = Archive(data)
    paragraphs, places = [], []
    for name, tree in archive.stories.items():
        part = name.rpartition("/")[2].removesuffix(".xml")
        for number, element in enumerate(tree.iter(qn("w:p")), 1):
            if paragraph := read_paragraph(element):
                paragraphs.append(paragraph)
                opening = " ".join(plain(paragraph.segment)[:40].split())
                places.append(f"{part}, paragraph {number} ({opening!r})")

    def write(translations: Translations) -> bytes:
        for paragraph, translation in zip(paragraphs, translations, strict=True):
            if translation and translation != paragraph.segment:
                rewrite(paragraph, translation, target)
        return archive.packed()

    return SourceFile([each.segment for each in paragraphs], places, write, _left_out(archive))


def _left_out(archive: Archive) -> list[str]:
    kinds = archive.types.values()
    unread = {what for end, what in _UNREAD.items() if any(it.endswith(end) for it in kinds)}
    warnings = [f"the text in {what} is not translated" for what in sorted(unread)]
    if any(tree.find(f".//{qn('w:dataBinding')}") is not None for tree in archive.stories.values()):
        warnings.append("text that Word fills in from the document's properties is not translated")
    return warnings
