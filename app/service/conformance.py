"""The check of a finished reply against the parts of its schemas that no grammar enforced."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import GenerationError
from ..text.grammar import schema_in
from .calls import Answer
from .parameters import Parameters

_PROGRAM = Path(__file__).parents[1] / "text" / "breaches.py"
_PATIENCE = 30  # seconds on the clock, where the program cannot limit its own processor time


def check_conformance(merged: Parameters, answers: Sequence[Answer]) -> None:
    """Raise if a whole value breaks its schema. One that was cut has a warning instead."""
    if not (values := [each for answer in answers for each in _values(merged, answer)]):
        return
    try:
        printed = subprocess.run(
            [sys.executable, _PROGRAM],
            input=json.dumps(values).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=_PATIENCE,
            start_new_session=True,
            check=True,
        ).stdout
    except subprocess.SubprocessError as error:
        raise GenerationError(
            "the output could not be validated, since its schema costs too much; simplify it"
        ) from error
    if printed:
        tool, breach = json.loads(printed)
        raise GenerationError.about(
            "{what} breaks a part of {field} that cannot be enforced while the model writes: "
            "{breach}",
            "tools" if tool else "grammar",
            what=f"the call of `{tool}`" if tool else "the output",
            breach=breach,
        )


def _values(merged: Parameters, answer: Answer) -> Iterator[tuple[str | None, Any, Any]]:
    """Each value that is whole, with its tool's name and its schema."""
    schemas = {tool.function.name: tool.function.parameters for tool in merged.tools or ()}
    texts: list[tuple[str | None, Any, str]] = [
        (call.name, schemas.get(call.name), call.arguments) for call in answer.tool_calls
    ]
    if (spec := merged.grammar) and spec.type != "regex" and not answer.tool_calls:
        texts.append((None, schema_in(spec.type, spec.value), answer.text))
    for name, schema, text in texts:
        with suppress(json.JSONDecodeError):
            yield name, schema or {}, json.loads(text)
