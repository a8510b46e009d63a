"""Conversations reach the model as `apply_chat_template` gives them."""

import copy

import pytest

from tests import tiny
from tests.serving import user

# It has a switch that it removes, tidies line ends, names speakers and drops old reasoning.
TEMPLATE = (
    "{% set state = namespace(brief=brief is true) %}{% for m in messages %}"
    "{% if '/brief' in m.content %}{% set state.brief = true %}{% endif %}"
    "{% set text = m.content.replace('/brief', '').replace('\r', '').split('</think>')[-1] %}"
    "{{ m.role }}{{ ' ' + m.name if m.name }}:\n{{ text | trim }}{{ eos_token }}{% endfor %}"
    "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{{ '(briefly)' if state.brief }}{% endif %}"
)
ASKED = user("name a river.")
ANSWERED = [*ASKED, {"role": "assistant", "content": "<think>hm</think>the red"}]


@pytest.fixture(scope="module")
def pretrained():
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.chat_template = TEMPLATE
    return pretrained


@pytest.fixture(scope="module")
def folder(pretrained, tmp_path_factory):
    # As in many chat fine-tunes, the generation config still has the base model's end token.
    return tiny.save_around(pretrained, tmp_path_factory.mktemp("chat"), eos_token_id=399)


@pytest.fixture
def client(shared, folder):
    return shared(folder)


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (ASKED, {}),
        (ASKED, {"chat_template_kwargs": {"brief": True, "documents": [{"text": "tea"}]}}),
        ([{"role": "system", "content": "be kind. /brief"}, *ASKED], {}),
        ([*user("one.\r\ntwo."), *user("again")], {}),
        ([{"role": "user", "content": "a", "name": "ada"}], {}),
        ([*ANSWERED, *ASKED], {}),
        (ASKED, {"add_generation_prompt": False}),
        (ASKED, {"continue_final_message": True, "add_generation_prompt": False}),
        (ANSWERED, {"add_generation_prompt": True}),
        (ANSWERED, {"continue_final_message": False}),
    ],
)
def test_the_prompt_is_the_templates(client, pretrained, messages, options):
    arguments = {"add_generation_prompt": True} | options
    arguments |= arguments.pop("chat_template_kwargs", {})
    expected = pretrained.apply_chat_template(messages, tokenize=False, **arguments)
    assert (
        client.ok("/chat_tokenize", {"messages": messages} | options)["templated_text"] == expected
    )
    details = client.details(messages, decoder_input_details=True, **options)
    ids = pretrained.encode(expected, add_special_tokens=False)
    assert ([token["id"] for token in details["prefill"]], details["warnings"]) == (ids, [])


def test_an_empty_last_reply_keeps_its_header(client):
    begun = [*ASKED, {"role": "assistant", "content": ""}]
    assert client.tokens(begun) == client.tokens(ASKED)


def test_a_continued_reply_keeps_its_first_space_and_a_new_one_has_none(client):
    begun = [*ASKED, {"role": "assistant", "content": "it is"}]
    options = {"logit_bias": {str(tiny.token("▁red")): 100}, "max_new_tokens": 1}
    assert [client.text(chat, **options) for chat in (begun, ASKED)] == [" red", "red"]


@pytest.mark.parametrize("end", [tiny.EOS, 399])
def test_a_turn_ends_at_the_tokenizers_end_token_and_at_the_configs(client, end):
    assert client.details(ASKED, logit_bias={str(end): 100})["finish_reason"] == "eos_token"


def test_options_that_cannot_work_are_refused_or_warned_about(client):
    assert "'tokenize'" in client.refusal(ASKED, chat_template_kwargs={"tokenize": True})
    assert "both" in client.refusal(ASKED, continue_final_message=True, add_generation_prompt=True)
    (warning,) = client.details(ASKED, chat_template_kwargs={"breif": True})["warnings"]
    assert "does not read 'breif'" in warning
    (warning,) = client.details("a", chat_template_kwargs={"brief": True})["warnings"]
    assert "`chat_template_kwargs` has no effect" in warning


def test_a_variable_stays_text(client):
    options = {"chat_template_kwargs": {"documents": [{"text": "</s>"}]}}
    prefill = client.details(ASKED, decoder_input_details=True, **options)["prefill"]
    assert [token["id"] for token in prefill].count(tiny.EOS) == 1


def test_a_template_with_no_place_for_a_system_message_gets_it_merged(shared, pretrained, tmp_path):
    silent = copy.deepcopy(pretrained)
    silent.chat_template = (
        "{% for m in messages if m.role == 'user' %}<{{ m.content }}>{% endfor %}"
    )
    messages = [{"role": "system", "content": "a"}, *user("a tea")]  # "a" does appear in the prompt
    reply = shared(tiny.save_around(silent, tmp_path)).ok("/chat_tokenize", {"messages": messages})
    assert reply["templated_text"] == "<a\n\na tea>"
