"""Every family with eyes against transformers."""

import shutil

import pytest
import torch

from tests import tiny
from tests.pictures import models
from tests.pictures.models import picture, reference, their_inputs, their_reply, turn
from tokenmill import LLM

ONE = picture(1), "what is it"
TWO = "the red", picture(2, (30, 61)), "and", picture(3), picture(1), "in the rain"
TWELVE = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def reply(llm, *contents, **parameters):
    details = llm.generate([turn(*contents)], **TWELVE | parameters).details
    return [each.id for each in details.tokens], [each.logprob for each in details.tokens]


def assert_as_theirs(llm, folder, contents, model=None, sizes=None, **parameters):
    inputs = their_inputs(folder, *contents, **sizes or {})
    ids, logprobs = reply(llm, *contents, **parameters)
    scored = llm.generate([turn(*contents)], max_new_tokens=1, decoder_input_details=True)
    assert [each.id for each in scored.details.prefill] == inputs["input_ids"][0].tolist()
    their_ids, their_logprobs = their_reply(model or reference(folder), inputs)
    assert ids == their_ids
    assert logprobs == pytest.approx(their_logprobs, abs=2e-3)


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_float32_gives_transformers_tokens(with_eyes, variant):
    folder = with_eyes(variant)
    # Steps that are shorter than a picture, and end anywhere within one.
    with LLM(folder, quantize="none", threads=1, max_batch_prefill_tokens=11) as llm:
        for contents in (ONE, TWO):
            assert_as_theirs(llm, folder, contents)
        blocking = {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
        theirs, _ = their_reply(reference(folder), their_inputs(folder, *TWO), **blocking)
        assert reply(llm, *TWO, **blocking)[0] == theirs
        plain = tiny.tokenizer().encode("the kettle is on")
        tokens = llm.generate(plain, **TWELVE).details.tokens
        inputs = {"input_ids": torch.tensor([plain])}
        assert [each.id for each in tokens] == their_reply(reference(folder), inputs)[0]


@pytest.mark.parametrize("variant", ["idefics3", "gemma3", "gemma4", "qwen3_5", "qwen3_vl"])
def test_the_cpu_kernels_are_near_floats_and_exact_however_a_prompt_is_run(with_eyes, variant):
    folder = with_eyes(variant)
    with LLM(folder, threads=1, max_batch_prefill_tokens=512, prefix_cache_tokens=0) as llm:
        whole = [reply(llm, *contents) for contents in (ONE, TWO)]
        top = llm.generate([turn(*TWO)], max_new_tokens=1, top_n_tokens=20).details.top_tokens[0]
    with torch.no_grad():
        theirs = reference(folder)(**their_inputs(folder, *TWO)).logits[0, -1].log_softmax(0)
    assert sum(abs(each.logprob - theirs[each.id]) for each in top) / len(top) < 0.25
    with LLM(folder, threads=2, max_batch_prefill_tokens=11) as llm:
        for _ in range(2):  # the second time from the cache
            crowd = [[turn(*ONE)], [turn(*TWO)], [turn("what is tea")], [turn(*TWO, "night")]]
            results = [each.details.tokens for each in llm.generate(crowd, **TWELVE)[:2]]
            assert [([x.id for x in t], [x.logprob for x in t]) for t in results] == whole


@pytest.mark.parametrize(
    ("variant", "most", "sizes"),
    [
        ("idefics3", 20, {"size": {"longest_edge": 32}}),
        ("idefics3", 1, {"size": {"longest_edge": 16}}),
        ("qwen3_vl", 12, {"size": {"shortest_edge": 256, "longest_edge": 12 * 64}}),
        ("mistral3", 12, {"size": {"longest_edge": 32}}),
    ],
)
def test_a_picture_is_scaled_down_to_max_picture_tokens(with_eyes, variant, most, sizes):
    with LLM(with_eyes(variant), quantize="none", threads=1, max_picture_tokens=most) as llm:
        assert_as_theirs(llm, with_eyes(variant), ONE, sizes=sizes)


@pytest.mark.parametrize("variant", ["idefics3", "gemma3", "gemma4", "qwen3_5", "mistral3"])
def test_any_proportions_are_read(with_eyes, variant):
    with LLM(with_eyes(variant), threads=1) as llm:
        for size in ((1, 1), (3, 3), (1, 3), (200, 1), (2, 400), (17, 3000), (16, 16), (999, 1001)):
            assert len(reply(llm, picture(0, size), "what")[0]) == 12


def test_experts_as_qwen_published_them(with_eyes, tmp_path):
    def swapped(weights):
        assert any(name.endswith("experts.down_proj") for name in weights)
        return {n: x.mT.contiguous() if ".experts." in n else x for n, x in weights.items()}

    tiny.edit_weights(folder := shutil.copytree(with_eyes("qwen3_vl_moe"), tmp_path / "m"), swapped)
    with LLM(folder, quantize="none", threads=1) as llm:
        assert_as_theirs(llm, with_eyes("qwen3_vl_moe"), ONE)


@pytest.mark.parametrize("variant", ["idefics3", "gemma3", "qwen3_vl"])
def test_an_adapter_changes_the_tower_too(with_eyes, variant, tmp_path):
    import peft

    folder = with_eyes(variant)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(models.reference.__wrapped__(folder), config)
    adapted.save_pretrained(tmp_path)
    with LLM(folder, quantize="none", threads=1, lora_adapters={"tuned": tmp_path}) as llm:
        assert_as_theirs(llm, folder, ONE)
        assert_as_theirs(llm, folder, ONE, adapted.merge_and_unload(), adapter_id="tuned")
        assert_as_theirs(llm, folder, TWO)
