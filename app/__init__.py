"""tokenmill: a self-hosted text-generation service, and the library behind it."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["LLM", "AsyncLLM", "__version__"]

if TYPE_CHECKING:
    from .api import LLM, AsyncLLM
else:

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that the health probe and `--version` stay quick."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".api", __name__), name)
