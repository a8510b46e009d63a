"""A draft model saves steps, and changes no bit of any answer."""

import shutil
from functools import partial

import pytest
import torch

from tests import tiny
from tests.engine.test_batching import STYLES, answer
from tests.serving import CHAT_MODEL, serve, together, user
from tokenmill.errors import StartupError

ACCEPTED, DRAFTED = "tokenmill_accepted_draft_tokens_total", "tokenmill_draft_tokens_total"
LONGER = {"max_new_tokens": 40, "ignore_eos": True, "num_beams": 1}
ALL_STYLES = [
    *STYLES,
    {"banned_strings": ["e", " t"], "seed": 2, "temperature": 0.7},
    {"no_repeat_ngram_size": 2, "frequency_penalty": 0.4},
    {"stop": ["e"], "seed": 8, "temperature": 0.5},
    {"logit_bias": {"300": 2}, "mask_tokens": [301, 302]},
]


def assert_same_answers(plain, drafting, text="rain on the kettle", styles=ALL_STYLES):
    held = LONGER | {"ignore_eos": False}
    calls = [
        partial(answer, text=text, **(held if "grammar" in style else LONGER) | style)
        for style in styles
    ]
    expected = [call(plain) for call in calls]
    assert [call(drafting) for call in calls] == expected
    assert together(*(partial(call, drafting, delay=0) for call in calls)) == expected
    drafting.assert_unharmed()


@pytest.mark.parametrize("variant", ["mistral", "t5", "bart"])
def test_a_draft_that_is_often_right(shared, checkpoint, tmp_path, variant, caplog):
    folder = checkpoint(variant)
    with serve(folder, draft_model_id=tiny.blurred(folder, tmp_path)) as client:
        assert_same_answers(shared(folder, speculate=0), client)
        assert 60 < client.metric(ACCEPTED) < client.metric(DRAFTED)
    assert "failed" not in caplog.text


def test_a_draft_that_is_always_wrong_is_seldom_asked(shared, checkpoint):
    folder = checkpoint("mistral")
    with serve(folder, draft_model_id=str(checkpoint("qwen2"))) as client:
        long = {"max_new_tokens": 300, "ignore_eos": True, "no_repeat_ngram_size": 2}
        assert answer(client, "tea", **long) == answer(shared(folder, speculate=0), "tea", **long)
        assert client.metric(DRAFTED) < 30


@pytest.mark.parametrize("padded", ["draft", "target"])
def test_vocabularies_may_be_padded_to_different_sizes(checkpoint, tmp_path, padded, caplog):
    def lengthen(weights):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = torch.cat([weights[name], torch.randn(48, tiny.WIDTH) * 0.2])
        return weights

    longer = shutil.copytree(checkpoint("mistral"), tmp_path / "longer")
    tiny.edit_weights(longer, lengthen)
    tiny.edit_json(longer / "config.json", vocab_size=tiny.VOCABULARY + 48)
    draft, target = [longer, checkpoint("mistral")][:: 1 if padded == "draft" else -1]
    with serve(target, speculate=0) as plain, serve(target, draft_model_id=str(draft)) as client:
        assert_same_answers(plain, client)
        assert client.metric(ACCEPTED) > 0
    assert "failed" not in caplog.text


def test_a_request_may_outgrow_the_drafts_context(shared, checkpoint, tmp_path, caplog):
    short = shutil.copytree(folder := checkpoint("mistral"), tmp_path / "short")
    tiny.edit_json(short / "config.json", max_position_embeddings=30)
    with serve(folder, draft_model_id=str(short)) as client:
        for prompt in ([7, 8, 9], [*range(100, 160)]):
            assert_same_answers(shared(folder, speculate=0), client, prompt, STYLES[:2])
        assert client.metric(ACCEPTED) > 20
    assert "failed" not in caplog.text


def test_with_a_memory(checkpoint, tmp_path):
    def turns(name, **settings):
        with serve(folder, backend="memory", data_dir=tmp_path / name, **settings) as client:
            options = {"memory_id": "m", "update_rule": "surprise", "do_sample": False} | LONGER
            texts = [client.text(text, **options) for text in ("my name is red", "what name")]
            return texts, client.metric(ACCEPTED)

    folder = checkpoint("mistral")
    texts, accepted = turns("drafted", draft_model_id=str(folder))
    assert (texts, accepted > 20) == (turns("plain", speculate=0)[0], True)


@pytest.mark.parametrize(
    ("target", "draft", "message"),
    [
        ("mistral", CHAT_MODEL, "another vocabulary .* 49152 tokens against 400"),
        ("mistral", "t5", "cannot draft for"),
        ("t5", "mistral", "cannot draft for"),
        ("mistral", "nowhere/", "nowhere/"),
    ],
)
def test_a_draft_that_does_not_fit_stops_the_start(checkpoint, target, draft, message):
    name = draft if "/" in draft else str(checkpoint(draft))
    with pytest.raises(StartupError, match=message), serve(checkpoint(target), draft_model_id=name):
        pass


@pytest.mark.slow
def test_real_models():
    larger, text = "HuggingFaceTB/SmolLM2-360M-Instruct", user("How do bees make honey?")
    with serve(larger, speculate=0) as plain, serve(larger, draft_model_id=CHAT_MODEL) as client:
        assert_same_answers(plain, client, text, STYLES[:3])
        assert client.metric(ACCEPTED) > 30
