"""Random admissions, forks, drafts, cancellations and evictions, on real leases and cells.

In place of a network, each cell records the history that it was computed for.
"""

import random
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.contracts import (
    Beams,
    Candidates,
    Failed,
    Finished,
    Limits,
    Outcome,
    Progress,
    Request,
    Sampling,
    Started,
)
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine
from tokenmill.engine.scheduler import MASK_SECONDS
from tokenmill.runtime.cells import CellPool, PrefixCache
from tokenmill.runtime.paged import CellLease

CELLS = 150


class Ledger:
    def __init__(self, step_tokens=9, drafts=3, cached=60, errs_every=0):
        self.limits = Limits(200, 199, 5, CELLS, 8, step_tokens, draft_tokens=drafts)
        self.cache, self.contents = PrefixCache(CellPool(CELLS), cached), {}
        self.errs_every, self.computed = errs_every, 0

    def admit(self, request, rows):
        lease = CellLease(request, rows, self.cache)
        return lease if lease.reserve() else lease.close()

    def run(self, leases):
        assert sum(lease.request.width for lease in leases) <= self.limits.rows
        views = [
            (lease, cells, (lease.request.owner, *lease.ids_between(row, 0, len(cells))))
            for lease in leases
            for row, cells in zip(lease.rows, lease.planned_table.tolist(), strict=False)
        ]
        for lease, cells, history in views:
            for position in range(lease.computed, len(cells)):
                self.contents[cells[position]] = history[: position + 2]
                self.computed += 1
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
            ids = dice.sample(range(5), 5)
            if self.errs_every and len(history) % self.errs_every == 0:
                ids.reverse()
            choices.append(Candidates(ids, scores))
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
        keep_output=True,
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


@patch.multiple("tokenmill.runtime.paged", STRIDE=8, PLENTY=CELLS // 2, WORTH_WAITING=3)
@patch("tokenmill.engine.drafter.logger.exception", pytest.fail)
@settings(max_examples=40)
@given(
    st.lists(st.tuples(requests(), st.integers(0, 30), st.none() | st.integers(0, 9)), max_size=8),
    st.sampled_from([None, 0, 1, 4]),
)
def test_no_cell_leaks_or_is_wrongly_shared_and_no_answer_changes(script, draft_errs_every):
    ledger, drafting, jobs, cancelled = Ledger(), Ledger(errs_every=draft_errs_every), {}, set()
    engine = Engine(ledger, None if draft_errs_every is None else drafting)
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
    for model in (ledger, drafting):
        assert sorted(model.cache.take(CELLS).tolist()) == list(range(CELLS))


@patch("tokenmill.runtime.paged.WORTH_WAITING", 4)
@pytest.mark.parametrize("apart", [0, 1, 3])
def test_a_common_prefix_is_computed_once_while_its_requests_run(apart):
    ledger, common = Ledger(step_tokens=10), [2, 3] * 10
    engine, asked = Engine(ledger), {}
    for ending in range(4):
        request = Request([*common, ending, 0], 12)
        engine.add(Job(request, asked.setdefault(ending, (request, []))[1].append))
        for _ in range(apart):
            engine.step()
    finish(engine)
    assert [events[-1] for _, events in asked.values()] == [alone(r) for r, _ in asked.values()]
    own = Ledger(step_tokens=10, cached=0)
    for request, _ in asked.values():
        (engine := Engine(own)).add(Job(request, lambda _: None))
        finish(engine)
    assert ledger.computed <= own.computed - 3 * len(common)


def test_a_failing_draft_model_changes_no_answer(caplog):
    class Broken(Ledger):
        def run(self, leases):
            raise RuntimeError("out of memory")

    request, events, broken = Request([0, 1], 20), [], Broken()
    engine = Engine(Ledger(), broken)
    engine.add(Job(request, events.append))
    finish(engine)
    assert events[-1] == alone(request)
    assert caplog.text.count("The draft model failed") == 1
    assert len(broken.cache.take(CELLS)) == CELLS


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


def steps_to_first_token(hog, short, ledger, warm_up):
    """The steps that `short` waits beside one call, after which both must still end rightly."""
    engine, events, results = Engine(ledger), [], [[] for _ in hog]
    for request, result in zip(hog, results, strict=True):
        engine.add(Job(request, result.append, call="hog"))
    for _ in range(warm_up):
        engine.step()
    engine.add(Job(short, events.append))
    steps = 0
    while steps < 5000 and not any(isinstance(event, Progress) for event in events):
        steps += 1
        engine.step()
    finish(engine)
    assert [each[-1] for each in (*results, events)] == list(map(alone, (*hog, short)))
    return steps


@given(st.lists(requests(), min_size=1, max_size=6), st.integers(0, 60))
def test_a_short_request_starts_within_a_few_steps_of_any_call_of_another_owner(hog, warm_up):
    hog = [replace(request, owner="hog") for request in hog]
    assert steps_to_first_token(hog, Request([3, 3], 2), Ledger(), warm_up) <= 4


@pytest.mark.parametrize(
    ("hog", "warm_up"),
    [
        ([Request([0], 15, search=Beams(8), owner="hog")] * 3, 2),  # all rows
        ([Request([2] * 145, 5, owner="hog")], 1),  # all cells
        ([Request([0], 30, search=Beams(4))] * 6, 2),  # the same owner, between prompts
    ],
)
def test_no_limit_of_the_engine_keeps_a_short_request_waiting(hog, warm_up):
    ledger = Ledger()
    if len(hog) == 6:
        ledger.cache = PrefixCache(CellPool(4 * CELLS), 0)
    assert steps_to_first_token(hog, Request([3, 3], 2), ledger, warm_up) <= 3


def test_a_job_that_needs_the_whole_pool_outlasts_another_owners_stream():
    first = Request([2] * 100, 50, owner="a")
    engine, ended = Engine(Ledger(step_tokens=64)), []
    engine.add(Job(first, lambda event: isinstance(event, Finished) and ended.append(event)))
    for _ in range(400):
        if len(engine.scheduler.waiting) < 2:
            engine.add(Job(Request([1] * 20, 10, owner="b"), lambda _: None))
        engine.step()
    assert ended == [alone(first)]


def test_slow_masks_sit_steps_out_and_change_nothing():
    class Slow:
        def allowed(self):
            time.sleep(1.1 * MASK_SECONDS)

        def after(self, _):
            return self

    request, events = Request([0], 3, search=Beams(4)), []
    engine = Engine(Ledger(drafts=0))
    engine.add(Job(replace(request, grammar=Slow()), events.append))
    engine.add(Job(Request([1], 99), lambda _: None))
    jobs = [engine.step().jobs for _ in range(9)]
    assert (jobs, events[-1]) == ([2, 1, 1, 1, 2, 1, 1, 1, 2], alone(request))
