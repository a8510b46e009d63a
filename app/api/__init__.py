"""`LLM` and `AsyncLLM`: the one way in, for routes, for `tokenmill batch` and for programs."""

from .asynchronous import AsyncLLM
from .blocking import LLM
from .handler import HandlerHost

Host = AsyncLLM | HandlerHost  # what a server has behind its routes

__all__ = ["LLM", "AsyncLLM", "HandlerHost", "Host"]
