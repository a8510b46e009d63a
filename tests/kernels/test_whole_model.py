"""A real model in each 8-bit format, whichever of them this processor would choose."""

import pytest

from tests.serving import CHAT_MODEL
from tokenmill import LLM

pytest.importorskip("numba")
from tokenmill.kernels.cpu import formats, recorder


@pytest.mark.parametrize("name", ["int8", "rotated int8"])
def test_the_answer_is_right_and_the_same_in_company(name, monkeypatch):
    monkeypatch.setattr(recorder, "FASTEST", formats.FORMATS[name])
    options = {"max_new_tokens": 2, "details": True}
    with LLM(CHAT_MODEL, device="cpu", prefix_cache_tokens=0) as llm:
        alone = llm.generate(prompt := "The capital of France is", **options)
        _, among = llm.map(["Snow is", prompt], **options)
    assert alone.generated_text == " Paris."
    assert alone.details.tokens == among.details.tokens
