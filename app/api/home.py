"""Where a loaded model can be called from: one process, and one event loop at a time."""

import asyncio
import os
import threading

from ..errors import UnavailableError


class Home:
    """The process that has a model's threads, and the event loop that they report to."""

    def __init__(self) -> None:
        self._process: int | None = None  # not before the first call, which may follow a fork
        self._loop: asyncio.AbstractEventLoop | None = None
        self._moving = threading.Lock()

    @property
    def forked(self) -> bool:
        """Whether this is a child's copy, which has none of the threads."""
        return self._process not in (None, os.getpid())

    def check_process(self) -> None:
        if self.forked:
            raise UnavailableError(
                "this model was loaded before a fork, and its threads stayed in the parent; load "
                "one in each process, or call it from threads, which share its batches"
            )

    def move_here(self, busy: bool) -> bool:
        """Take the running loop, and say whether it is new. `busy`: the last one has calls."""
        self.check_process()
        with self._moving:
            if (here := asyncio.get_running_loop()) is (last := self._loop):
                return False
            if last and (last.is_running() or (busy and not last.is_closed())):
                raise UnavailableError(
                    "this AsyncLLM is in use on another event loop; to share a model among loops "
                    "or threads, use LLM"
                )
            self._process, self._loop = os.getpid(), here
            return True
