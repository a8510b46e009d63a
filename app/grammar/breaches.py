"""A program that validates JSON values against their schemas, and prints the first breach.

It runs in a process that may die, since the parts of a schema that no grammar compiled can take
any time or overflow the stack. Its input is a JSON list of [name, schema, value].
"""

import json
import sys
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


def _validator(schema: Any) -> Any:
    """A keyword that fits no draft is taken out of the schema, so that the others still count."""
    while True:
        faults = []
        for draft in _DRAFTS:
            try:
                return draft(schema, validate_formats=True, offline=True)
            except jsonschema_rs.ValidationError as error:
                faults.append(error.instance_path)
        node, keywords = schema, []
        for step in faults[0]:  # in which a key such as "0" is a number
            keywords += [(node, str(step))] if isinstance(node, dict) else []
            node = node[str(step) if isinstance(node, dict) else step]
        parent, keyword = keywords[-1]  # there is none for a reference that leads nowhere
        del parent[keyword]


def breach(schema: Any, value: Any) -> str | None:
    for error in _validator(schema).iter_errors(value):
        keyword, place = error.schema_path[-1:], "/".join(map(str, error.instance_path))
        return f"`{''.join(map(str, keyword))}` at /{place[:100]}: {error.message[-200:]}"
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
