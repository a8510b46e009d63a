"""`Submission`: the block within which a call runs."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from ..service.updates import Updates


class Submission:
    """An `async with` that admits a call. `admit` puts on a stack what leaving must undo.

    This is no `asynccontextmanager`, because a loop that ends closes all its generators in any
    order, and one of those fails if it is closed before the stream that is inside it.
    """

    def __init__(self, admit: Callable[[ExitStack], Awaitable[Updates]]) -> None:
        self._admit = admit

    async def __aenter__(self) -> Updates:
        with ExitStack() as stack:
            updates = await self._admit(stack)
            self._leaving = stack.pop_all()
        return updates

    async def __aexit__(self, *_: object) -> None:
        self._leaving.close()
