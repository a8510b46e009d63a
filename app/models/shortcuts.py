"""transformers, imported without two costs that do nothing for a config or a tokenizer.

They are a second of every start. Neither shortcut changes what transformers gives, and with a
version that is laid out otherwise they only save nothing.
"""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_ACTIVATIONS = "transformers.activations"
_ONE_AT_A_TIME = threading.Lock()


def import_transformers() -> None:
    import transformers

    with _ONE_AT_A_TIME:
        _scan_models_once(Path(transformers.__file__).with_name("models"))
        _put_off_activations()


def _scan_models_once(folder: Path) -> None:
    """The package has read every model's source for its names, and `models` would do so again."""
    utilities: Any = import_module("transformers.utils.import_utils")
    if scan := getattr(utilities, "create_import_structure_from_path", None):
        own_file = str(folder / "__init__.py")  # it remembers the answer, but under the folder
        utilities.create_import_structure_from_path = lambda x: scan(folder if x == own_file else x)
        try:
            import_module("transformers.models")
        finally:
            utilities.create_import_structure_from_path = scan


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
