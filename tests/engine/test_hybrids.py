"""Models with windows or recurrent layers, on the real CPU kernels and in small pools."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest

from tests import tiny
from tokenmill.contracts import Beams, Failed, Finished, Request, Reused, Sampling, Started
from tokenmill.engine.drafter import ModelDrafts
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine
from tokenmill.grammar import grammar_source
from tokenmill.grammar.compiler import GrammarCompiler
from tokenmill.models.network import PoolSizes
from tokenmill.service.model import load_model
from tokenmill.settings import Settings
from tokenmill.text.tokenizer import Tokenizer

pytest.importorskip("numba")
CELLS, WINDOW_CELLS, STATES = 330, 50, 14
KINDS = ["qwen3_5", "lfm2_moe", "granite4", "gemma4_e", "gpt_oss", "gemma3"]


def backend_of(folder, **settings):
    return load_model(Settings(model_id=str(folder), device="cpu", threads=2, **settings)).backend


def cramped(folder, **settings):
    def divide(budget, free, limits, fixed, rewind):
        costs = limits.costs
        return PoolSizes(
            CELLS, WINDOW_CELLS * bool(costs.window), STATES * bool(costs.state) + rewind
        )

    with patch("tokenmill.backends.paged.divide", divide):
        return backend_of(folder, max_batch_size=6, max_batch_prefill_tokens=13, **settings)


def run(backend, *requests):
    """Each request's events."""
    engine, events = Engine(backend), [[] for _ in requests]
    for request, own in zip(requests, events, strict=True):
        engine.add(Job(request, own.append))
    finish(engine, Counter())
    return events


def finish(engine, seen):
    for _ in range(5000):
        if engine.idle:
            return
        step(engine, seen)
    raise AssertionError("the engine makes no progress")


def step(engine, seen):
    report = engine.step()
    seen.update(accepted=report.accepted, rejected=report.drafted - report.accepted)
    seen.update(retried=report.failed_batches, crowded=report.jobs > 2)


def cached(events):
    return max(each.cached_tokens for each in events if isinstance(each, Started | Reused))


@cache
def grammar():
    """Of the tokens 7, 8 and 9, which are the bytes 3, 4 and 5, with stretches that it forces."""
    source = grammar_source("regex", r"(\x03[\x03\x04]\x04\x03\x03|\x04{1,2}\x05)+")
    return GrammarCompiler(Tokenizer(tiny.tokenizer()), tiny.VOCABULARY).compile(source, False)


def random_request(dice, earlier):
    """It may continue an earlier prompt or reply, or part from one. Few tokens make drafts."""
    start = dice.choice([[], *earlier[-4:]])
    start = start[: dice.choice([90, dice.randrange(90)])]
    prompt = start + dice.choices([7, 8, 9, tiny.EOS], [5, 5, 5, 1], k=dice.choice([1, 6, 40]))
    width, beams = dice.choice([1, 1, 1, 2, 3]), dice.random() < 0.5
    request = Request(
        prompt,
        dice.choice([1, 6, 45]),
        search=Beams(width) if beams and width > 1 else Sampling(dice.randrange(99), 0.5),
        sequences=width,
        end_tokens=dice.choice([frozenset(), frozenset({9})]),
        logprobs="raw",
        keep_output=True,
        owner=dice.choice("aab"),
        message_ends=[place for place, token in enumerate(prompt, 1) if token == tiny.EOS],
    )
    if dice.random() < 0.3 and not request.end_tokens:
        request = replace(request, grammar=grammar().start(()), logprobs="final")
    bias = {7: 13.0, 8: 12.0, 9: 10.0}
    return replace(request, constraints=replace(request.constraints, logit_bias=bias))


def failing_now_and_then(backend, dice):
    """A batch that fails does so after it has written all that it writes."""
    whole = backend.run

    def run(leases):
        outcomes = whole(leases)
        if len(leases) > 1 and dice.random() < 0.05:
            raise RuntimeError("out of memory")
        return outcomes

    return patch.object(backend, "run", run)


def assert_nothing_is_held(backend):
    assert backend.cell_usage()[0] == 0
    assert [used for used, _, _ in backend.bounded_usage().values()] == [0]
    backend.cache.pool.give_back(backend.cache.take(backend.limits.cells))  # evicts everything
    assert [idle for _, idle, _ in backend.bounded_usage().values()] == [0]
    if states := backend.bounded.states:
        assert len(set(states._free)) == len(states._free) == states.size
        assert not backend.bounded.prefilling


@patch.multiple("tokenmill.runtime.paged", STRIDE=8, PLENTY=CELLS // 2)
@patch("tokenmill.engine.drafter.logger.exception", pytest.fail)
@pytest.mark.parametrize("variant", KINDS)
def test_no_company_cache_or_draft_changes_a_bit_and_nothing_stays_held(
    checkpoint, tmp_path, variant
):
    folder, seen = checkpoint(variant), Counter()
    plain = backend_of(folder, prefix_cache_tokens=0, speculate=0, max_batch_prefill_tokens=500)
    backend = cramped(folder, draft_model_id=tiny.blurred(folder, tmp_path))
    for seed in range(6):
        dice, earlier, jobs = random.Random(seed), [], {}
        engine = Engine(backend, backend.draft_model if seed % 2 else None)
        with failing_now_and_then(backend, dice):
            for _ in range(14):
                request = random_request(dice, earlier)
                ((*_, expected),) = run(plain, request)
                earlier.append([*request.prompt, *(t.id for t in expected.completions[0].tokens)])
                engine.add(job := Job(request, (events := []).append))
                jobs[job] = expected, events
                for _ in range(dice.choice([0, 0, 3, 40])):
                    step(engine, seen)
                if dice.random() < 0.1:
                    (victim := dice.choice([*jobs])).cancel()
                    del jobs[victim]
            finish(engine, seen)
        for job, (expected, events) in jobs.items():
            assert isinstance(expected, Finished)
            assert not [event.error for event in events if isinstance(event, Failed)]
            assert events[-1] == expected  # with every log-probability
            seen.update(preempted=job.preempted_at is not None, cached=cached(events))
        assert_nothing_is_held(backend)
        assert_nothing_is_held(backend.draft_model)
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("variant", ["qwen3_5", "granite4", "gemma4_e"])
def test_a_draft_model_that_is_taken_back_goes_on_from_the_right_place(checkpoint, variant):
    """It is the model itself. So its drafts are all right, unless a lookup's were used instead."""
    backend = backend_of(checkpoint(variant), draft_model_id=str(checkpoint(variant)))
    request, seen = Request([*range(260, 290)], 200, logprobs="raw"), Counter()
    engine = Engine(backend, backend.draft_model)
    engine.add(Job(request, lambda _: None))

    def spoiled(self, draft, row, honest=ModelDrafts.extend):
        honest(self, draft, row)
        if len(draft.ids) > 2 and row.length % 2:
            seen["spoiled"] += 2
            draft.ids[-2:] = 3, 3

    with (
        patch.object(ModelDrafts, "extend", spoiled),
        patch("tokenmill.engine.lookup.WORTH_CHECKING", 2),
        patch.multiple("tokenmill.engine.drafter", WORTH_CHECKING=0, WORTH_DRAFTING=0),
    ):
        finish(engine, seen)
    assert seen["rejected"] == seen["spoiled"] > 0


@pytest.mark.parametrize("variant", ["qwen3_5", "gemma4_e"])
def test_jobs_that_arrive_together_compute_their_common_start_once(checkpoint, variant):
    backend = backend_of(checkpoint(variant), max_batch_prefill_tokens=32)
    requests = [Request([*range(100, 300), *[ending] * 30], 2) for ending in range(5, 10)]
    assert sorted(map(cached, run(backend, *requests))) == [0, 200, 200, 200, 200]


def test_a_place_where_one_prompt_parted_is_there_for_the_next(checkpoint):
    backend = backend_of(checkpoint("qwen3_5"))
    requests = [Request([*range(100, 300), *[ending] * 60], 2) for ending in range(5, 8)]
    assert [cached(*run(backend, each)) for each in requests] == [0, 0, 200]


@patch("tokenmill.backends.paged.CPU_CACHE_BYTES", 1)
def test_many_chats_keep_their_windows_on_a_cpu(checkpoint):
    backend, prompts = backend_of(checkpoint("gemma3")), [[first] * 60 for first in range(5, 11)]
    for prompt in prompts:
        run(backend, Request(prompt, 1))
    assert [cached(*run(backend, Request([*each, 4, 4], 1))) for each in prompts] == [60] * 6


@patch("tokenmill.runtime.windows.MARGIN", 0)
def test_a_window_that_is_used_outlasts_newer_ones(checkpoint):
    backend, system = cramped(checkpoint("gemma3")), [*range(100, 140)]
    run(backend, Request(system, 1))
    hits = [cached(*run(backend, Request([*system, *[n] * 12], 1))) for n in range(5, 25)]
    assert hits == [40] * 20


@patch("tokenmill.backends.paged.CPU_SNAPSHOT_BYTES", 1)
def test_a_cache_size_in_tokens_does_not_lift_the_limit_on_snapshots(checkpoint):
    backend = backend_of(checkpoint("lfm2"), prefix_cache_tokens=2000)
    run(backend, *(Request([first] * 30, 2) for first in range(5, 35)))
    assert backend.bounded_usage()["states"][1] == 16


def test_a_step_that_is_planned_again_keeps_its_draft(checkpoint):
    backend = backend_of(checkpoint("qwen3_5"), draft_model_id=str(checkpoint("qwen3_5")))
    engine = Engine(backend, backend.draft_model)
    engine.add(job := Job(Request([*range(260, 290)], 200), lambda _: None))
    engine.step()
    with patch.multiple("tokenmill.engine.drafter", WORTH_CHECKING=0, WORTH_DRAFTING=0):
        drafts = [engine.scheduler.schedule() and job.draft for _ in range(2)]
    assert drafts[0] == drafts[1]
    assert engine.step().accepted == len(drafts[0]) == 7


def test_a_long_job_holds_only_its_window(checkpoint):
    backend, most = cramped(checkpoint("gemma3")), 0
    engine = Engine(backend)
    engine.add(Job(Request([*range(100, 300)], 100), lambda _: None))
    while not engine.idle:
        engine.step()
        most = max(most, backend.bounded_usage()["window_cells"][0])
    assert most == backend.limits.costs.window - 1


def test_one_owner_cannot_keep_all_the_states_from_another(checkpoint):
    engine, events = Engine(cramped(checkpoint("qwen3_5"))), []
    engine.add(Job(Request([5], 50, search=Beams(6), owner="a"), lambda _: None))
    engine.step()
    engine.add(Job(Request([6] * 9, 1, owner="b"), events.append))
    engine.step()
    assert isinstance(events[-1], Finished)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_skips_its_last_layers_gives_the_same_bits(checkpoint, kind):
    backend = backend_of(checkpoint(kind), max_batch_prefill_tokens=13, prefix_cache_tokens=0)
    prompts = [[*range(5, 5 + length)] for length in (40, 3, 29)]
    requests = [Request(prompt, 4, logprobs="raw") for prompt in prompts]
    scoring = [replace(each, prompt_logprobs=True) for each in requests]  # which needs every row
    for skipping, whole in zip(run(backend, *requests), run(backend, *scoring), strict=True):
        assert skipping[-1].completions == whole[-1].completions
