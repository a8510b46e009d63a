"""Prefixes go from the card to the disk, and back."""

import pytest

from tests.cuda.test_answers import answer, on_card

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("variant", ["qwen3_5", "gemma3"])
def test_a_prompt_is_restored_after_a_restart(checkpoint, tmp_path, variant):
    settings = {"prefix_cache_dir": tmp_path, "max_input_tokens": 40, "enforce_eager": True}
    settings["dtype"] = "float32" if variant == "gemma3" else "float16"
    prompt, answers = [*range(260, 296)], []
    for restored in (0, 35):
        with on_card(checkpoint(variant), **settings) as client:
            answers.append(answer(client, prompt, max_new_tokens=2))
            assert client.metric("tokenmill_prefix_hit_tokens_total") == restored
    assert answers[1] == (answers[0][0], pytest.approx(answers[0][1], abs=2e-2))
