"""Steps the engine in this process, with no service and no HTTP."""

import time
from collections.abc import Sequence
from typing import Any

from tokenmill.backends.base import Backend
from tokenmill.contracts import Event, Failed, Request
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine


def step_times(backend: Backend[Any], requests: Sequence[Request]) -> list[float]:
    events: list[Event] = []
    engine, times = Engine(backend), []
    for request in requests:
        engine.add(Job(request, events.append))
    while not engine.idle:
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    for event in events:
        if isinstance(event, Failed):
            raise event.error
    return times
