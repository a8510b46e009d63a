"""A download's size and progress, as lines of the log."""

import io
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

POLL_SECONDS, LINE_SECONDS = 0.2, 5.0


def _size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} KB"


@contextmanager
def logged_progress(name: str, missing_bytes: Callable[[], int]) -> Iterator[Any]:
    """Yields a `tqdm_class` for the hub's library. Files that are already here log nothing.

    That library learns a file's size only as it begins the file, so `missing_bytes` gives the sum.
    """
    bars: list[Any] = []
    began, over = time.monotonic(), threading.Event()

    class Counter(tqdm):  # type: ignore[type-arg]
        """A bar that draws nothing."""

        monitor_interval = 0

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*arguments, **options)
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            pass

    def most(field: str) -> float:
        # One bar counts the bytes that have arrived, and one those that are written.
        return max((getattr(bar, field) or 0 for bar in bars if bar.unit == "B"), default=0)

    def report() -> None:
        while not most("total"):
            if over.wait(POLL_SECONDS):
                return
        size = most("total")
        with suppress(Exception):  # the download itself will say what is wrong
            size = max(size, missing_bytes())
        if not over.is_set():
            logger.info("Downloading %s of %s", _size(size), name)
        last = most("n")
        while not over.wait(LINE_SECONDS):
            size, done = max(size, most("total")), most("n")
            share, rate, last = min(100, 100 * done // size), (done - last) / LINE_SECONDS, done
            logger.info("Downloading %s: %d%% of %s, %s/s", name, share, _size(size), _size(rate))

    if logger.isEnabledFor(logging.INFO):
        threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield Counter
    finally:
        over.set()
        for bar in bars:  # or each would keep a line of the terminal from later bars
            bar.close()
    if size := most("total"):
        logger.info("Downloaded %s of %s in %.1f s", _size(size), name, time.monotonic() - began)
