"""Drafts under grammars and from earlier outputs save steps, change nothing, and leak nothing."""

import gc
import time
import weakref
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from llguidance import LLParserLimits

from tests import tiny
from tests.engine.test_batching import answer
from tests.engine.test_draft_models import ACCEPTED, DRAFTED
from tests.engine.test_hybrids import backend_of, run
from tests.engine.test_interleavings import Ledger, alone
from tests.serving import serve
from tests.text.test_grammar import compiled, vocabulary
from tokenmill.contracts import Constraints, Finished, Request, Row, Sampling, Token
from tokenmill.engine.draft import Draft
from tokenmill.engine.job import Job
from tokenmill.engine.lookup import KEPT_KEYS, KEPT_TOKENS, EarlierOutputs, Lookup
from tokenmill.engine.loop import Engine
from tokenmill.engine.scheduler import MASK_SECONDS
from tokenmill.errors import InvalidRequestError
from tokenmill.grammar.compiler import _Parser

# No token comes twice, so that the reply gives lookup nothing to find in itself.
NOVEL = {"max_new_tokens": 40, "ignore_eos": True, "no_repeat_ngram_size": 1, "do_sample": False}
RECORDS = {
    "type": "array",
    "items": {
        "properties": {"the kettle": {"type": "boolean"}, "tea": {"enum": ["red", "green", 1]}},
        "required": ["the kettle", "tea"],
    },
    "minItems": 3,
}


def drafts_for(client, text, key="", **parameters):
    """How many tokens were drafted for a request, and how many of those were accepted."""
    client.headers["authorization"] = f"Bearer {key}".strip()
    before = np.array([client.metric(DRAFTED), client.metric(ACCEPTED)])
    client.text(text, **NOVEL | parameters)
    return tuple([client.metric(DRAFTED), client.metric(ACCEPTED)] - before)


def looked_up(prompt, first, grammar=None, earlier=()):
    lookup = Lookup(Request(prompt, 99), np.array(earlier, np.int32))
    row = replace(Row().extended(Token(first), 0), grammar=grammar)
    lookup.extend(draft := Draft(7, vocabulary()[0].size, {tiny.EOS}, grammar, 60), row)
    return draft.ids


def test_the_longest_match_is_followed_up_to_an_end_token():
    start = [*range(10, 30)]
    prompt = [*start, 40, 41, 42, tiny.EOS, 43, 29, 50, *start[:-1]]
    assert looked_up(prompt, 29) == looked_up(start[:-1], 29, earlier=prompt[:-19]) == [40, 41, 42]
    assert looked_up([29, 50, 29, 51], 29) == []


def test_forced_tokens_are_a_draft_and_a_grammar_chooses_among_matches():
    the, red, green, tea, kettle = map(tiny.token, ["▁the", "▁red", "▁green", "▁tea", "▁kettle"])
    grammar = compiled(" the (red|green) tea", "regex").start([tiny.EOS])
    assert looked_up([5], 6, grammar) == [the]
    assert looked_up([the, green, 5, 6, the, kettle, 5], 6, grammar) == [the, green, tea]
    assert looked_up([the, red, 5, 6, the, kettle, 5], 6, grammar) == [the, red, tea]


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"seed": 1, "temperature": 1.5, "top_n_tokens": 3},
        {"seed": 2, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"seed": 3, "temperature": 1, "stop": ["1}"], "banned_strings": ["red", "\n"]},
        {"seed": 4, "temperature": 1, "max_new_tokens": 17},
    ],
)
def test_a_schema_is_drafted_and_no_bit_changes(small, shared, checkpoint, style):
    plain, before = shared(checkpoint("mistral"), speculate=0), small.metric(ACCEPTED)
    held = {"grammar": {"type": "json", "value": RECORDS}, "max_new_tokens": 90} | style
    for text in ("rain", "night", "rain"):
        assert answer(small, text, **held) == answer(plain, text, **held)
    assert small.metric(ACCEPTED) > before + 15


def test_only_the_same_owner_drafts_from_an_output(checkpoint):
    with serve(checkpoint("mistral"), api_key="a:one,b:two,a:rotated") as client:
        first, other, again = (drafts_for(client, "tea", key) for key in ("one", "two", "rotated"))
    assert (first, other, again[1] > 25) == ((0, 0), (0, 0), True)


def test_no_output_is_kept_without_the_prefix_cache(checkpoint):
    with serve(checkpoint("mistral"), prefix_cache_tokens=0) as client:
        assert [drafts_for(client, "tea") for _ in range(2)] == [(0, 0)] * 2


def test_no_output_is_kept_that_a_memory_had_a_part_in(checkpoint, tmp_path):
    with serve(checkpoint("mistral"), backend="memory", data_dir=tmp_path) as client:
        reads = {"memory_id": "m", "update_rule": "none"}
        counts = [drafts_for(client, "tea", **each) for each in (reads, reads, {}, {})]
    assert (counts[:3], counts[3][1] > 25) == ([(0, 0)] * 3, True)


def test_earlier_outputs_are_apart_and_bounded():
    earlier, request = EarlierOutputs(), Request([1], 1, keep_output=True, owner="a")
    embedded = replace(request, embeddings=np.zeros((1, 2), np.float32))
    for each in (request, embedded, replace(request, keep_output=False)):
        earlier.add(each, [7, 8])
    for start in (0, 5 * KEPT_TOKENS):
        earlier.add(other := replace(request, owner="b"), range(start, start + 2 * KEPT_TOKENS))
    earlier.add(other, [3])
    assert earlier.of(other).tolist() == [*range(6 * KEPT_TOKENS + 1, 7 * KEPT_TOKENS), 3]
    assert earlier.of(request).tolist() == [7, 8]
    assert not any(len(earlier.of(each)) for each in (embedded, replace(request, variant="x")))
    owners = [replace(request, owner=str(name)) for name in range(KEPT_KEYS + 9)]
    for each in owners:
        earlier.add(each, [7])
    assert sum(len(earlier.of(each)) for each in owners) == KEPT_KEYS


def test_a_mask_is_computed_once_and_not_kept():
    first, the = compiled("( the)+", "regex").start([tiny.EOS]), tiny.token("▁the")
    draft = Draft(3, tiny.VOCABULARY, (), first, 60)
    assert [draft.add(token) for token in (the, 5, the)] == [True, False, True]
    with patch.object(_Parser, "allowed_after", pytest.fail):
        mask = weakref.ref(first.after(the).after(the).allowed())
    del draft
    gc.collect()
    assert mask() is None


@pytest.mark.parametrize("limit", [{"max_lexer_states": 60}, {"step_lexer_fuel": 300}])
def test_a_draft_that_is_too_much_for_a_grammar_harms_no_job(checkpoint, limit):
    """Only the branch of `b` is too costly, and an error there ruins the lexer of every job."""
    a, b, c = map(tiny.token, "abc")
    backend, broken = backend_of(checkpoint("mistral"), speculate=32), []

    def misled(self, draft, row):
        while draft.add(b):
            pass
        broken.append(draft.broke_grammar)
        return 0

    def ends(*wishes):
        requests = [
            Request([5], 60, constraints=Constraints({a: 60, x: 50}), grammar=grammar.start(()))
            for x in wishes
        ]
        return [events[-1] for events in run(backend, *requests)]

    with patch("tokenmill.grammar.compiler._LIMITS", LLParserLimits(**limit)):
        grammar = compiled("a(c+|b{3}[b-z]*b[b-z]{40})", "regex")
        with patch.object(Lookup, "extend", misled):
            finished = ends(c, c)
        (failed,) = ends(b)
        finished += ends(c)
    assert any(broken)
    assert isinstance(failed.error, InvalidRequestError)
    for each in finished:
        assert [token.id for token in each.completions[0].tokens] == [a, *[c] * 59]


def test_a_job_does_not_fail_for_the_lexer_states_of_earlier_ones(checkpoint):
    backend = backend_of(checkpoint("mistral"), speculate=0)
    letters = Constraints({tiny.token(each): 60 for each in "ab"})
    with patch("tokenmill.grammar.compiler._LIMITS", LLParserLimits(max_lexer_states=400)):
        grammar = compiled("[ab]*a[ab]{20}", "regex")
        first = grammar.matcher
        for seed in range(12):
            options = {"search": Sampling(seed, 100.0), "constraints": letters}
            (events,) = run(backend, Request([5], 30, grammar=grammar.start(()), **options))
            assert isinstance(events[-1], Finished)
    assert grammar.matcher is not first


class Costly:
    """A grammar that allows anything, and takes its time over each new state."""

    def __init__(self, seconds, masks):
        self.seconds, self.masks, self.ready = seconds, masks, False

    def allowed(self):
        if not self.ready:
            self.masks.append(self)
            time.sleep(self.seconds)
        self.ready = True
        return np.ones(5, np.bool_)

    def after(self, _):
        return Costly(self.seconds, self.masks)


@pytest.mark.parametrize(("share", "most"), [(1.1, 1), (0.4, 3)])
def test_the_masks_of_drafts_share_the_calls_time(share, most):
    request, masks, events = Request([0, 1, 2] * 9, 12), [], []
    engine, counts = Engine(Ledger(drafts=7, step_tokens=99)), []
    engine.add(Job(replace(request, grammar=Costly(share * MASK_SECONDS, masks)), events.append))

    def endless(self, draft, row):
        while draft.add(0):
            pass
        return 0

    with patch.object(Lookup, "extend", endless):
        while not engine.idle:
            engine.step()
            counts.append(len(masks))
            masks.clear()
    assert max(counts) <= most
    assert events[-1] == alone(request)
