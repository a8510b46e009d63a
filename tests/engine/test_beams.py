import math

import pytest

from tests import oracle, tiny

DOT, SEMICOLON, P, Q = (tiny.token(piece) for piece in ".;pq")
PROMPT = [tiny.BOS, P, Q]


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
def test_with_many_endings_and_penalties_beams_equal_transformers(
    shared, checkpoint, length_penalty, early_stopping
):
    folder, ends = checkpoint("llama"), list(range(300, 330))
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 14, "min_new_tokens": 2}
    options |= {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    options |= {"length_penalty": length_penalty, "early_stopping": early_stopping}
    ours = shared(folder, quantize="none").details(PROMPT, eos_tokens=ends, **options)["sequences"]
    theirs = oracle.generate(folder, PROMPT, eos_token_id=ends, **options)
    assert [beam["token_ids"] for beam in ours] == [ids for ids, _ in theirs]
    assert [beam["score"] for beam in ours] == pytest.approx([s for _, s in theirs], rel=1e-4)


def test_masks_and_end_tokens_leave_no_filler_beams(small):
    masks = sorted(set(range(tiny.VOCABULARY)) - {DOT, SEMICOLON, P, Q})
    options = {"num_beams": 32, "num_return_sequences": 32, "eos_tokens": [".", ";"]}
    beams = small.details(PROMPT, mask_tokens=masks, max_new_tokens=2, **options)["sequences"]
    possible = [[DOT], [SEMICOLON], *([a, b] for a in (P, Q) for b in (DOT, SEMICOLON, P, Q))]
    assert sorted(beam["token_ids"] for beam in beams) == sorted(possible)
    assert all(math.isfinite(beam["score"]) for beam in beams)
    assert [beam["score"] for beam in beams] == sorted((b["score"] for b in beams), reverse=True)
    assert "." in [beam["generated_text"] for beam in beams]
    assert "every token" in small.refusal(
        PROMPT, mask_tokens=list(range(tiny.VOCABULARY)), **options
    )


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_constraints_hold_in_every_mode(small, mode):
    masks = sorted(set(range(tiny.VOCABULARY)) - {P, Q, DOT})
    ids = small.ids(
        [5],
        mask_tokens=masks,
        eos_tokens=["."],
        min_new_tokens=5,
        logit_bias={str(DOT): 50},
        **mode,
    )
    assert set(ids[:5]) <= {P, Q}
    assert ids[5:] == [DOT]
    stopped = small.generate(
        [5], mask_tokens=[*masks, DOT], stop=["qp", "pq", "pp", "qq"], details=True, **mode
    )
    assert stopped["details"]["finish_reason"] == "stop_sequence"
    assert len(stopped["generated_text"]) == 2
    assert "no token to choose" in small.refusal(
        [5], mask_tokens=masks, no_repeat_ngram_size=1, **mode
    )


def test_a_search_loop_continues_from_its_cached_prompt(small):
    prompt = small.encode("the kettle is on and the tea is green")
    options = {"num_beams": 32, "num_return_sequences": 32, "eos_tokens": [".", ";"]}
    first = small.details(prompt, **options)["sequences"]
    second = small.details(prompt + first[3]["token_ids"], **options)
    assert len({tuple(beam["token_ids"]) for beam in second["sequences"]}) == 32
    assert second["timings"]["cached_tokens"] >= len(prompt)


def test_best_of_answers_with_the_likeliest_sample(small):
    details = small.details("the", best_of=4, do_sample=True, seed=1)
    means = [
        sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"])
        for each in (details, *details["best_of_sequences"])
    ]
    assert len(set(means)) == 4
    assert means[0] == max(means)
