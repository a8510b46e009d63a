"""Which models on the transformers backend share one pass, and that the rest are still right."""

from functools import partial

import pytest
import transformers

from tests import tiny
from tests.models.logits import assert_same_logprobs, served
from tests.serving import together
from tokenmill import LLM

_EXPERTS = {"intermediate_size": 72, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 6}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "n_routed_experts": 4, "n_group": 1}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
MODELS = {
    "qwen3_moe": (_EXPERTS | {"num_experts": 4, "head_dim": 12}, None),
    "deepseek_v3": (_EXPERTS | _LATENT | {"topk_group": 1, "first_k_dense_replace": 1}, None),
    "cohere2": ({"sliding_window": 7, "sliding_window_pattern": 2, "logit_scale": 0.5}, None),
    "gemma2": ({"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": 0.1}, None),
    "opt": ({"ffn_dim": 70, "word_embed_proj_dim": tiny.WIDTH, "init_std": 0.2}, None),
    "gpt_oss": (_EXPERTS | {"num_local_experts": 4, "head_dim": 12}, "its attention has s_aux"),
    "llama4_text": (
        _EXPERTS | {"attention_chunk_size": 9, "head_dim": 12, "intermediate_size_mlp": 72},
        "its own mask",
    ),
    "lfm2": ({"full_attn_idxs": [1]}, "not plain attention"),
    "phi3": ({"rope_scaling": _LONGROPE, "original_max_position_embeddings": 16}, "RoPE changes"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_model_is_batched_or_says_why_not_and_is_right(tmp_path, caplog, kind):
    (config, reason), _ = MODELS[kind], caplog.set_level("INFO", "tokenmill")
    folder = tiny.save_around(tiny.tokenizer(), tmp_path, kind, **config)
    with served(folder, backend="transformers") as client:
        manner = "(jobs in turn)" if reason else "(batched)"
        assert client.get("/info").json()["runtime"].endswith(manner), caplog.text
        together(*[partial(assert_same_logprobs, client, folder, 3e-4)] * 2)
    assert reason is None or reason in caplog.text


@pytest.mark.parametrize("variant", tiny.OTHERS)
def test_the_other_tests_models_take_the_path_that_they_stand_for(checkpoint, variant):
    with LLM(str(checkpoint(variant))) as llm:
        assert llm.info.runtime.endswith("(batched)" if variant in tiny.HOSTED else "in turn)")


def test_a_model_that_mixes_rows_outside_attention_fails_its_trial(checkpoint, monkeypatch, caplog):
    caplog.set_level("INFO", "tokenmill")
    layer = transformers.models.gemma.modeling_gemma.GemmaMLP
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x: forward(self, x + x.roll(1, 1) / 100))
    with served(checkpoint("gemma")) as client:
        assert client.get("/info").json()["runtime"].endswith("(jobs in turn)")
    assert "its logits were off" in caplog.text


def test_models_that_start_at_once_keep_their_tied_weights(checkpoint):
    def answer(folder):
        with LLM(str(folder), backend="transformers") as llm:
            return llm.generate("the rain", max_new_tokens=4, do_sample=False).generated_text

    folder = checkpoint("gemma")
    assert together(*[partial(answer, folder)] * 4) == [answer(folder)] * 4


def test_a_crowd_shares_steps_and_the_prefix_cache(shared, checkpoint, monkeypatch):
    client, prompt = shared(checkpoint("phimoe")), [*range(100, 160)]
    alone = [client.ids([*prompt, last], ignore_eos=True) for last in range(5, 9)]
    assert client.metric("tokenmill_prefix_hit_tokens_total") == 3 * len(prompt)
    network, spans = client.llm.model.backend.network, []
    forward = network.forward
    monkeypatch.setattr(
        network, "forward", lambda p, t: spans.append(len(p.batch.spans)) or forward(p, t)
    )
    replies = client.generate(
        [[*prompt, last] for last in range(5, 9)], ignore_eos=True, details=True
    )
    assert [[token["id"] for token in each["details"]["tokens"]] for each in replies] == alone
    assert max(spans) == 4
