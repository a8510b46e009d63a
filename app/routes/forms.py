"""Forms, urlencoded or multipart, as the objects that JSON would give."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import Field, File, MultipartState, create_form_parser

from ..errors import MalformedBodyError

MOST_FIELDS = 1000


def form_fields(data: bytes, content_type: str = "") -> dict[str, Any]:
    """A field that is given several times is a list. A query string is a form too."""
    try:
        if content_type.lower().startswith("multipart/"):
            return _grouped(_parts(data, content_type))
        return _grouped(parse_qsl(data.decode(), True, errors="strict", max_num_fields=MOST_FIELDS))
    except UnicodeError:
        raise MalformedBodyError("the form must be in UTF-8") from None
    except ValueError as error:
        raise MalformedBodyError(f"the form cannot be read: {str(error)[:200]}") from None


def _parts(data: bytes, content_type: str) -> list[tuple[str, str]]:
    parts: list[tuple[str, str]] = []

    def add(field: Field) -> None:
        parts.append(((field.field_name or b"").decode(), (field.value or b"").decode()))
        if len(parts) > MOST_FIELDS:
            raise ValueError(f"it has over {MOST_FIELDS} fields")

    def refuse(file: File) -> None:
        raise ValueError(f"`{(file.field_name or b'').decode()}` must be text, not a file")

    headers, off_disk = {"Content-Type": content_type.encode()}, {"MAX_MEMORY_FILE_SIZE": math.inf}
    parser = create_form_parser(headers, add, refuse, config=off_disk)
    parser.write(data)
    if getattr(parser.parser, "state", None) != MultipartState.END:
        raise ValueError("it ends before its last boundary")
    parser.finalize()
    return parts


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: given if len(given) > 1 else given[0] for name, given in values.items()}
