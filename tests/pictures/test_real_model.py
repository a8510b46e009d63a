"""SmolVLM-256M against transformers."""

import pytest
import transformers

from tests.pictures import models
from tests.pictures.models import REAL_MODEL, sign, their_reply
from tokenmill import LLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("large_model")]


def test_float32_gives_transformers_tokens():
    """Wide pictures at half the usual size, since each tile takes seconds."""
    processor = transformers.AutoProcessor.from_pretrained(REAL_MODEL)
    model = models.reference.__wrapped__(REAL_MODEL)
    first, second = sign("BAKERY", "yellow", (600, 200)), sign("EXIT", "white", (300, 110))
    with LLM(REAL_MODEL, quantize="none", max_picture_tokens=192) as llm:
        for images in ([first], [first, second]):
            parts = [{"type": "image", "image": each} for each in images]
            asked = [{"role": "user", "content": [*parts, {"type": "text", "text": "Describe."}]}]
            text = processor.apply_chat_template(asked, add_generation_prompt=True)
            sizes = {"size": {"longest_edge": 1024}}
            inputs = processor(text=text, images=images, return_tensors="pt", **sizes)
            ids, logprobs = their_reply(model, inputs, min_new_tokens=0)
            details = llm.generate(asked, max_new_tokens=12, do_sample=False).details
            assert [each.id for each in details.tokens] == ids
            assert [each.logprob for each in details.tokens] == pytest.approx(logprobs, abs=2e-3)
