"""The sampler's Triton kernels keep and draw the tokens that plain torch does on the CPU."""

import numpy as np
import pytest
import torch

from tests.cuda.test_answers import ON_A_GPU
from tokenmill.kernels.ranking import IN_TORCH, Entries
from tokenmill.kernels.transfers import Transfers

pytestmark = pytest.mark.gpu
SIZES = [1, 300, 20_001, *[151_936, 262_144] * ON_A_GPU]


@pytest.fixture
def ranking():
    from tokenmill.kernels.cuda.ranking import CudaRanking

    return CudaRanking()


def rows_of_scores(size):
    """Flat and peaked rows, one of many ties, a masked one, and extreme ones, all too wide."""
    scores = torch.randn(8, size + 3) * torch.tensor([0.1, 1, 4, 20, 2, 3, 1e30, 1e-30])[:, None]
    scores[4] = scores[4].round()
    scores[5, 1:][torch.rand(size + 2) < 0.99] = -torch.inf
    return scores


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mass", [1e-9, 0.5, 0.95])
def test_the_nucleus_is_the_fewest_tokens_that_reach_its_mass(ranking, size, mass):
    whole = rows_of_scores(size)
    scores, on_card = whole[:, :size], whole.cuda()
    ranking.keep_nucleus(on_card[:, :size], torch.full((8,), mass, dtype=torch.float64).cuda())
    kept = on_card.cpu()
    assert torch.equal(kept[:, size:], whole[:, size:])
    floor = kept[:, :size].nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
    assert torch.equal(kept[:, :size], scores.masked_fill(scores < floor, -torch.inf))
    probabilities = scores.double().softmax(1)
    assert ((probabilities * (scores >= floor)).sum(1) > mass - 1e-5).all()
    assert ((probabilities * (scores > floor)).sum(1) < mass + 1e-5).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("uniform", [0, 0.37, 0.6, 1 - 2**-48])
def test_a_draw_inverts_the_cumulative_distribution(ranking, size, uniform):
    whole, uniforms = rows_of_scores(size), torch.full((8,), uniform, dtype=torch.float64)
    tokens = ranking.draw(whole.cuda()[:, :size], uniforms.cuda()).cpu()
    probabilities = whole[:, :size].double().softmax(1)
    own, through = (each.gather(1, tokens) for each in (probabilities, probabilities.cumsum(1)))
    assert (own > 0).all()
    assert ((through - own < uniform + 2e-6) & (uniform - 2e-6 < through)).all()


@pytest.mark.parametrize("score", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_ends_with_a_token_of_the_vocabulary(ranking, score):
    scores, half = torch.full((2, 300), score), torch.full((2,), 0.5, dtype=torch.float64)
    scores[1, 7] = 0
    ranking.keep_nucleus(on_card := scores.cuda(), half.cuda())
    tokens = ranking.draw(on_card, half.cuda()).cpu()
    assert ((tokens >= 0) & (tokens < 300)).all()
    assert score != -torch.inf or tokens[1] == IN_TORCH.draw(scores, half)[1] == 7


def test_a_token_is_penalized_once_however_often_it_was_seen(ranking):
    def penalized(scores, ranking):
        seen, transfers, dice = Entries(), Transfers(scores.device), np.random.default_rng(0)
        for row, count in {0: 5000, 2: 0, 3: 1, 5: 1500, 6: 70}.items():
            seen.add(row, dice.integers(0, 900, count, np.int32))
        seen.put(transfers, np.array([1.3, 9, 9, 0.5, 9, 2, 1e30, 9], np.float32))
        transfers.send()
        with np.errstate(over="ignore"):
            ranking.penalize_repeats(scores[:, :1000], seen)
        return scores.cpu()

    scores = rows_of_scores(1000)
    torch.testing.assert_close(penalized(scores.cuda(), ranking), penalized(scores, IN_TORCH))
