"""A folder with both weights and an adapter, which may or may not be merged into them."""

import shutil

import peft
import pytest

from tests import adapters, oracle, packed_files, tiny
from tests.models.logits import assert_refused, assert_same_logprobs, served
from tokenmill.models.checkpoint import open_checkpoint


def save_both(base, folder, merged, source="/elsewhere", **config):
    """Returns the fine-tune. `source` is where the adapter's config says that its base is."""
    tuned = adapters.save(base, folder, **config)
    shutil.copytree(base, folder, dirs_exist_ok=True)
    if merged:
        adapted = peft.PeftModel.from_pretrained(oracle.reference.__wrapped__(base), folder)
        adapted.merge_and_unload().save_pretrained(folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(source))
    return tuned


@pytest.mark.parametrize("backend", ["decoder", "transformers"])
def test_merged_weights_are_served_as_they_are(checkpoint, tmp_path, backend):
    tuned = save_both(checkpoint("mistral"), tmp_path, merged=True)
    with served(tmp_path, quantize="none", backend=backend) as client:
        assert_same_logprobs(client, tuned, 2e-4)


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        *[(name, "all-linear") for name in ("gpt2", "t5-gated", "phi3", "gemma3-with-vision")],
        ("mistral", ["q_proj"]),
        ("mistral", ["embed_tokens", "lm_head"]),
    ],
)
def test_the_weights_alone_tell(checkpoint, tmp_path, variant, targets, merged):
    save_both(checkpoint(variant), tmp_path, merged, target_modules=targets)
    assert open_checkpoint(str(tmp_path)).adapter == (None if merged else tmp_path)


@pytest.mark.parametrize("merged", [True, False])
def test_a_faint_adapter_needs_its_base_or_is_refused(checkpoint, tmp_path, merged):
    base = checkpoint("mistral")
    save_both(base, tmp_path, merged, base, lora_alpha=0.01)
    assert open_checkpoint(str(tmp_path)).adapter == (None if merged else tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/elsewhere")
    assert_refused(tmp_path, "unclear whether the adapter is merged")


@pytest.mark.parametrize(("merged", "alpha"), [(True, 6), (False, 6), (False, 0.01)])
def test_an_adapter_may_name_its_own_folder_as_its_base(checkpoint, tmp_path, merged, alpha):
    save_both(checkpoint("mistral"), tmp_path, merged, tmp_path, lora_alpha=alpha)
    assert open_checkpoint(str(tmp_path)).adapter == (None if merged else tmp_path)


@pytest.mark.parametrize("merged", [True, False])
def test_quantized_weights_tell_too(tmp_path, merged):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    save_both(tiny.save("llama", tmp_path / "base", changes=sizes), tmp_path / "both", merged)
    packed_files.write(tmp_path / "both", folder := tmp_path / "packed")
    assert open_checkpoint(str(folder)).adapter == (None if merged else folder)


def test_weights_that_hold_part_of_the_update_are_refused(checkpoint, tmp_path):
    save_both(checkpoint("mistral"), tmp_path, True, checkpoint("mistral"), lora_alpha=6)
    tiny.edit_json(tmp_path / "adapter_config.json", lora_alpha=18)
    assert_refused(tmp_path, "unclear whether the adapter is merged")


def test_a_variant_of_lora_beside_weights_is_refused_with_the_way_out(checkpoint, tmp_path):
    save_both(checkpoint("mistral"), tmp_path, merged=True, use_dora=True)
    assert_refused(tmp_path, "DoRA.*already merged, remove its adapter_config.json")
