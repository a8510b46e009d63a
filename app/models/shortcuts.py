"""transformers, imported without two costs that do nothing for a config or a tokenizer.

They are over a second of every start. Neither shortcut changes what transformers gives, and with a
version that is laid out otherwise they only save nothing.
"""

import hashlib
import marshal
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub.constants import HF_ASSETS_CACHE

_UTILITIES, _SCAN = "transformers.utils.import_utils", "create_import_structure_from_path"
_ACTIVATIONS = "transformers.activations"
_ONE_AT_A_TIME = threading.Lock()


def import_transformers() -> None:
    with _ONE_AT_A_TIME:
        sys.meta_path.insert(0, names := _KeptNames())
        try:
            import_module("transformers.models")
        finally:
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not names]
            if names.scan:
                setattr(sys.modules[_UTILITIES], _SCAN, names.scan)
        _put_off_activations()


class _KeptNames:
    """What transformers' models export, kept on disk. It would read all their sources, twice."""

    def __init__(self) -> None:
        self.scan: Any = None
        self._names: Any = None

    def find_spec(self, *_: object) -> None:
        """Finds nothing. It is the one way in between the scan's definition and its first use."""
        if not self.scan and (scan := getattr(sys.modules.get(_UTILITIES), _SCAN, None)):
            self.scan = scan
            setattr(sys.modules[_UTILITIES], _SCAN, self._scan)

    def _scan(self, path: str | Path) -> Any:
        if not Path(path).as_posix().removesuffix("/__init__.py").endswith("transformers/models"):
            return self.scan(path)
        self._names = self._names or self._recalled(Path(str(path).removesuffix("__init__.py")))
        return self._names

    def _recalled(self, folder: Path) -> Any:
        """The file starts with a checksum of the rest, and of the sources' sizes and times."""
        sources = repr([*_stamps(folder), *_stamps(folder.with_name("utils"))]).encode()
        file = Path(HF_ASSETS_CACHE, "tokenmill", "transformers-names")
        with suppress(OSError):
            kept = file.read_bytes()
            if hashlib.sha256(sources + kept[32:]).digest() == kept[:32]:
                return marshal.loads(kept[32:])
        names = self.scan(folder)
        with suppress(OSError, ValueError):
            data = marshal.dumps(names)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(hashlib.sha256(sources + data).digest() + data)
        return names


def _stamps(folder: "os.PathLike[str]") -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry)


class _Table(Mapping[str, Any]):
    """`ACT2FN`, imported when it is first read."""

    def __getitem__(self, name: str) -> Any:
        return _activations().ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        yield from _activations().ACT2FN

    def __len__(self) -> int:
        return len(_activations().ACT2FN)


class _StandIn(ModuleType):
    """The module of activations, which gives way to the real one when asked for more."""

    ACT2FN = _Table()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_activations(), name)


def _put_off_activations() -> None:
    """The configs' validators import `ACT2FN`, and so torch.distributed and SymPy. Few read it."""
    sys.modules.setdefault(_ACTIVATIONS, _StandIn(_ACTIVATIONS))
    try:
        with suppress(ImportError):
            import_module("transformers.utils.type_validators")
    finally:
        _drop_stand_in()


def _drop_stand_in() -> None:
    if isinstance(sys.modules.get(_ACTIVATIONS), _StandIn):
        del sys.modules[_ACTIVATIONS]


def _activations() -> ModuleType:
    _drop_stand_in()
    return import_module(_ACTIVATIONS)
