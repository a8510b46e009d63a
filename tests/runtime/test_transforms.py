"""Each edit to the scores, against its counterpart in transformers or its formula."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from app.contracts import Constraints, Request, Sampling
from app.runtime.constraints import Slot, constrain
from app.runtime.ranking import best
from app.runtime.sampling import draw, shape_distribution, uniform

histories = st.lists(st.integers(0, 4), min_size=1, max_size=20)
seeds = st.integers(0, 1000)


def random_scores(seed, size=3000):
    return 3 * torch.randn(1, size, generator=torch.Generator().manual_seed(seed))


def constrained(scores, prompt, output, **rules):
    request = Request(prompt, 99, constraints=Constraints(**rules), end_tokens=frozenset({3}))
    constrain(scores := scores.clone(), [Slot(request, 0, tuple(output))])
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
def test_filters_even_beside_a_row_without_them(values, warpers, seed):
    scores = random_scores(seed)
    expected = hf.LogitsProcessorList(warpers)(torch.zeros(1, 1).long(), scores.clone())
    ours = shape_distribution(torch.cat([scores, scores]), [Sampling(0, **values), Sampling(0)])
    torch.testing.assert_close(ours, torch.cat([expected, scores]))


def test_draws_follow_the_distribution():
    wanted, count = torch.tensor([0.5, 0.0, 0.3, 0.2]), 20_000
    uniforms = [uniform(7, index % 2, index // 2) for index in range(count)]
    shares = draw(wanted.log().expand(count, -1), uniforms).flatten().bincount() / count
    torch.testing.assert_close(shares, wanted, atol=0.012, rtol=0)
    assert shares[1] == 0


@given(seeds, st.integers(1, 5000), st.integers(1, 40))
def test_best_equals_topk(seed, size, count):
    scores = random_scores(seed, size)
    assert best(scores, count)[1].tolist() == scores.topk(min(count, size)).indices.tolist()
