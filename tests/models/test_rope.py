"""RoPE scalings that extend the context, or that depend on a sequence's length."""

from functools import partial

import pytest

from tests import oracle, tiny
from tests.serving import serve, together

_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.5, 2, 3, 4, 5, 6.0]}
SCALINGS = {
    "yarn": ("qwen2", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 16),
    "dynamic": ("llama", {"rope_type": "dynamic", "factor": 4.0}, 16),
    "longrope": ("phi3", _LONGROPE, 64),
}
# Within the original 16 positions, across their end, and two lengths past it.
PROMPTS = [list(range(260, 260 + length)) for length in (3, 12, 16, 17, 30, 41)]
OPTIONS = {"max_new_tokens": 9, "min_new_tokens": 9}


def saved(scaling, folder):
    kind, parameters, positions = SCALINGS[scaling]
    config = {"rope_scaling": dict(parameters), "max_position_embeddings": positions}
    config |= {"original_max_position_embeddings": 16} if kind == "phi3" else {}
    return tiny.save_around(tiny.tokenizer(), folder, kind, **config)


@pytest.mark.parametrize(
    ("scaling", "backend"),
    [
        *((name, "decoder") for name in SCALINGS),
        ("yarn", "transformers"),
        ("longrope", "transformers"),
    ],
)
def test_each_length_gets_transformers_tokens(tmp_path, scaling, backend):
    folder = saved(scaling, tmp_path)
    with serve(folder, backend=backend, quantize="none", max_batch_prefill_tokens=7) as client:
        assert client.get("/info").json()["max_total_tokens"] == 64
        ours = together(*(partial(client.ids, ids, **OPTIONS) for ids in PROMPTS))
        for ids, tokens in zip(PROMPTS, ours, strict=True):
            # A fresh model each time, since `dynamic` remembers the longest sequence that it saw.
            fresh = partial(oracle.reference.__wrapped__, folder)
            assert (
                client.ids(ids, **OPTIONS)
                == tokens
                == oracle.generate(fresh(), ids, **OPTIONS)[0][0]
            )
        oracle.assert_same_beams(client, fresh(), PROMPTS[1], num_beams=3, **OPTIONS)


@pytest.mark.parametrize("scaling", ["dynamic", "longrope"])
def test_int8_follows_the_length_too_whatever_else_runs(tmp_path, scaling):
    folder, prompts = saved(scaling, tmp_path), [*PROMPTS, [5, 6, 7] * 4]
    with serve(folder, prefix_cache_tokens=0, speculate=0) as client:
        expected = [client.tokens(ids, **OPTIONS) for ids in prompts]
    with serve(folder, max_batch_prefill_tokens=7) as client:
        assert [client.tokens(ids, **OPTIONS) for ids in prompts] == expected
        assert together(*(partial(client.tokens, ids, **OPTIONS) for ids in prompts)) == expected
    for ids, (first, *_) in zip(prompts, expected, strict=True):
        exact = oracle.logprobs(oracle.reference.__wrapped__(folder), ids, [first["id"]])
        assert first["logprob"] == pytest.approx(float(exact[0, first["id"]]), abs=0.3)


def test_dynamic_prompts_that_together_exceed_the_context_share_a_step(tmp_path):
    prompts = [list(range(260 + i, 300 + i)) for i in range(6)]
    with serve(saved("dynamic", tmp_path), max_batch_prefill_tokens=512) as client:
        replies = client.generate(prompts, **OPTIONS)
        assert replies == [client.generate(ids, **OPTIONS) for ids in prompts]
        assert not client.metric("tokenmill_failed_batches_total")
