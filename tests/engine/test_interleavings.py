"""Random admissions, forks, drafts, cancellations and evictions, on real leases and cells.

In place of a network, each cell records the history that it was computed for.
"""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.contracts import (
    Beams,
    Candidates,
    Failed,
    Finished,
    Limits,
    Outcome,
    Request,
    Sampling,
    Started,
)
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine
from tokenmill.runtime.cells import CellPool
from tokenmill.runtime.paged import CellLease
from tokenmill.runtime.prefix import PrefixCache

CELLS = 150


class Ledger:
    def __init__(self, step_tokens=9, drafts=3, cached=60):
        self.limits = Limits(200, 199, 5, CELLS, 8, step_tokens, draft_tokens=drafts)
        self.cache, self.contents = PrefixCache(CellPool(CELLS), cached), {}

    def admit(self, request, rows):
        lease = CellLease(request, rows, self.cache)
        return lease if lease.reserve() else lease.close()

    def run(self, leases):
        views = [
            (lease, cells, (lease.request.owner, *lease.ids_between(row, 0, len(cells))))
            for lease in leases
            for row, cells in zip(lease.rows, lease.planned_table.tolist(), strict=False)
        ]
        for lease, cells, history in views:
            for position in range(lease.computed, len(cells)):
                self.contents[cells[position]] = history[: position + 2]
        for _, cells, history in views:
            assert [self.contents[cell] for cell in cells] == [
                history[: i + 2] for i in range(len(cells))
            ]
        return [
            Outcome([self._choices(lease, row) for row in lease.rows if lease.outputs])
            for lease in leases
        ]

    def _choices(self, lease, row):
        choices = []
        for ahead in range(lease.outputs):
            history = [*lease.request.prompt, *row.ids, *lease.draft[:ahead]]
            dice = random.Random(str((row.index, history[-3:], len(history) // 16)))
            scores = sorted((-dice.random() for _ in range(5)), reverse=True)
            choices.append(Candidates(dice.sample(range(5), 5), scores))
        return choices


@st.composite
def requests(draw):
    width, beams = draw(st.sampled_from([1, 1, 2, 3])), draw(st.booleans())
    prompt = [0] * draw(st.integers(1, 12)) + draw(st.lists(st.integers(0, 1), max_size=12))
    return Request(
        prompt,
        draw(st.sampled_from([1, 5, 40, (CELLS - len(prompt)) // width])),
        search=Beams(width) if beams and width > 1 else Sampling(0),
        sequences=width,
        end_tokens=draw(st.sampled_from([frozenset(), frozenset({4})])),
        owner=draw(st.sampled_from("ab")),
    )


def finish(engine):
    for _ in range(5000):
        if engine.idle:
            return
        engine.step()
    raise AssertionError("the engine makes no progress")


def alone(request):
    events, engine = [], Engine(Ledger(step_tokens=500, drafts=0, cached=0))
    engine.add(Job(request, events.append))
    finish(engine)
    return events[-1]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(requests(), st.integers(0, 30), st.none() | st.integers(0, 9)), max_size=8)
)
def test_no_cell_leaks_or_is_wrongly_shared_and_no_answer_changes(script):
    ledger, jobs, cancelled = Ledger(), {}, set()
    engine = Engine(ledger)
    for request, steps, victim in script:
        events = []
        jobs[job := Job(request, events.append)] = events
        engine.add(job)
        for _ in range(steps):
            engine.step()
        if victim is not None and victim < len(jobs):
            cancelled.add(list(jobs)[victim])
            list(jobs)[victim].cancel()
    finish(engine)
    for job, events in jobs.items():
        assert not [event for event in events if isinstance(event, Failed)]
        if job not in cancelled:
            assert isinstance(events[-1], Finished)
            assert events[-1] == alone(job.request)
    assert sorted(ledger.cache.take(CELLS).tolist()) == list(range(CELLS))


def ending_order(first, stream_of_others):
    """Which jobs have finished by the time that `first` has, while one more arrives each step."""
    engine, ended = Engine(Ledger()), []

    def add(name, request):
        engine.add(Job(request, lambda event: isinstance(event, Finished) and ended.append(name)))

    add("other", stream_of_others)
    add("first", first)
    for _ in range(200):
        add("other", stream_of_others)
        engine.step()
        if "first" in ended:
            break
    return ended


def test_a_wide_search_is_not_starved_by_small_requests():
    assert "first" in ending_order(Request([0], 5, search=Beams(8)), Request([1], 6))


def test_a_long_prompt_is_not_starved_by_short_ones():
    assert "first" in ending_order(
        Request([2] * 100, 1), Request([1, 3] * 4, 1, prompt_logprobs=True)
    )


def test_short_requests_overtake_a_long_beam_search():
    assert ending_order(Request([0], 20, search=Beams(4)), Request([1], 2)).index("first") > 10


def test_variants_of_the_model_share_no_cached_prefix():
    engine, events = Engine(Ledger()), []
    for variant in ("a", "b", "a"):
        engine.add(Job(Request([1] * 9, 1, variant=variant), events.append))
        finish(engine)
    assert [event.cached_tokens for event in events if isinstance(event, Started)] == [0, 0, 8]
