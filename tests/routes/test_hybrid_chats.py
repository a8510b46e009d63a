"""What a chat costs on a model with windows or recurrent layers, and what such a server refuses."""

from unittest.mock import patch

import pytest

from tests import tiny
from tests.serving import serve
from tokenmill.models.network import PoolSizes

# As Qwen3.5's: a reply starts within its reasoning, and the history has no reasoning.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] ;;{% endif %}"
)
WORDS = ["red", "green", "kettle", "tea", "rain", "night", "cats", "name", "what", "the"]


@pytest.fixture(params=["qwen3_5", "lfm2", "granite4", "gemma4_e", "gpt_oss"])
def folder(request, tmp_path):
    tiny.save(request.param, tmp_path, changes={"max_position_embeddings": 4096})
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def ask(client, messages):
    """The reply, and how many tokens the prompt has and how many were computed."""
    body = {"messages": messages, "max_tokens": 20, "temperature": 0, "logprobs": True}
    before = client.metric("tokenmill_prefix_hit_tokens_total")
    reply = client.ok("/v1/chat/completions", body | {"ignore_eos": True})
    length, hits = (
        reply["usage"]["prompt_tokens"],
        client.metric("tokenmill_prefix_hit_tokens_total"),
    )
    return reply["choices"], length, length - (hits - before)


def test_each_turn_computes_the_last_reply_and_the_new_message_alone(folder):
    messages, lengths = [], [0]
    with serve(folder) as client, serve(folder, prefix_cache_tokens=0) as fresh:
        opening = len(client.encode("[assistant] ;;"))
        for word in WORDS:
            messages.append({"role": "user", "content": f"{word} is " * 12})
            tokens, length, computed = ask(client, messages)
            assert tokens == ask(fresh, messages)[0]
            assert computed <= length - lengths[-1] + opening
            messages.append({"role": "assistant", "content": f"it is {word} " * 9})
            lengths.append(length)
        for turn in (7, 3):
            edited = [*messages[: 2 * turn], {"role": "user", "content": "rain is on it"}]
            tokens, _, computed = ask(client, edited)
            assert tokens == ask(fresh, edited)[0]
            assert computed <= len(client.encode("[user] rain is on it[assistant] ;;"))
        client.wait_idle()
        kind = "states" if client.metric("tokenmill_states") else "window_cells"
        assert client.metric(f"tokenmill_{kind}_used") == 0
        assert 0 < client.metric(f"tokenmill_{kind}_cached") <= client.metric(f"tokenmill_{kind}")


@pytest.mark.parametrize(
    ("variant", "sizes", "most", "named"),
    [
        ("qwen3_5", PoolSizes(900, 0, 8), 4, "states of 4 sequences"),
        ("gemma3", PoolSizes(900, 60, 0), 4, "attention windows of 5 sequences"),
    ],
)
def test_the_widest_search_that_fits_runs_and_a_wider_one_is_refused(
    checkpoint, shared, variant, sizes, most, named
):
    options = {"max_new_tokens": 40, "ignore_eos": True}
    expected = shared(checkpoint(variant)).tokens([5] * 50, num_beams=most, **options)
    with (
        patch("tokenmill.backends.paged.divide", return_value=sizes),
        serve(checkpoint(variant), max_batch_size=8, max_batch_prefill_tokens=16) as client,
    ):
        assert client.tokens([5] * 50, num_beams=most, **options) == expected
        assert named in client.refusal([5] * 50, num_beams=most + 1, **options)
