"""Pictures on the card give the answers that they give on the CPU."""

import pytest
import torch

from tests.cuda.test_answers import ON_A_GPU, assert_alike, on_card
from tests.pictures import models
from tests.pictures.models import picture, turn
from tokenmill.backends import tower

pytestmark = pytest.mark.gpu
SHORT = {"max_picture_tokens": 12}
ASKED = [([turn(picture(1), "tea")], {}), ([turn("red", picture(2))], {"num_beams": 2})]


@pytest.mark.parametrize("variant", models.VARIANTS if ON_A_GPU else ["gemma3", "qwen3_vl"])
def test_every_family(shared, with_eyes, variant, monkeypatch):
    monkeypatch.setattr(tower, "WORKING_BYTES", 1 << 20)
    # By default cuDNN rounds a float32 convolution, such as that of Qwen's patches, to 10 bits.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with on_card(with_eyes(variant), max_input_tokens=120, **SHORT) as client:
        assert not client.llm.model.backend.tower._on_cpu
        assert_alike(shared(with_eyes(variant), quantize="none", **SHORT), client, ASKED)


def test_a_tower_without_room_runs_on_the_cpu(shared, with_eyes, monkeypatch):
    settings = {"quantize": "none"} | SHORT
    monkeypatch.setattr(tower, "WORKING_BYTES", 1 << 50)
    with on_card(with_eyes("idefics3"), max_input_tokens=120, **settings) as client:
        assert client.llm.model.backend.tower._on_cpu
        assert_alike(shared(with_eyes("idefics3"), **settings), client, ASKED[:1])
