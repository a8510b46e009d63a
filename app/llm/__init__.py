"""`LLM` and `AsyncLLM`: the one way in, for protocols, for `tokenmill batch` and for programs."""

from .asynchronous import AsyncLLM
from .blocking import LLM

__all__ = ["LLM", "AsyncLLM"]
