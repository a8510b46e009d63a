"""Each edit to the scores, against its counterpart in transformers or its formula."""

from functools import reduce

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.contracts import Constraints, Request, Row, Sampling, Token
from tokenmill.kernels.cpu.ranking import CpuRanking
from tokenmill.kernels.ranking import Ranking
from tokenmill.kernels.transfers import Transfers
from tokenmill.runtime.constraints import LogitEdits, Position, Rules
from tokenmill.runtime.filters import Filters, uniform

histories = st.lists(st.integers(0, 4), min_size=1, max_size=20)
seeds = st.integers(0, 1000)


@pytest.fixture(scope="module", params=["torch", "compiled"])
def ranking(request):
    return Ranking() if request.param == "torch" else CpuRanking(threads=2)


def random_scores(seed, size=3000):
    return 3 * torch.randn(1, size, generator=torch.Generator().manual_seed(seed))


def constrain(scores, request, rules, rows):
    rules.follow(rows)
    positions = [Position(request, rules, row, place, row.length) for place, row in enumerate(rows)]
    LogitEdits(positions, scores.shape[1], Transfers(scores.device)).apply(scores)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def row_of(ids):
    return reduce(lambda row, token: row.extended(Token(token), 0), ids, Row())


def constrained(scores, prompt, output, **rules):
    request = Request(prompt, 99, constraints=Constraints(**rules), end_tokens=frozenset({3}))
    constrain(scores := scores.clone(), request, Rules(request), [row_of(output)])
    return scores


@given(seeds, histories, histories)
@pytest.mark.parametrize(
    ("rules", "processor"),
    [
        ({"repetition_penalty": 1.3}, lambda _: hf.RepetitionPenaltyLogitsProcessor(1.3)),
        *[
            ({"no_repeat_ngram_size": n}, lambda _, n=n: hf.NoRepeatNGramLogitsProcessor(n))
            for n in (1, 2, 3, 5)
        ],
        ({"min_new_tokens": 9}, lambda start: hf.MinNewTokensLengthLogitsProcessor(start, 9, [3])),
        ({"mask_tokens": [1, 7]}, lambda _: hf.SuppressTokensLogitsProcessor([1, 7])),
        ({"logit_bias": {2: -4.0}}, lambda _: hf.SequenceBiasLogitsProcessor({(2,): -4.0})),
        ({"banned_phrases": [[1, 2], [4]]}, lambda _: hf.NoBadWordsLogitsProcessor([[1, 2], [4]])),
    ],
)
def test_constraints(rules, processor, seed, prompt, output):
    scores = random_scores(seed, 10)
    expected = processor(len(prompt))(torch.tensor([prompt + output]), scores.clone())
    torch.testing.assert_close(constrained(scores, prompt, output, **rules), expected)


def test_frequency_and_presence_count_the_output_alone():
    scores = constrained(
        torch.zeros(1, 4), [0, 0], [1, 1, 1, 2], frequency_penalty=0.5, presence_penalty=2
    )
    assert scores.tolist() == [[0, -3.5, -2.5, 0]]


@given(seeds)
@pytest.mark.parametrize(
    ("values", "warpers"),
    [
        ({"temperature": 0.3}, [hf.TemperatureLogitsWarper(0.3)]),
        ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
        ({"top_k": 10**6}, []),
        ({"top_p": 0.9}, [hf.TopPLogitsWarper(0.9)]),
        ({"top_p": 1e-6}, [hf.TopPLogitsWarper(1e-6)]),
        ({"min_p": 0.05}, [hf.MinPLogitsWarper(0.05)]),
        ({"typical_p": 0.6}, [hf.TypicalLogitsWarper(0.6)]),
        (
            {"temperature": 2.0, "top_k": 50, "top_p": 0.8},
            [hf.TemperatureLogitsWarper(2.0), hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_filters_even_beside_a_row_without_them(ranking, values, warpers, seed):
    scores = random_scores(seed)
    expected = hf.LogitsProcessorList(warpers)(torch.zeros(1, 1).long(), scores.clone())
    ours = torch.cat([scores, scores])
    Filters([Sampling(0, **values), Sampling(0)], Transfers(ours.device)).apply(ours, ranking)
    torch.testing.assert_close(ours, torch.cat([expected, scores]))


def test_draws_follow_the_distribution(ranking):
    wanted, count = torch.zeros(301), 20_000
    wanted[[0, 170, 300]] = torch.tensor([0.5, 0.3, 0.2])
    uniforms = doubles(*(uniform(7, index % 2, index // 2) for index in range(count)))
    shares = ranking.draw(wanted.log().repeat(count, 1), uniforms).flatten().bincount() / count
    torch.testing.assert_close(shares, wanted, atol=0.012, rtol=0)
    assert shares.count_nonzero() == 3


@given(seeds, st.integers(16, 5000), st.integers(1, 200))
def test_ranking_on_any_size_stays_within_its_rows(ranking, seed, size, count):
    whole = random_scores(seed, 3 * (size + 1)).view(3, -1)
    whole[1, ::3], whole[:, -1] = -torch.inf, 99
    scores, before = whole[:, :-1], whole[:, :-1].clone()
    assert ranking.peaks(scores).equal(before.amax(1, keepdim=True))
    values, tokens = ranking.best(scores, count)
    assert values.equal(before.topk(min(count, size)).values)
    assert before.gather(1, tokens)[values.isfinite()].equal(values[values.isfinite()])
    assert ranking.draw(scores, doubles(0, 0, 0.37)).equal(
        Ranking().draw(before, doubles(0, 0, 0.37))
    )
    torch.testing.assert_close(ranking.normalized(scores), before.log_softmax(1))
    ranking.keep_nucleus(scores, doubles(0.5, 0.9, 1e-9))
    Ranking().keep_nucleus(before, doubles(0.5, 0.9, 1e-9))
    assert scores.isinf().equal(before.isinf())
    assert (whole[:, -1] == 99).all()


@pytest.mark.parametrize("place", [0, 9, 50, 100])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_score_shows_in_the_peak_and_leads_to_no_token_outside(ranking, place, poison):
    scores = torch.cat([random_scores(0, 101), torch.full((1, 101), -torch.inf)])
    scores[0, place] = poison
    assert not ranking.peaks(scores).isfinite().any()
    ranking.keep_nucleus(scores, doubles(0.9, 0.9))
    tokens = torch.cat([ranking.draw(scores, doubles(0.5, 0.5)), ranking.best(scores, 4)[1]], dim=1)
    assert ((tokens >= 0) & (tokens < 101)).all()


@given(seeds, histories, st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), max_size=30))
@pytest.mark.parametrize("size", [1, 2, 4])
def test_rules_that_are_updated_equal_those_made_afresh(size, seed, prompt, forks):
    wanted = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "no_repeat_ngram_size": size}
    wanted |= {"banned_phrases": [[1, 2, 0]], "mask_first_tokens": [6], "mask_tokens": [7]}
    request = Request(prompt, 99, constraints=Constraints(**wanted))
    rules, rows, scores = Rules(request), [Row()], random_scores(seed, 10)
    for parent, token in forks:
        constrain(kept := scores.repeat(len(rows), 1), request, rules, rows)
        assert kept.equal(torch.cat([constrained(scores, prompt, r.ids, **wanted) for r in rows]))
        for _ in range(1 + parent % 2):  # a confirmed draft adds several tokens in a step
            rows = [
                rows[(parent + i) % len(rows)].extended(Token((token + i) % 5), 0) for i in range(3)
            ]
