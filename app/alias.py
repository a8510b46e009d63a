"""The package's earlier name: `app.x` is the very same module as `tokenmill.x`.

A wheel also installs this file as `app.py`. In a checkout, `app/__init__.py` runs it.
"""

import runpy
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_loader
from pathlib import Path
from types import ModuleType


class AliasLoader(SourceFileLoader):
    """The finder and loader of `app.*`. It knows each module's file, for `python -m app.probe`."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if not (name.startswith("app.") and sys.modules.get("app") is sys.modules["tokenmill"]):
            return None
        real = find_spec(name.replace("app", "tokenmill", 1))
        return spec_from_loader(name, cls(name, real.origin)) if real and real.origin else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(self.name.replace("app", "tokenmill", 1))


def take_the_name() -> None:
    """Python would prefer us to a user's own `app/` that has no `__init__.py`, so we give way."""
    folders = [Path(entry, "app").absolute() for entry in sys.path]
    theirs = [str(f) for f in folders if any(f.glob("*.py")) and not (f / "__init__.py").exists()]
    if theirs:
        sys.modules["app"] = package = ModuleType("app")
        package.__path__ = theirs
    else:
        sys.modules["app"] = import_module("tokenmill")
        sys.meta_path.insert(0, AliasLoader)


if __name__ == "__main__":
    runpy.run_module("tokenmill", run_name="__main__")
elif __name__ in ("app", "app.alias"):
    take_the_name()
