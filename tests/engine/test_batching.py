"""On the int8 path, nothing about a request's company changes a bit of its answer."""

import time
from functools import partial

import pytest

from benchmarks.workloads import prose
from tests.serving import CHAT_MODEL, body, serve, together, wait_until

STYLES = [
    {},
    {"seed": 21, "temperature": 0.9},
    {"seed": 3, "top_p": 0.8, "repetition_penalty": 1.2, "top_n_tokens": 3},
    {"num_beams": 3, "no_repeat_ngram_size": 2},
    {"seed": 4, "typical_p": 0.7, "top_k": 40, "presence_penalty": 0.5},
    {"seed": 5, "do_sample": True, "num_return_sequences": 2, "min_p": 0.01},
    {"grammar": {"type": "regex", "value": "[a-z ]+"}},
    {"decoder_input_details": True},
]


def answer(client, text, delay=0.0, **parameters):
    time.sleep(delay)
    details = client.details(text, **parameters)
    del details["timings"]
    return details


@pytest.mark.parametrize(
    "model",
    [
        "mistral",
        "mistral-window",
        "qwen2_moe",
        "glm4_moe",
        pytest.param(CHAT_MODEL, marks=pytest.mark.slow),
    ],
)
def test_alone_in_a_crowd_cached_and_chunked(checkpoint, model):
    folder = model if "/" in model else checkpoint(model)
    cases = [(prose()[7 * i : 7 * i + 2 + 19 * i], STYLES[i % 8]) for i in range(16)]
    with serve(folder, prefix_cache_tokens=0, speculate=0) as client:
        expected = [answer(client, text, **style) for text, style in cases]
    for chunk in (7, 33):
        with serve(folder, max_batch_prefill_tokens=chunk, threads=2) as client:
            for _ in ("cold", "cached"):
                calls = [
                    partial(answer, client, text, 0.002 * i, **style)
                    for i, (text, style) in enumerate(cases)
                ]
                assert together(*calls) == expected
            assert client.metric("tokenmill_batch_size_sum") > client.metric(
                "tokenmill_batch_size_count"
            )
            assert client.metric("tokenmill_prefix_hit_tokens_total") > 0


def test_a_real_model_among_15_others(real):
    expected = answer(real, "At dusk", seed=21, temperature=0.9)
    others = [
        partial(answer, real, f"Tag k{i} k{i}", 0.02 * i, max_new_tokens=6, **STYLES[i % 6])
        for i in range(15)
    ]
    assert (
        together(partial(answer, real, "At dusk", 0.1, seed=21, temperature=0.9), *others)[0]
        == expected
    )


@pytest.mark.parametrize("style", [{}, {"seed": 1, "temperature": 0.3, "repetition_penalty": 1.01}])
def test_speculation_changes_nothing(real, shared, style):
    text = "one two three four five six seven eight. " * 3 + "one two"
    before = real.metric("tokenmill_accepted_draft_tokens_total")
    plain = shared(CHAT_MODEL, speculate=0)
    assert answer(real, text, max_new_tokens=20, **style) == answer(
        plain, text, max_new_tokens=20, **style
    )
    assert real.metric("tokenmill_accepted_draft_tokens_total") > before + 5
    assert plain.metric("tokenmill_draft_tokens_total") == 0


def test_the_prefix_cache_belongs_to_one_key(checkpoint):
    with serve(checkpoint("mistral"), api_key="a:one,b:two,a:rotated") as client:

        def cached(key, ids):
            client.headers["authorization"] = f"Bearer {key}"
            return client.details(ids)["timings"]["cached_tokens"]

        ids = list(range(10, 110))
        assert [cached("one", ids), cached("two", ids), cached("rotated", ids)] == [0, 0, 99]
        assert cached("one", [*ids[:50], 5, 5]) == 50


def test_a_full_pool_delays_work_and_changes_none(small, checkpoint):
    cases = [
        ([5 + i] * 20, {"max_new_tokens": 150, "ignore_eos": True, "seed": i, "top_k": 9})
        for i in range(8)
    ]
    with serve(checkpoint("mistral"), max_batch_total_tokens=260) as client:
        crowded = together(*(partial(client.tokens, ids, **style) for ids, style in cases))
        assert crowded == [small.tokens(ids, **style) for ids, style in cases]
        assert "MAX_BATCH_TOTAL_TOKENS" in client.refusal([5], max_new_tokens=100, num_beams=3)
        client.assert_unharmed()


def test_a_short_request_passes_a_long_beam_search(real):
    expected = real.tokens("Snow is", max_new_tokens=2)
    long = body("The harbour", num_beams=4, max_new_tokens=4000, ignore_eos=True)
    with real.stream("POST", "/generate_stream", json=long):
        assert real.tokens("Snow is", max_new_tokens=2) == expected
        wait_until(lambda: real.metric("tokenmill_running_jobs") == 1)
