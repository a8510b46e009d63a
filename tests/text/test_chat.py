"""Conversations reach the model as `apply_chat_template` gives them."""

import copy

import pytest

from tests import tiny
from tests.serving import user
from tokenmill.chat.templates import IN_PLACE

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


@pytest.fixture(scope="module", params=["{{ raise_exception('one only') }}", ""])
def one_system(request, pretrained, tmp_path_factory):
    """A template that refuses a later system message, or that leaves it out."""
    strict = copy.deepcopy(pretrained)
    strict.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        f"{request.param}"
        "{% else %}{{ m.role[0] }}({{ m.content }}){% endif %}{% endfor %}"
    )
    return tiny.save_around(strict, tmp_path_factory.mktemp("strict"))


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        ("sdu", "s(0 1)u(2)"),
        ("ssuu", "s(0 1)u(2 3)"),
        ("suadu", "s(0 3)u(1)a(2)u(4)"),
        ("uasu", "s(2)u(0)a(1)u(3)"),
        ("sus", "s(0 2)u(1)"),
        ("suad", "s(0)u(1)a(2)u(3)"),  # there would be nothing else to answer
        ("suanu", "s(0)u(1)a(2)u(3 4)"),
    ],
)
def test_system_messages_become_the_one_that_a_template_takes(shared, one_system, roles, prompt):
    kinds = {role[0]: {"role": role} for role in ("system", "developer", "user", "assistant")}
    kinds["n"] = kinds["s"] | {IN_PLACE: True}
    messages = [kinds[role] | {"content": str(place)} for place, role in enumerate(roles)]
    reply = shared(one_system).ok("/chat_tokenize", {"messages": messages})
    assert reply["templated_text"].replace("\n\n", " ") == prompt


@pytest.mark.parametrize(
    "said",
    [
        {"content": None, "refusal": "no tea", "annotations": [], "audio": None},
        {"content": [{"type": "text", "text": "no "}, {"type": "refusal", "refusal": "tea"}]},
    ],
)
def test_a_refusal_is_what_the_assistant_said(client, said):
    messages = [*ASKED, {"role": "assistant"} | said, *ASKED]
    prompt = client.ok("/chat_tokenize", {"messages": messages})["templated_text"]
    assert "assistant:\nno tea</s>" in prompt
