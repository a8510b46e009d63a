"""Hooks: work before and after each prompt of a call, of which the service knows no more."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from ..contracts import Completion, Request
from .calls import Call, Prompt
from .prepare.prompts import EncodedPrompt
from .prepare.resolve import Resolved
from .replies import Reply


class Hook:
    """One call's hook. This base class changes nothing."""

    needs_hidden_states = False

    async def prepare(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        """Return what the model is to read. It is called for each prompt in turn."""
        return encoded

    def adjusted(self, resolved: Resolved) -> Resolved:
        """Return the parameters that the prompts are to run with, now that all are prepared."""
        return resolved

    async def finish(self, place: int, request: Request, best: Completion, reply: Reply) -> Reply:
        """Return what the caller is to get for the prompt at `place`."""
        return reply


# Its block lasts as long as the call's work, so that it can hold a lock.
OpenHook = Callable[[Call, Resolved], AbstractAsyncContextManager[Hook]]
