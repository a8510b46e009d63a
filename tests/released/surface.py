"""What clients and operators depend on: routes, fields, flags, variables and metrics.

`surface.json` holds this for the released code. At a release, write it again with
`python -m tests.released.surface > tests/released/surface.json`.
"""

import contextlib
import io
import json
import re

from tests.serving import serve
from tokenmill import cli
from tokenmill.launcher import FOREIGN_NAMES
from tokenmill.settings import Settings

STORED = "tests/released/stored"


def fields(schema, models, path=""):
    """The dotted path of every field that a JSON Schema allows."""
    if "$ref" in schema:
        schema = models[schema["$ref"].rpartition("/")[2]]
    for name, field in schema.get("properties", {}).items():
        yield path + name
        yield from fields(field, models, f"{path}{name}.")
    for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        if each:
            yield from fields(each, models, path)


def http_surface(client):
    schema = client.get("/openapi.json").json()
    found = {
        "metrics": re.findall(r"^# TYPE (t\w+)(?<!_created) ", client.get("/metrics").text, re.M)
    }
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            names = [each["name"] for each in operation.get("parameters", ())]
            sides = {"<": operation.get("requestBody"), ">": operation["responses"].get("200")}
            for side, message in sides.items():
                for content in (message or {}).get("content", {}).values():
                    names += fields(content["schema"], schema["components"]["schemas"], side)
            found[f"route {method.upper()} {path}"] = sorted(set(names))
    return found


def command_surface():
    found = {"variables": [name.upper() for name in (*Settings.model_fields, *FOREIGN_NAMES)]}
    for command in ("serve", "batch", "bench"):
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            cli.run([command, "--help"])
        found[f"flags {command}"] = sorted(set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.M)))
    return found


def surface(data_dir):
    with serve(f"{STORED}/model", data_dir=data_dir) as client:
        return command_surface() | http_surface(client)


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps({key: " ".join(names) for key, names in surface(folder).items()}, indent=1)
        )
