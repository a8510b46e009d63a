"""The parts of the docs that come from the code. `make docs` writes them."""

import re
from pathlib import Path

from tokenmill.service.parameters import Parameters
from tokenmill.settings import grouped_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def values(schema):
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(values(x) for x in members if x.get("type") != "null"))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    bounds = [
        f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if schema.get(key, 1e9) < 1e9
    ]
    return " ".join([schema.get("type", "object"), ", ".join(bounds)]).strip()


def parameters():
    fields = Parameters.model_json_schema()["properties"].items()
    rows = [[f"`{name}`", values(field), field["description"]] for name, field in fields]
    return table(["Parameter", "Values", "Meaning"], rows)


def default(value):
    return (
        ""
        if value in (None, "", (), {})
        else f"`{str(value).lower() if isinstance(value, bool) else value}`"
    )


def settings():
    sections = []
    for heading, fields in grouped_settings().items():
        rows = [
            [f"`{name.upper()}`", default(field.default), field.description]
            for name, field in fields.items()
        ]
        sections.append(f"## {heading}\n\n{table(['Setting', 'Default', 'Meaning'], rows)}")
    return "\n\n".join(sections)


def example():
    return f"```python\n{(ROOT / 'examples/plain_backend.py').read_text()}```"


def refreshed(text):
    parts = {part.__name__: part for part in (parameters, settings, example)}
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{parts[found[1]]()}\n<!-- end -->",
        text,
        flags=re.S,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text()))
