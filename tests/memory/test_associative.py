"""The `associative` rule against a slow, plain version on transformers."""

from functools import partial

import numpy as np
import pytest
import torch

from tests import oracle
from tests.serving import together
from tokenmill.contracts import Slots
from tokenmill.kernels import slots as kernel
from tokenmill.kernels.cpu import caching, catalog
from tokenmill.kernels.cpu.ranking import CpuRanking
from tokenmill.kernels.ranking import Ranking
from tokenmill.memory.slots import REFERENCE
from tokenmill.memory.store import Address

TEXT = "the kettle is green and my cat is red."
READ = {"memory_id": "a", "update_rule": "none", "temperature": 0}


def plain_mixture(probabilities, cosines, tokens, threshold):
    weights = (20 * cosines - threshold).exp()
    weights = torch.zeros_like(probabilities).index_add(0, tokens, weights / (1 + weights.sum()))
    model = (1 - 0.3 * weights.sum()) * probabilities
    mixed, may_lead = model + 0.3 * weights, (model == model.max()) | (weights > 2 / 3)
    mixed = torch.where(may_lead, mixed, mixed.minimum(model.clamp(min=0.99 * model.max())))
    return mixed / mixed.sum()


@pytest.mark.parametrize("ranking", [Ranking, partial(CpuRanking, 2)])
def test_the_read(ranking):
    tokens, states = torch.randint(30, (50,)).sort().values, torch.randn(50, 24)
    mean, deviation = torch.randn(24), torch.rand(24) + 0.5
    keys, (distinct, counts) = (
        kernel.as_keys(states, mean, deviation),
        tokens.unique(return_counts=True),
    )
    arrays = (keys, distinct, counts.cumsum(0) - 1, mean, deviation)
    slots = Slots(*(each.numpy() for each in arrays), 11.0)
    hidden, logits = (
        torch.cat([states[:2], states[2:8] + torch.randn(6, 24), torch.randn(2, 24)]),
        torch.randn(10, 70),
    )
    mixed = torch.nn.functional.pad(logits, (3, 7))[:, 3:-7]  # as a padded vocabulary's rows lie
    ranking().mix_in(slots, mixed, hidden)
    cosines = kernel.as_keys(hidden, mean, deviation).double() @ keys.double().T / 24**3
    for row in range(10):
        expected = plain_mixture(logits[row].double().softmax(0), cosines[row], tokens, 11)
        torch.testing.assert_close(mixed[row].double().softmax(0), expected, rtol=1e-4, atol=0)
    assert mixed[:2].argmax(1).tolist() == tokens[:2].tolist()


@pytest.fixture(params=["mistral", "gpt_neo"], ids=["our network", "in turn"])
def taught(request, start, checkpoint):
    model = checkpoint(request.param)
    with start(model=model, memory_episodes=False, quantize="none") as client:
        client.generate(TEXT, memory_id="a", update_rule="associative")
        client.folder = model
        yield client
        client.assert_unharmed()


def test_slots_hold_the_callers_tokens_and_the_states_before_them(taught):
    (group,) = taught.llm.memories.store.read(Address("", "a")).learned.slot_groups
    ids, network = taught.encode(f"\n{TEXT}\n"), oracle.reference(taught.folder)
    assert group.tokens.tolist() == ids[-len(group.tokens) :]
    with torch.no_grad():
        hidden = network(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, :-1]
    mean, deviation, _ = taught.llm.memories.slot_maker._reference
    expected = kernel.as_keys(hidden[-len(group.tokens) :], mean, deviation).numpy()
    assert np.abs(group.keys.astype(int) - expected).max() <= 1


def test_every_search_reads_the_slots_and_the_prompts_scores_agree(taught):
    ids = taught.encode(f"\n{TEXT}")
    start, rest = ids[:-8], ids[-8:]
    options = READ | {"max_new_tokens": 8}
    for search in (
        {},
        {"num_beams": 3},
        {"temperature": 0.3, "seed": 0},
        {"grammar": {"type": "regex", "value": "[a-z .]+"}},
    ):
        assert taught.ids(start, **options | search) == rest, search
    assert taught.ids(start, use_memory=False, temperature=0, max_new_tokens=8) != rest
    scored = taught.details(ids, decoder_input_details=True, **READ)["prefill"][-8:]
    generated = [token["logprob"] for token in taught.tokens(start, **options)]
    assert [token["logprob"] for token in scored] == pytest.approx(generated, abs=0.02)


def test_answers_are_the_same_in_a_crowd_and_with_drafts(start):
    def story(client, name):
        client.generate(f"{name}: {TEXT} {TEXT}", memory_id=name, update_rule="associative")
        return client.tokens(f"{TEXT} the", **READ | {"memory_id": name}, max_new_tokens=30)

    with start(memory_episodes=False, speculate=0) as client:
        alone = [story(client, name) for name in "abcd"]
    with start(memory_episodes=False) as client:
        assert story(client, "a") == alone[0]
        assert together(*(partial(story, client, name) for name in "abcd")) == alone


def test_no_turn_waits_for_a_kernel_to_compile(start, monkeypatch):
    for each in catalog.EVERYTHING:  # earlier tests have loaded them
        monkeypatch.setattr(each, "_loaded", None)
    with start() as client:
        late = []
        monkeypatch.setattr(caching._HealingCache, "load_overload", lambda *call: late.append(call))
        client.generate(TEXT, memory_id="a")
        for search in ({}, {"num_beams": 3}, {"details": True, "decoder_input_details": True}):
            client.generate("the kettle is", **READ, **search)
    assert late == []


def test_erasing_an_episode_unlearns_it(start):
    with start(memory_recall_tokens=0) as client:
        client.generate("rain is due.", memory_id="a")
        before = client.tokens(TEXT[:12], **READ)
        client.ok("/memories/a/episodes", {"texts": [TEXT]})
        assert client.tokens(TEXT[:12], **READ) != before
        client.delete("/memories/a/episodes/2")
        assert client.tokens(TEXT[:12], **READ) == before


def test_a_long_text_leaves_its_last_tokens(start):
    with start(memory_slots=700, max_input_tokens=100) as client:
        client.ok("/memories/a/episodes", {"texts": [REFERENCE * 3], "update_rule": "associative"})
        slot_groups = client.llm.memories.store.read(Address("", "a")).learned.slot_groups
        tokens = np.concatenate([each.tokens for each in slot_groups]).tolist()
        assert tokens == client.llm.memories.slot_maker.tokens(REFERENCE * 3)[-700:]
