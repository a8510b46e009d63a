"""tokenmill: a self-hosted text-generation service, and the library behind it."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["LLM", "AsyncLLM", "__version__"]

if __name__ != "tokenmill":  # a second copy would have classes of its own
    raise ImportError(f"this package is imported as `tokenmill`, not as `{__name__}`")

if TYPE_CHECKING:
    from .llm import LLM, AsyncLLM
else:

    def __getattr__(name: str) -> object:
        """Import them on first use, so that the health probe and `--version` stay quick."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".llm", __name__), name)
