"""Each layout's row gives what the same prompt gives over HTTP."""

import csv
import json
from pathlib import Path

import numpy
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.encoders import models
from tests.serving import user
from tokenmill import LLM
from tokenmill.cli.batch.prompts import prompt_of
from tokenmill.cli.batch.rows import BatchJob, DatasetRow

ANSWER = [{"role": "assistant", "content": "red"}]
SYSTEM = [{"role": "system", "content": "be"}]
SHARED = [{"from": "human", "value": "tea"}, {"from": "gpt", "value": "red"}]
CALLED = [
    {"from": "function_call", "value": '{"name": "f"}'},
    {"from": "observation", "value": "hot"},
]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({"instruction": "say", "input": "tea", "text": "all of it"}, user("say\n\ntea")),
        ({"instruction": "say", "input": None, "output": "red"}, user("say")),
        ({"instruction": "say", "context": "tea", "system": "be"}, SYSTEM + user("say\n\ntea")),
        (
            {"instruction": "say", "output": "", "history": [["tea", "red"]]},
            user("tea") + ANSWER + user("say"),
        ),
        ({"instruction": "say"}, user("say")),
        ({"prompt": "tea", "System": "be"}, SYSTEM + user("tea")),
        ({"question": "tea", "system_prompt": "be"}, SYSTEM + user("tea")),
        ({"prompt": "tea", "system": float("nan")}, user("tea")),
        ({"messages": user("tea"), "system": "be"}, SYSTEM + user("tea")),
        ({"messages": SYSTEM + user("tea"), "system": "be"}, SYSTEM + user("tea")),
        ({"messages": (user("tea") + ANSWER) * 2}, user("tea") + ANSWER + user("tea")),
        ({"messages": str(user("tea") + ANSWER)}, user("tea")),
        ({"messages": str(numpy.array(user("tea") + ANSWER))}, user("tea")),
        (
            {"conversations": [SHARED[0], *CALLED, SHARED[1]]},
            [
                *user("tea"),
                {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
                {"role": "tool", "content": "hot"},
            ],
        ),
        ({"conversations": SHARED * 2}, user("tea") + ANSWER + user("tea")),
        ({"conversations": json.dumps(SHARED), "system": "be"}, SYSTEM + user("tea")),
        ({"messages": json.dumps(user("tea") + ANSWER)}, user("tea")),
    ],
)
def test_the_layouts_of_datasets(fields, inputs, tmp_path):
    assert (
        prompt_of(DatasetRow(1, fields), BatchJob(tmp_path, tmp_path), chats=True).inputs == inputs
    )


def test_alpaca_is_plain_text_for_a_model_without_a_chat_template(tmp_path):
    row, job = DatasetRow(1, {"instruction": "say", "input": "tea"}), BatchJob(tmp_path, tmp_path)
    assert prompt_of(row, job, chats=False).inputs == "say\n\ntea"


def test_text_is_a_users_turn_unless_it_is_to_be_completed(batch, small):
    rows, turn, completed = [{"prompt": "tea"}], small.text(user("tea")), small.text("tea")
    assert turn != completed
    for flags, more, expected in (
        ([], {}, turn),
        (["--raw"], {}, completed),
        ([], {"return_full_text": True}, f"tea{completed}"),
    ):
        assert batch(rows, *flags, parameters=json.dumps({"max_new_tokens": 12} | more)) == 0
        assert batch.texts() == [expected]
        batch.output.unlink()


def test_text_is_completed_where_no_chat_could_fit(batch, small, caplog):
    assert batch([{"prompt": "tea"}], "--max-input-tokens", 6) == 0
    assert (batch.texts(), "No chat fits" in caplog.text) == ([small.text("tea")], True)


def test_a_row_says_when_its_system_is_unread_or_its_text_has_a_template(batch):
    rows = [{"prompt": "<s>[INST] tea [/INST]"}, {"prompt": "tea", "system": "be"}]
    for flags, place, words in (([], 0, "give --raw"), (["--raw"], 1, "`system` was not read")):
        assert batch(rows, *flags) == 0
        warnings = [each["details"].get("warnings") for each in batch.records()]
        assert (words in warnings[place][0], warnings[1 - place]) == (True, None)
        batch.output.unlink()


def test_a_recorded_answer_is_continued_only_if_that_is_asked_for(batch, small):
    chat, asked = user("tea") + ANSWER, {"continue_final_message": True}
    assert batch([{"messages": chat}, {"messages": chat, "parameters": asked}]) == 0
    assert batch.texts() == [small.text(user("tea")), small.text(chat)]


def test_a_rows_tools_are_shown_in_any_usual_form(batch, shared, roomy):
    tools = [{"type": "function", "function": FUNCTION}]
    padded = {"type": "object", "properties": {"a": {"type": "string"}, "b": None}}
    forms = [tools, json.dumps(tools), [FUNCTION], [FUNCTION | {"parameters": padded}]]
    rows = [{"messages": user("tea"), "tools": each} for each in (*forms, "", "saw, nails")]
    parameters = {"max_new_tokens": 2, "decoder_input_details": True}
    assert batch(rows, parameters=json.dumps(parameters), model=roomy) == 1
    *done, data = batch.records()
    client = shared(roomy)
    plain, shown = (client.details(user("tea"), **parameters, tools=t) for t in (None, tools))
    assert plain["prefill"] != shown["prefill"]
    assert [each["details"]["prefill"] for each in done] == [shown["prefill"]] * 4 + [
        plain["prefill"]
    ]
    assert "--ignore-row-parameters" in data["error"]


@pytest.mark.parametrize("flags", [["--ignore-row-parameters"], ["--template", "{text}"]])
def test_system_and_tools_can_be_only_data(batch, small, flags):
    assert batch([{"text": "tea", "system": "mail", "tools": "saw"}], *flags) == 0
    assert batch.texts() == [small.text(user("tea"))]


def test_a_template_takes_fields_as_text(batch, small):
    rows = [{"My word": "{n} tea", "n": 7}, {"My word": "", "n": None}, {"n": 1}]
    assert batch(rows, "--template", "{{a}} {my word}: {n}?") == 1
    filled, empty, lacking = batch.texts()
    assert filled == small.text(user("{a} {n} tea: 7?"))
    assert ("is empty" in empty, "no column 'my word'" in lacking) == (True, True)


def test_a_templates_opening_goes_before_each_sentence(batch, small):
    rows, split = [{"a": "The tea. The rain."}], '{"split": "sentences", "max_new_tokens": 12}'
    assert batch(rows, "--template", "say: {a}", parameters=split) == 0
    assert batch.texts() == [small.text(user(rows[0]["a"]), split="sentences", prefix="say: ")]
    batch.output.unlink()
    assert batch(rows, "--template", "{a}?", parameters=split) == 1
    assert "some text and then one field" in batch.texts()[0]


def test_a_rows_own_parameters_win(batch, small):
    own = [{"max_new_tokens": 3}, '{"max_length": 20}', "", {"top_q": 1}, "x and y"]
    rows = [{"prompt": "tea", "parameters": each} for each in own]
    assert batch(rows) == 1
    *texts, unknown, unreadable = batch.texts()
    assert texts == [small.text(user("tea"), max_new_tokens=n) for n in (3, 4, 12)]
    assert ("`top_q` is unknown" in unknown, "--ignore-row" in unreadable) == (True, True)
    batch.output.unlink()
    assert batch(rows, "--ignore-row-parameters") == 0
    assert batch.texts() == [small.text(user("tea"))] * 5


def test_openais_batch_file_gets_openais_output(batch, small, caplog):
    chat = {"model": "gpt-4o-mini", "messages": user("tea"), "temperature": 0, "max_tokens": 4}
    text = {"prompt": "tea", "temperature": 0}
    asked = [("chat/completions", chat), ("completions", text), ("embeddings", text)]
    asked += [("chat/completions", chat | {"n": 999})]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": f"/v1/{url}", "body": body}
        for n, (url, body) in enumerate(asked)
    ]
    assert [batch(rows[:3]), batch(rows)] == [1, 1]
    assert ("2 of 4 rows failed" in caplog.text, "2 of 4 rows were cut" in caplog.text) == (
        True,
    ) * 2
    lines = batch.records()
    assert all(set(line) == {"id", "custom_id", "response", "error"} for line in lines)
    assert [line["custom_id"] for line in lines] == ["r0", "r1", "r2", "r3"]
    assert [line["response"]["status_code"] for line in lines] == [200, 200, 400, 400]
    chatted, completed, embedded, crowded = (line["response"]["body"] for line in lines)
    served = small.ok("/v1/chat/completions", chat | {"model": None})
    assert ChatCompletion(**chatted).choices == ChatCompletion(**served).choices
    assert Completion(**completed).choices[0].text == small.text("tea")
    assert "give --embedding-model-id" in embedded["error"]["message"]
    assert crowded["error"]["param"] == "n"


def test_lines_for_responses_are_answered_counted_and_exported(batch, small, caplog, tmp_path):
    asked = {"model": "gpt-4o-mini", "input": "tea", "instructions": "be", "temperature": 0}
    bodies = [asked | {"max_output_tokens": 4}, asked, asked | {"previous_response_id": "resp_1"}]
    rows = [{"custom_id": n, "url": "/v1/responses", "body": x} for n, x in enumerate(bodies)]
    assert batch(rows, "--export", tmp_path / "out.csv") == 1
    assert "2 of 3 rows were cut" in caplog.text
    *answers, refusal = (line["response"]["body"] for line in batch.records())
    texts = [small.text(SYSTEM + user("tea"), max_new_tokens=limit) for limit in (4, 12)]
    assert [Response(**each).output_text for each in answers] == texts
    assert [each["store"] for each in answers] == [False, False]
    assert refusal["error"]["param"] == "previous_response_id"
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["generated_text"] for row in csv.DictReader(file)] == [*texts, ""]


def test_lines_for_embeddings_are_answered_and_exported(batch, beside, caplog, tmp_path):
    embedder, inputs = Path(beside["embedding_model_id"]), ["tea", ["rain", "cats"], "tea " * 99]
    bodies = [{"model": "text-embedding-3-small", "input": each} for each in inputs]
    rows = [{"custom_id": n, "url": "/v1/embeddings", "body": x} for n, x in enumerate(bodies)]
    assert batch(rows[:2]) == 1
    assert batch(rows[:2], "--embedding-model-id", embedder, "--retry-failed") == 0
    with LLM(embedder, device="cpu") as llm:
        expected = llm.embed(["tea", "rain", "cats"]).tolist()
    for options in ({"model": embedder}, {}):
        batch.output.unlink()
        flags = [] if options else ["--embedding-model-id", embedder]
        assert batch(rows, "--export", tmp_path / "out.csv", *flags, **options) == 1
        *answers, refusal = (line["response"]["body"] for line in batch.records())
        replies = [CreateEmbeddingResponse(**each) for each in answers]
        assert [each.embedding for reply in replies for each in reply.data] == expected
        assert refusal["error"]["code"] == "context_length_exceeded"
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert json.loads(next(csv.DictReader(file))["embedding"]) == expected[0]
    assert batch(rows * 2, "--embedding-model-id", models.save("bert", tmp_path / "other")) == 1
    assert "--embedding-model-id was" in caplog.text


def test_an_openai_line_is_refused_as_its_route_refuses_it(batch, small):
    faults = [{"guided_regex": "a", "guided_choice": ["b"]}, {"num_beams": 2}, {"n": 999}]
    bodies = [{"messages": user("tea")} | each for each in faults]
    bodies.append({"messages": user("the rain " * 2000)})
    assert batch([{"custom_id": n, "body": body} for n, body in enumerate(bodies)]) == 1
    served = [small.post("/v1/chat/completions", json=body).json() for body in bodies]
    assert [line["response"]["body"] for line in batch.records()] == served
    assert [each["error"]["param"] for each in served] == [
        "guided_regex",
        "num_beams",
        "n",
        "messages",
    ]
