"""Where the transformers backend puts a model on a host with several GPUs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.serving import serve

pytestmark = pytest.mark.pretend


@pytest.mark.parametrize(("free", "device_map"), [(10**9, None), (10**5, "auto")])
def test_only_a_model_that_needs_it_is_spread_and_offloading_is_told(
    checkpoint, monkeypatch, caplog, free, device_map
):
    folder, load, asked = checkpoint("gpt_neo"), AutoModelForCausalLM.from_pretrained, []

    def placed(*arguments, device_map, **options):
        model, report = load(*arguments, **options)
        asked.append(device_map)
        if device_map:
            model.hf_device_map = {"wte": 0, "h.0": 1, "h.1": "cpu"}
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", placed)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    with serve(folder, device="cuda", dtype="float32"):
        assert asked == [device_map]
    assert ("1 of its 3 parts are kept on the CPU" in caplog.text) == bool(device_map)
