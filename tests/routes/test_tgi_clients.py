"""TGI's clients, unmodified."""

import pytest
import text_generation
from huggingface_hub import InferenceClient, errors

from tests.serving import user

PROMPT = "The capital of France is"


def test_inference_client_generates(real):
    client, text = InferenceClient(real.url, token="none"), real.text(PROMPT, max_new_tokens=4)
    options = {"max_new_tokens": 4, "return_full_text": False}
    reply = client.text_generation(PROMPT, details=True, decoder_input_details=True, **options)
    assert (reply.generated_text, reply.details.finish_reason) == (text, "length")
    assert "".join(token.text for token in reply.details.prefill) == PROMPT
    assert "".join(client.text_generation(PROMPT, stream=True, **options)) == text
    *_, last = client.text_generation(PROMPT, stream=True, details=True, stop=["Paris"], **options)
    assert (last.generated_text, last.details.finish_reason) == (" Paris", "stop_sequence")


@pytest.mark.parametrize("stream", [False, True])
def test_inference_client_gets_its_own_errors(small, stream):
    with pytest.raises(errors.ValidationError, match="top_p"):
        InferenceClient(small.url, token="none").text_generation("a", top_p=2, stream=stream)


def test_inference_client_chats(small):
    client, options = InferenceClient(small.url, token="none"), {"max_tokens": 12, "temperature": 0}
    whole = client.chat_completion(user("a"), **options).choices[0].message.content
    chunks = client.chat_completion(user("a"), stream=True, **options)
    assert whole == "".join(c.choices[0].delta.content for c in chunks) == small.text(user("a"))
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["tea"]}}}
    reply = client.chat_completion(user("a"), response_format=wanted, **options)
    assert reply.choices[0].message.content == '"tea"'


def test_the_old_client(small):
    client, text = text_generation.Client(small.url), small.text("the", max_new_tokens=20)
    assert client.generate("the", top_n_tokens=2, decoder_input_details=True).generated_text == text
    assert list(client.generate_stream("the"))[-1].generated_text == text
    assert len(client.generate("the", do_sample=True, best_of=2).details.best_of_sequences) == 1
    with pytest.raises(text_generation.errors.ValidationError, match="MAX_STOP_SEQUENCES"):
        client.generate("the", stop_sequences=["x"] * 99)
    messages = [text_generation.types.Message(role="user", content="a")]
    whole = client.chat(messages, max_tokens=3, seed=1)
    assert whole.usage["completion_tokens"] == 3
    chunks = client.chat(messages, max_tokens=3, seed=1, stream=True)
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
