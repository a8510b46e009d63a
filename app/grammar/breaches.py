"""A program that validates JSON values against their schemas, and prints the first breach.

It runs in a process that may die, since the parts of a schema that no grammar compiled can take
any time or overflow the stack. Its input is a JSON list of [name, schema, value].
"""

import json
import sys
from contextlib import suppress
from typing import Any

import jsonschema_rs

SECONDS = 2  # of processor time
MOST_BYTES = 1 << 30
# People write older drafts' tuples and bounds without naming a draft.
_DRAFTS = (
    jsonschema_rs.validator_for,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


def breach(schema: Any, value: Any) -> str | None:
    for draft in _DRAFTS:
        with suppress(jsonschema_rs.ValidationError):  # the schema is not of this draft
            validator = draft(schema, validate_formats=True, offline=True)
            for error in validator.iter_errors(value):
                keyword, place = error.schema_path[-1:], "/".join(map(str, error.instance_path))
                return f"`{''.join(map(str, keyword))}` at /{place[:100]}: {error.message[-200:]}"
            break
    return None


def main() -> None:
    if sys.platform == "linux":
        import resource

        limits = {"CORE": 0, "CPU": SECONDS, "DATA": MOST_BYTES}
        for name, most in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    for name, schema, value in json.load(sys.stdin.buffer):
        if found := breach(schema, value):
            json.dump([name, found], sys.stdout)
            return


if __name__ == "__main__":
    main()
