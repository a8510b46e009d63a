"""What `torch.cuda` says of the pretend card, its pinned memory, and its graphs."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch._dynamo  # it asks the real `torch.cuda` while it is imported
from torch.utils._device import _device_constructors

from tests.cuda.pretend.card import current

_empty = torch.empty


class Pool:
    """Graphs' scratch memory, which is taken for as long as any of them lives."""

    scratch = torch.empty(0)


class Graph:
    """Launches on fixed buffers, so that a stale input shows as a wrong answer."""

    def replay(self):
        card = current()
        card.check_alive()
        card.counts.update(replays=1, graphed=len(self.tape))
        for name, work in self.tape:
            card.launched[name] += 1
            if card.computes:
                work()


class Event:
    """A place in the card's queue of work."""

    def __init__(self):
        self._card = current()
        self._mark = self._card.stream.mark()

    def synchronize(self):
        self._card.check_alive()
        self._card.stream.wait(self._mark)


def _synchronize(*_):
    current().transfer()
    current().stream.wait()


@contextmanager
def capture(graph, pool=None, **_):
    card, graph.pool = current(), pool or Pool()
    card.counts["captures"] += 1
    _empty_cache()
    card.tape = graph.tape = []
    try:
        yield
    finally:
        card.tape = None
    if (peak := card.reserved - card.used) > len(graph.pool.scratch):
        graph.pool.scratch = torch.empty(peak, dtype=torch.uint8, device="meta")
        card.hold(graph.pool.scratch)


def _empty_cache():
    current().reserved = current().used


def _empty_or_pinned(*sizes, pin_memory=False, **options):
    tensor = _empty(*sizes, **options)
    if pin_memory:
        tensor.untyped_storage().pinned = True
    return tensor


def install():
    _device_constructors()  # `with torch.device(...)` must remember the real `empty`
    torch.empty = _empty_or_pinned
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "a pretend card",
        "get_device_capability": lambda *_: current().capability,
        # Triton's interpreter gets bfloat16 wrong.
        "is_bf16_supported": lambda **_: current().capability >= (8, 0) and not current().computes,
        "mem_get_info": lambda *_: (current().total - current().reserved, current().total),
        "empty_cache": _empty_cache,
        "synchronize": _synchronize,
        "utilization": lambda *_: round(100 * current().stream.busy_share()),
        "current_stream": lambda *_: SimpleNamespace(record_event=Event),
        "is_current_stream_capturing": lambda: current().tape is not None,
        "graph_pool_handle": Pool,
        "CUDAGraph": Graph,
        "graph": capture,
    }
    answers |= dict.fromkeys(("_lazy_init", "set_device", "manual_seed_all"), lambda *_: None)
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
