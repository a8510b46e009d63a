"""Speculation: cheap guesses at a job's next tokens, which one step of the model checks at once."""

from .drafter import Drafter

__all__ = ["Drafter"]
