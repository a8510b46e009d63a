"""A Word file's archive.

python-docx reads the XML. Its packages leave notes unread and refuse templates and macros, so the
archive is copied member by member, and only the parts that have text change.
"""

import io
import re
import zlib
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from docx.oxml.ns import nsmap
from docx.oxml.parser import parse_xml
from lxml import etree

from ...errors import DatasetError
from ..files import MOST_TEXT
from .elements import Element

MOST_UNPACKED = 512_000_000  # bytes, pictures and all

_STORY = re.compile(
    r"wordprocessingml\.(?:(?:document|template)\.main|header|footer|footnotes|endnotes|comments)\+"
    r"|ms-word\.\w+\.macroEnabled\w*\.main"
)
# Strict Open XML has the same elements under another name.
_STRICT, _USUAL = b'"http://purl.oclc.org/ooxml/wordprocessingml/main"', f'"{nsmap["w"]}"'.encode()


class Archive:
    """The members, and the trees of those that have text, which are there to be changed."""

    def __init__(self, data: bytes) -> None:
        self._members = members = _unpacked(data)
        self.types = _content_types(members)
        names = [name for name, kind in self.types.items() if _STORY.search(kind)]
        if not any(".main" in self.types[name] for name in names):
            raise DatasetError("this archive is no Word document; save it from Word as .docx")
        if sum(len(members[name][1]) for name in names) > MOST_TEXT:
            raise DatasetError(f"its text unpacks to more than {MOST_TEXT // 10**6} MB of XML")
        self.stories = {name: _parsed(name, members[name][1]) for name in names}

    def packed(self) -> bytes:
        with ZipFile(zipped := io.BytesIO(), "w") as archive:
            for name, (info, content) in self._members.items():
                tree = self.stories.get(name)
                archive.writestr(info, content if tree is None else _xml(tree, content))
        return zipped.getvalue()


def _unpacked(data: bytes) -> dict[str, tuple[ZipInfo, bytes]]:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise DatasetError("it is encrypted; save it from Word without a password")
        raise DatasetError("it is in Word's old .doc format; save it as .docx")
    if not data.startswith(b"PK"):
        kind = "RTF" if data.startswith(b"{\\rtf") else "not an archive" if data else "empty"
        raise DatasetError(f"it is {kind}, so no Word document; save it from Word as .docx")
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            infos = archive.infolist()
            if sum(info.file_size for info in infos) > MOST_UNPACKED:
                raise DatasetError(f"it unpacks to more than {MOST_UNPACKED // 10**6} MB")
            return {info.filename: (_header(info), _member(archive, info)) for info in infos}
    except (BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DatasetError(f"it is damaged or cut short: {error}") from error


def _member(archive: ZipFile, info: ZipInfo) -> bytes:
    """No more is unpacked than the stated size. If that was a lie, the checksum fails."""
    if info.flag_bits & 1:
        raise DatasetError("it is encrypted; save it from Word without a password")
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # the others unpack without a bound
        raise BadZipFile(f"{info.filename} is compressed in a way that Word does not use")
    with archive.open(info) as file:
        return file.read(info.file_size + 1)


def _header(info: ZipInfo) -> ZipInfo:
    header = ZipInfo(info.filename)
    header.compress_type, header.external_attr = info.compress_type, info.external_attr
    return header


def _content_types(members: dict[str, tuple[ZipInfo, bytes]]) -> dict[str, str]:
    """Of each member. Their names are not fixed, and their letter case does not count."""
    if (listing := "[Content_Types].xml") not in members:
        return {}
    stated = {
        (each.get("PartName") or each.get("Extension", "")).lower(): each.get("ContentType", "")
        for each in _parsed(listing, members[listing][1][:MOST_TEXT]).iterchildren("{*}*")
    }
    named = {name: stated.get(f"/{name.lower()}") for name in members}
    if not any(".main" in (kind or "") for kind in named.values()):  # .NET's is the default type
        named |= {name: stated.get("xml") for name in members if name == "word/document.xml"}
    return {name: kind for name, kind in named.items() if kind}


def _parsed(name: str, content: bytes) -> Element:
    try:
        tree = parse_xml(content.replace(_STRICT, _USUAL))
    except etree.XMLSyntaxError as error:
        raise DatasetError(f"it is damaged: {name} is not valid XML: {error.msg}") from error
    if tree.getroottree().docinfo.doctype:
        raise DatasetError(f"it is damaged: {name} has a DOCTYPE, which Word refuses")
    return tree


def _xml(tree: Element, original: bytes) -> bytes:
    content: bytes = etree.tostring(tree, encoding="UTF-8", standalone=True)
    return content.replace(_USUAL, _STRICT) if _STRICT in original else content
