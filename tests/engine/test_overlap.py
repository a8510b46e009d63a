"""Steps that overlap give the tokens of steps that do not, whatever happens meanwhile.

The CPU's kernels stand in for a card here, since their results can be compared bit for bit.
"""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import pytest

from tests import tiny
from tests.engine.test_hybrids import CELLS, backend_of, cramped, finish, grammar, run, step
from tokenmill.contracts import Beams, Constraints, Failed, Finished, Progress, Request, Sampling
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine, Engines, check_alive
from tokenmill.runtime.paged import CellLease

BIAS = {7: 13.0, 8: 12.0, 9: 11.0}  # few tokens make for shared prefixes, drafts and stops
CONSTRAINTS = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.1, "presence_penalty": 0.5},
    {"no_repeat_ngram_size": 4},
    {"min_new_tokens": 5},
    {"mask_tokens": [8], "mask_first_tokens": [7]},
    {"banned_phrases": [[7, 7, 8], [9, 7]]},
    {"forced_tokens": {2: 20}},
]
FILTERS = [{"temperature": 0.6}, {"top_k": 2}, {"top_p": 0.8}, {"min_p": 0.2}, {"typical_p": 0.9}]


@dataclass(frozen=True)
class StopsAtThree:
    """A stop string of three equal tokens."""

    last: tuple = ()

    @property
    def matched(self):
        return len(self.last) == 3 and len({*self.last}) == 1

    def after(self, token):
        return StopsAtThree((*self.last[-2:], token))


@dataclass
class Hesitant:
    """A grammar whose masks are now and then not ready when they are first asked for."""

    grammar: object
    late: bool = False

    def allowed(self):
        if self.late:
            self.late = False
            raise TimeoutError
        return self.grammar.allowed()

    def after(self, token):
        return Hesitant(self.grammar.after(token), late=token == 9)


def some_of(dice, choices):
    return {name: x for each in choices if dice.random() < 0.25 for name, x in each.items()}


def random_request(dice, earlier, limits, longest):
    start = dice.choice([[], *earlier[-3:]])[: dice.randrange(longest)]
    prompt = start + dice.choices([7, 8, 9], k=dice.choice([1, 3, longest // 2]))
    width = dice.choice([1] * 9 + [2])
    searches = [
        Sampling(dice.randrange(99), **some_of(dice, FILTERS)),
        Beams(2) if width > 1 else None,
    ]
    request = Request(
        [tiny.PAD] if limits.encoder else prompt,
        dice.choice([1, 2, longest // 2, longest]),
        source=prompt if limits.encoder else (),
        search=dice.choice(searches),
        sequences=width,
        constraints=Constraints(BIAS, **some_of(dice, CONSTRAINTS)),
        end_tokens=dice.choice([frozenset(), frozenset(), frozenset({9})]),
        stops=dice.choice([None, None, StopsAtThree()]),
        logprobs=dice.choice(["none", "raw", "final"]),
        top_n_tokens=dice.choice([0, 2]),
        prompt_logprobs=not limits.encoder and dice.random() < 0.1,
        keep_hidden=dice.random() < 0.1,
        owner=dice.choice("aab"),
    )
    if limits.embedding_width and dice.random() < 0.1:
        vectors = np.random.default_rng(0).standard_normal((3, limits.embedding_width), np.float32)
        return replace(request, embeddings=vectors)
    if dice.random() < 0.2:
        free = {"constraints": Constraints(BIAS), "end_tokens": frozenset()}
        return replace(request, grammar=Hesitant(grammar().start(())), **free)
    return request


class AccidentError(Exception):
    pass


@contextmanager
def accidents(backend, dice, seen, odds):
    """Passes fail at any stage. One that fails at the last has written wrong keys and values."""
    launch, forward = backend.launch, backend.network.forward

    def astray(packed, transfers):
        return forward(replace(packed, ids=[30] * len(packed.ids), chosen=None), transfers)

    def fail(stage):
        seen[stage] += 1
        raise AccidentError

    def launching(leases, after):
        seen["overlapped"] += after is not None
        risky = len(leases) > 1 and dice.random() < odds
        stage = risky and dice.choice(["launch", "sample", "collect"])
        with patch.object(backend.network, "forward", astray if stage else forward):
            launched = launch(leases, after)
        if stage == "launch":
            fail(stage)
        if stage:
            setattr(launched, stage, lambda *_: fail(stage))
        return launched

    with patch.object(backend, "launch", launching):
        yield


def streamed(events, describe):
    """Each sequence's tokens so far."""
    sequences = {}
    for event in events:
        if isinstance(event, Progress):
            sequences.setdefault(event.index, []).extend(map(describe, event.tokens))
    return sequences


def exactly(token):
    return token.id, token.logprob, token.top, token.hidden is None or token.hidden.tobytes()


def compare_crowd(plain, backend, seed, seen, describe=exactly, jobs=16, longest=40, odds=0.04):
    """Run a random crowd on `backend`, and hold it to what `plain` gives each request alone."""
    dice, earlier, asked, cancelled = random.Random(seed), [], {}, {}
    engine = Engine(backend)
    with accidents(backend, dice, seen, odds):
        for _ in range(jobs):
            request = random_request(dice, earlier, backend.limits, longest)
            (expected,) = run(plain, request)
            best = [token.id for token in expected[-1].completions[0].tokens]
            earlier.append([*(request.source or request.prompt), *best])
            engine.add(job := Job(request, (events := []).append))
            asked[job] = expected, events
            for _ in range(dice.choice([0, 0, 2, longest // 4])):
                step(engine, seen)
            if dice.random() < 0.2 and (running := [*engine.scheduler.running]):
                (victim := dice.choice(running)).cancel()
                cancelled[victim] = len(asked[victim][1])
        finish(engine, seen)
    for job, (expected, events) in asked.items():
        got, wanted = streamed(events, describe), streamed(expected, describe)
        assert not [each for each in events[:-1] if isinstance(each, Finished | Failed)]
        if job in cancelled or isinstance(events[-1], Failed):
            assert len(events) == cancelled.get(job) or isinstance(events[-1].error, AccidentError)
            assert got == {index: wanted[index][: len(own)] for index, own in got.items()}
            continue
        assert got == wanted
        scored = [
            {n: describe(x) for n, x in each[-1].prompt_tokens.items()}
            for each in (events, expected)
        ]
        assert scored[0] == scored[1]
        seen[events[-1].completions[0].finish_reason] += 1
        seen["preempted"] += job.preempted_at is not None
    assert backend.cell_usage()[0] == 0
    assert not any(used for used, _, _ in backend.bounded_usage().values())


@patch.multiple("tokenmill.runtime.paged", STRIDE=8, PLENTY=CELLS // 2)
@pytest.mark.parametrize("variant", ["llama", "phi3-longrope", "t5", "qwen3_5", "gemma4_e"])
def test_no_option_cancellation_full_pool_or_failure_changes_a_bit(checkpoint, variant):
    folder, seen = checkpoint(variant), Counter()
    plain = backend_of(folder, prefix_cache_tokens=0, speculate=0)
    for speculate in (0, 3):
        backend = cramped(folder, speculate=speculate, max_input_tokens=60)
        backend.overlaps = True
        for seed in range(3):
            with patch("tokenmill.engine.scheduler.SITTING_OUT", seed / 2):
                compare_crowd(plain, backend, 3 * speculate + seed, seen, odds=0.1 * bool(seed))
        assert sorted(backend.cache.take(CELLS).tolist()) == [*range(CELLS)]
    assert seen["overlapped"] > 100
    for event in (
        "launch",
        "sample",
        "collect",
        "preempted",
        "accepted",
        "stop_sequence",
        "eos_token",
    ):
        assert seen[event], event


def overlapped_steps(backend, *requests):
    backend.overlaps, seen = True, Counter()
    with accidents(backend, random.Random(), seen, odds=0):
        run(backend, *requests)
    return seen["overlapped"]


def test_only_drafts_and_many_beams_keep_steps_from_overlapping(checkpoint):
    backend = backend_of(checkpoint("llama"))
    stream, beams = Request([7, 8], 10), Request([7], 20, search=Beams(2))
    held = replace(stream, grammar=grammar().start(()))
    assert overlapped_steps(backend, stream, held, held) == 9
    unrepeated = replace(stream, constraints=Constraints(no_repeat_ngram_size=1))
    assert overlapped_steps(backend, unrepeated) == 9
    assert overlapped_steps(backend, held) == 0
    repeating = replace(stream, max_new_tokens=60, constraints=Constraints({7: 99}))
    assert overlapped_steps(backend, repeating) <= 3
    assert overlapped_steps(backend, *[stream] * 14, beams) == 10
    assert overlapped_steps(backend, *[stream] * 4, beams) == 0


def test_a_job_that_always_fails_after_it_went_ahead_ends_with_its_error(checkpoint):
    backend = backend_of(checkpoint("llama"), speculate=0, prefix_cache_tokens=0)
    backend.overlaps, launch = True, backend.launch

    def launching(leases, after):
        launched = launch(leases, after)
        if any(lease.request.owner == "doomed" and lease.known > 5 for lease in leases):
            launched.collect = lambda: 1 / 0
        return launched

    (expected,) = run(backend, other := Request([7, 8], 12))
    with patch.object(backend, "launch", launching):
        doomed, events = run(backend, replace(other, owner="doomed"), other)
    assert isinstance(doomed[-1].error, ZeroDivisionError)
    assert events[-1] == expected[-1]


def test_the_probes_after_a_failed_step_do_not_spoil_the_next(checkpoint):
    backend = backend_of(checkpoint("llama"), speculate=0, max_batch_prefill_tokens=2)
    backend.network.decoder.embedding.tokens[50] = np.nan
    (expected,) = run(backend, request := Request([7, 8], 3, logprobs="raw"))
    backend.overlaps = True
    engine, events = Engine(backend), []
    engine.add(Job(Request([50, 7], 1), lambda _: None))  # it takes all of the first step
    engine.add(Job(replace(request, owner="other"), events.append))
    assert engine.step().all_failed
    check_alive(backend)
    finish(engine, Counter())
    assert events[-1] == expected[-1]


@pytest.mark.parametrize(("overlaps", "chunk"), [(True, 100), (True, 40), (False, 40)])
def test_an_overflow_leaves_no_cells_that_fail_other_prompts(checkpoint, tmp_path, overlaps, chunk):
    def started():
        settings = {"prefix_cache_dir": tmp_path, "max_batch_prefill_tokens": chunk}
        backend = backend_of(checkpoint("llama"), quantize="none", speculate=0, **settings)
        backend.network.decoder.embedding.tokens[50] = np.nan
        backend.overlaps = overlaps
        return backend

    shared, backend = [*range(100, 136)], started()
    ((*_, end),) = run(backend, Request([*shared, 50, *[7] * 9], 2))
    assert "non-finite" in str(end.error)
    for _ in range(2):
        ((*_, end),) = run(backend, Request([*shared, 8], 2))
        assert isinstance(end, Finished)
        backend.flush()
        backend = started()


def test_a_failure_while_planning_ahead_changes_no_answer(checkpoint):
    backend = backend_of(checkpoint("llama"), speculate=0)
    requests = [Request([7, token], 6, logprobs="raw") for token in (7, 8)]
    expected, backend.overlaps = run(backend, *requests), True
    failures, plan = [MemoryError()], CellLease.plan

    def planning(lease, *arguments):
        if lease.awaits_token and lease.rows[0].length and failures:
            raise failures.pop()
        return plan(lease, *arguments)

    with patch.object(CellLease, "plan", planning):
        assert [each[-1] for each in run(backend, *requests)] == [each[-1] for each in expected]
    assert not failures


def test_no_pass_is_launched_into_another_models_time(checkpoint):
    backend, other = (backend_of(checkpoint("llama"), speculate=0) for _ in range(2))
    backend.overlaps, seen = True, Counter()
    engines = Engines({"": backend, "other": other})
    engines.add(Job(Request([7], 200), lambda _: None))
    engines.add(beside := Job(Request([7], 5, model="other"), lambda _: None))
    with accidents(backend, random.Random(), seen, odds=0):
        while not beside.over:
            assert not seen["overlapped"]
            engines.step()
        engines.step()
    assert seen["overlapped"] == 1
