import json

import pytest

from tests import tiny
from tests.serving import body, joined, serve, user

P = tiny.token("p")


def test_every_form_of_inputs(small):
    ids, chat = small.encode("the rain"), user("what is tea?")
    assert small.generate(ids) == small.generate("the rain")
    assert small.generate([ids, [5]]) == [small.generate(ids), small.generate([5])]
    assert small.generate([chat, user("a")]) == [small.generate(chat), small.generate(user("a"))]
    parts = [{"type": "text", "text": "what is"}, {"type": "text", "text": " tea?"}]
    assert small.generate(user(parts)) == small.generate(chat)


@pytest.mark.parametrize("first_role", ["system", "developer", "user"])
def test_what_a_strict_template_refuses_is_merged(small, first_role):
    messages = [{"role": first_role, "content": "be terse."}, *user("name a river.")]
    reply = small.ok("/chat_tokenize", {"messages": messages})
    assert reply["templated_text"] == "<s>[INST] be terse.\n\nname a river. [/INST]"
    assert [token["id"] for token in reply["tokenize_response"]].count(tiny.BOS) == 1


@pytest.mark.parametrize("path", ["/", "/predict", "/invocations"])
def test_handler_routes_give_a_list_and_echo(small, path):
    text = small.text("the rain")
    assert small.ok(path, body("the rain")) == [{"generated_text": f"the rain{text}"}]
    assert (
        small.ok(path, body(["the rain"] * 2, return_full_text=False))
        == [{"generated_text": text}] * 2
    )
    assert joined(small.ok(path, body("the rain") | {"stream": True})) == text


def test_seq2seq_has_its_own_defaults_and_never_echoes(shared, checkpoint):
    client = shared(checkpoint("t5"))
    defaults = client.get("/info").json()["default_parameters"]
    assert {
        "num_beams": 5,
        "early_stopping": True,
        "max_new_tokens": 128,
    }.items() <= defaults.items()
    assert client.ok("/", body("the rain")) == [client.generate("the rain")]
    assert "sequences" not in client.details("the rain", temperature=0.5)
    (choice,) = client.ok("/v1/completions", {"prompt": "the rain", "temperature": 0})["choices"]
    assert choice["text"] == client.text("the rain", num_beams=1, max_new_tokens=None)


def test_details_timings_and_headers(small):
    response = small.post("/generate", json=body("the", top_n_tokens=2, max_new_tokens=3))
    details = response.json()["details"]
    assert (details["finish_reason"], details["seed"], details["prefill"]) == ("length", None, [])
    assert [top[0]["id"] for top in details["top_tokens"]] == [t["id"] for t in details["tokens"]]
    timings = details["timings"]
    assert (len(timings["token_ms"]), timings["token_ms"][0]) == (3, timings["first_token_ms"])
    assert timings["total_ms"] == pytest.approx(sum(timings["token_ms"]))
    assert (response.headers["x-prompt-tokens"], response.headers["x-generated-tokens"]) == (
        "2",
        "3",
    )
    assert "details" not in small.generate("the")


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1.0, "top_p": 1, "top_k": 0, "seed": 3}, False),
        ({"temperature": 0, "do_sample": True}, False),
        ({"do_sample": True}, True),
        ({"do_sample": False, "top_k": 5}, True),
        ({"temperature": 0.5, "top_p": None}, True),
    ],
)
def test_when_a_request_samples(small, parameters, samples):
    assert (small.details("the", **parameters)["seed"] is not None) == samples


def test_precedence_of_defaults(checkpoint, tmp_path):
    folder = tiny.save("mistral", tmp_path)
    tiny.edit_json(folder / "generation_config.json", max_new_tokens=2, repetition_penalty=1.5)
    with serve(folder, generation_defaults={"temperature": 0.5, "max_new_tokens": 4}) as client:
        defaults = client.get("/info").json()["default_parameters"]
        assert (defaults["max_new_tokens"], defaults["repetition_penalty"]) == (4, 1.5)
        assert client.details("a")["seed"] is not None
        assert client.details("a", do_sample=False)["seed"] is None
        assert client.details("a", num_beams=2)["sequences"]


@pytest.mark.parametrize("temperature", [1e-4, 1e-8, 1e-45])
def test_a_tiny_temperature_is_greedy(small, temperature):
    assert small.ids("the rain", temperature=temperature) == small.ids("the rain")


@pytest.mark.parametrize("end", [tiny.EOS, 399])
def test_every_end_token_of_the_checkpoint_ends(shared, checkpoint, end):
    client = shared(checkpoint("phi3"))
    reply = client.generate(user("a"), logit_bias={str(end): 100}, details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("", "eos_token")
    assert client.ids("a", logit_bias={str(end): 100}, ignore_eos=True) == [end] * 12


def test_truncate_keeps_the_end_of_a_prompt_of_any_length(small):
    text = "the rain " * 100_000 + "is green"
    last, first = small.encode(text[-99:])[-4:], small.encode(text[:99])[:5]
    assert small.tokens(text, truncate=5) == small.tokens([tiny.BOS, *last])
    assert small.tokens(text, truncate=5, truncate_side="right") == small.tokens(first)
    chat = small.details(user(text), truncate=9, decoder_input_details=True)
    assert [token["id"] for token in chat["prefill"]] == [
        tiny.BOS,
        *small.encode(f"{text[-99:]} [/INST]")[-8:],
    ]
    assert chat["warnings"] == [
        "The prompt was cut to 9 tokens, so the model did not read its start."
    ]


@pytest.mark.parametrize("limit", range(1, 13))
def test_characters_that_span_tokens(real, limit):
    text = real.text("🦩龘 🦩龘 🦩龘", max_new_tokens=limit)
    assert joined(real.frames("🦩龘 🦩龘 🦩龘", max_new_tokens=limit)) == text
    assert "\ufffd" not in text


def test_arabic_postprocessing(checkpoint):
    wanted = {"type": "regex", "value": "ال كتاب ، نعم "}
    with serve(checkpoint("mistral"), postprocess="arabic") as client:
        frames = client.frames("a", grammar=wanted, max_new_tokens=40)
    assert joined(frames) == frames[-1]["generated_text"] == "الكتاب، نعم"


def test_tokenize_counts_bytes_and_detokenize_undoes_it(real):
    spans = real.ok("/tokenize", {"inputs": "é tea"})
    assert (spans[-1]["text"], spans[-1]["start"], spans[-1]["stop"]) == (" tea", 2, 6)
    assert real.ok("/detokenize", {"ids": [span["id"] for span in spans]}) == {"text": "é tea"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_a_body_is_json_however_it_is_labelled(small, encoding, headers):
    content = json.dumps(body("thé"), ensure_ascii=False).encode(encoding)
    assert small.post("/generate", content=content, headers=headers).json() == small.generate("thé")
