"""Child processes, such as Neuron's compilers, which must not outlive us or keep our sockets."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

Descriptors = Callable[[], Iterable[int]]

_guards: list[Descriptors] = []


@contextmanager
def supervised(sockets: Descriptors = tuple) -> Iterator[None]:
    """Within this, a forked child drops these sockets, heeds signals, and ends when we do."""
    _guards.append(sockets)
    try:
        yield
    finally:
        _guards.remove(sockets)


def children() -> set[psutil.Process]:
    return {*psutil.Process().children(recursive=True)}


def end_children(spared: Iterable[psutil.Process] = ()) -> None:
    for child in children().difference(spared):
        with suppress(psutil.Error):
            child.kill()


def _in_child() -> None:
    if not _guards:
        return
    with open(os.devnull) as nothing:  # noqa: PTH123
        for sockets in _guards:
            for descriptor in sockets():  # not closed, since objects still hold these numbers
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _guards[:] = [tuple]
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    end_children()
    os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
