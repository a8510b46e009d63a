"""What programs can depend on: routes, fields, flags, metrics and Python names.

`surface.json` holds this for the released code. At a release, write it again with
`python -m tests.released.surface > tests/released/surface.json`. It imports by the name `app`,
which every release has.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re

from app import cli
from app.launcher import FOREIGN_NAMES
from app.settings import Settings
from tests.serving import serve

MODULES = ["app.contracts", "app.errors", "app.service.calls"]
NAMES = [
    "app.backends.base:Backend",
    "app.backends.decoder:DecoderBackend",
    "app.backends.memory:MemoryBackend",
    "app.backends.neuron:NeuronBackend",
    "app.backends.seq2seq:Seq2SeqBackend",
    "app.backends.transformers:TransformersBackend",
    "app.cli:main",
    "app.launcher:load_settings",
    "app.main:create_app",
    "app.models.checkpoint:Checkpoint",
    "app.runtime.lease:RowLease",
    "app.runtime.sampler:choose",
    "app.service.parameters:Parameters",
    *(
        f"app.service.facade:Service.{name}"
        for name in ("start", "generate", "run", "drain", "stop")
    ),
    "app.settings:Settings",
    # What it takes to fill in a `Call`, and to read a `Reply`.
    "app.telemetry.latency:Exchange",
    "app.telemetry.latency:JobRecord",
    "app.text.chat:Conversation",
    "app.text.chat:Message",
    "app.text.transcript:Piece",
]
STORED = "tests/released/stored"


def defined_in(module_name):
    module = pkgutil.resolve_name(module_name)
    homes = {name: getattr(value, "__module__", "") for name, value in vars(module).items()}
    return [name for name, home in homes.items() if home == module.__name__]


def members(value):
    if hasattr(value, "model_fields"):
        return list(value.model_fields)
    return [name for name in dir(value) if not name.startswith("_")]


def arguments(value):
    """Each argument's name, followed by `?` if it has a default."""
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(value).parameters.values()
        return [p.name + "?" * (p.default is not p.empty) for p in parameters]


def python_surface():
    found = {f"names {module}": defined_in(module) for module in MODULES}
    classes = [f"{module}:{name}" for module in MODULES for name in defined_in(module)]
    for name in NAMES + classes:
        value = pkgutil.resolve_name(name)
        callables = {name: value}
        if inspect.isclass(value):
            if issubclass(value, Exception):
                found[f"bases {name}"] = [base.__name__ for base in value.__mro__[1:-3]]
                continue
            found[f"members {name}"] = members(value)
            if hasattr(value, "model_fields"):
                continue
            methods = inspect.getmembers(value, inspect.isroutine)
            callables |= {f"{name}.{key}": each for key, each in methods if key[0] != "_"}
        for key, each in callables.items():
            if names := arguments(each):
                found[f"arguments {key}"] = names
    return found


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
        return python_surface() | command_surface() | http_surface(client)


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps({key: " ".join(names) for key, names in surface(folder).items()}, indent=1)
        )
