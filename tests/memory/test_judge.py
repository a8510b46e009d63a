"""Facts, corrections and wishes to forget, with the default models. Any model may read them."""

import asyncio

import pytest

from benchmarks import stories
from tests.serving import user
from tokenmill.memory import review
from tokenmill.settings import DEFAULT_EMBEDDER

CODE, DOG = "My locker code is 4821.", "My dog is called Pepper."


@pytest.fixture
def client(shared, checkpoint, tmp_path_factory):
    options = {"backend": "memory", "data_dir": tmp_path_factory.getbasetemp() / "meaning"}
    return shared(checkpoint("mistral"), memory_embedder=DEFAULT_EMBEDDER, **options)


class Memory:
    def __init__(self, client, name):
        self.client, self.name, self.path = client, name, f"/memories/{name}"

    def say(self, *texts, **options):
        options = {"memory_id": self.name, "max_new_tokens": 1} | options
        return [self.client.details(user(text), **options)["memory"] for text in texts][-1]

    def recall(self, question):
        return self.say(question, update_rule="none")["episodes"]

    def listed(self, **query):
        page = self.client.get(f"{self.path}/episodes", params=query).json()
        return {each["text"]: each for each in page["episodes"]}

    def amend(self, text, /, **changes):
        return self.client.patch(f"{self.path}/episodes/{self.listed()[text]['id']}", json=changes)


@pytest.fixture
def memory(client):
    yield Memory(client, "judged")
    client.delete("/memories/judged")


def test_statements_are_kept_and_erased_one_by_one_with_their_context(memory):
    memory.say("Hi! My sister is called Anna. She is a vet. I live in Leeds and my car is red.")
    listed = memory.listed()
    assert [(text, each["kind"]) for text, each in listed.items()][::-1] == [
        ("Hi!", "remark"),
        ("My sister is called Anna.", "fact"),
        ("She is a vet.", "fact"),
        ("I live in Leeds", "fact"),
        ("my car is red.", "fact"),
    ]
    assert {"My sister is called Anna.", "She is a vet."} <= {*memory.recall("Who is a vet?")}
    memory.client.delete(f"{memory.path}/episodes/{listed['I live in Leeds']['id']}")
    assert memory.recall("What colour is my car?")[0] == "my car is red."
    assert "Leeds" not in str(memory.recall("Where do I live?"))


@pytest.mark.parametrize(
    "text",
    [
        "My wife and I live in Leeds.",
        "I live with my mum and my dad.",
        "My dentist is Dr. Singh.",
        "Mein Termin ist am 3. Mai um zehn.",
    ],
)
def test_one_statement_stays_whole(memory, text):
    memory.say(text)
    assert [*memory.listed()] == [text]


def test_questions_and_requests_are_never_recalled_unless_they_are_said_to_be_facts(memory):
    asked = ["Tell me where I live.", "where do i live", "Sag mir, wo ich wohne", "我住在哪里"]
    memory.say("I live in Leeds.", *asked)
    assert memory.recall("Where do I live?") == ["I live in Leeds."]
    assert memory.recall("I am learning Portuguese.") == []
    assert memory.amend(asked[0], kind="fact").json()["kind"] == "fact"
    assert asked[0] in memory.recall("Where do I live?")


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        ("I live in Leeds.", "I have moved to Bristol.", "Do I still live in Leeds?"),
        ("The rent is 900.", "The rent is 950.", "Is the rent 900?"),
        ("Ich arbeite bei Nokia.", "Ich arbeite jetzt bei Airbus.", "Arbeite ich bei Nokia?"),
        ("我住在上海。", "我搬到北京了。", "我还住在上海吗？"),
    ],
)
def test_a_fact_brings_its_correction(memory, old, new, question):
    details = memory.say(old, DOG, new, question)
    assert (details["episodes"][:2], details["outdated"]) == ([new, old], [old])
    assert memory.listed()[old]["replaced_by"] == memory.listed()[new]["id"]
    assert memory.amend(old, outdated=False).json()["replaced_by"] is None
    assert memory.say(question)["outdated"] == []


@pytest.mark.parametrize(
    "told",
    [
        ("I am allergic to penicillin.", "I am now allergic to walnuts."),
        ("I take metformin.", "I take warfarin."),
        ("My daughter is called Ines.", "My son is called Pavel."),
        ("I live in Leeds.", "My sister has moved to York."),
        ("I work as a nurse.", "I have moved to Bristol."),
        (CODE, "I keep forgetting my locker code."),
        (CODE, "Don't forget my locker code."),
        (CODE, "Vergiss meinen Spindcode nicht."),
        (CODE, "How do I make Chrome forget a password?"),
        (CODE, "Write a poem.", "Forget that."),
    ],
)
def test_what_neither_contradicts_nor_wishes_changes_nothing(memory, told):
    memory.say(*told)
    first = memory.listed()[told[0]]
    assert (first["replaced_by"], first["hidden"]) == (None, False)


@pytest.mark.parametrize(
    ("told", "hidden"),
    [
        ([CODE, DOG, "Please forget my locker code."], [CODE]),
        ([CODE, DOG, "Oublie le code de mon casier."], [CODE]),
        ([DOG, CODE, "Forget that."], [CODE]),
        ([f"{CODE} Forget that. {DOG} Forget that too."], [CODE, DOG]),
        ([CODE, DOG, "Forget everything you know about me."], [CODE, DOG]),
        (
            [CODE, DOG, "My locker code is now 7730.", "Delete my locker code."],
            [CODE, "My locker code is now 7730."],
        ),
    ],
)
def test_a_wish_hides_what_it_names(memory, told, hidden):
    assert memory.say(*told)["hidden"] == hidden
    assert [*memory.listed(hidden=True)] == hidden[::-1]
    assert not {*hidden} & {*memory.recall("What is my locker code?")}


def test_what_is_hidden_reaches_no_prompt_slot_or_search_until_it_is_restored(memory):
    def scores(name):
        options = {"update_rule": "none", "decoder_input_details": True, "max_new_tokens": 1}
        details = memory.client.details(memory.client.encode(CODE), memory_id=name, **options)
        return [each["logprob"] for each in details["prefill"][1:]]

    memory.say(CODE)
    with_slots = scores(memory.name)
    memory.say("Is my locker code 4821?", "Write a haiku about locker code 4821.")
    both = memory.say("Forget that my locker code is 4821. What is my locker code?")
    assert (both["episodes"], both["hidden"]) == ([], [CODE])
    assert with_slots != scores(memory.name) == scores("nobody")
    assert CODE not in memory.listed(query="locker code")
    assert [*memory.listed(query="locker code", hidden=True)] == [CODE]
    memory.client.put(
        f"{memory.path}/state", content=memory.client.get(f"{memory.path}/state").content
    )
    contents = memory.client.get(memory.path).json()
    assert (contents["hidden"], CODE in contents["episodes"]) == ([CODE], False)
    assert memory.amend(CODE, hidden=False).status_code == 200
    assert (memory.recall("What is my locker code?"), scores(memory.name)) == ([CODE], with_slots)
    for bad in ({"outdated": True}, {"kind": "rumour"}, {"text": "a"}):
        assert memory.amend(CODE, **bad).status_code == 422
    assert memory.client.patch(f"{memory.path}/episodes/0", json={}).status_code == 404


def test_no_unrelated_fact_answers_in_place_of_a_hidden_one(memory):
    address = "My delivery address is 9 Oak Lane."
    memory.say(address, "My door code is 7731.", "Please forget my door code.")
    assert memory.recall("What is my door code?") == []
    assert memory.recall("Where should my parcels go?") == [address]


@pytest.mark.parametrize(
    ("told", "new", "question"),
    [
        (
            ("My wife works at a bank.", "She is diabetic."),
            "My wife has changed jobs and now works at a school.",
            "Who is diabetic?",
        ),
        (
            ("My wife works at a bank.", "She is diabetic."),
            "My wife no longer works at the bank.",
            "Who is diabetic?",
        ),
        (
            ("My brother lives in Rome.", "He is deaf."),
            "My brother has moved to Paris.",
            "Who is deaf?",
        ),
    ],
)
def test_a_corrected_context_is_outdated_and_what_leans_on_it_is_not(memory, told, new, question):
    details = memory.say(" ".join(told), new, question)
    assert (set(details["episodes"]), details["outdated"]) == ({*told, new}, [told[0]])


def test_a_fact_and_its_context_can_both_be_corrected(memory):
    told = ["My meeting is on Monday.", "It is in room 4."]
    memory.say(" ".join(told), "My meeting has moved to Tuesday in room 9.")
    assert all(memory.listed()[each]["replaced_by"] for each in told)


def test_the_sentence_after_a_correction_brings_its_own_correction(memory):
    old, new = "My door code is 4411.", "My door code has changed to 9020."
    told = "I live in Leeds.", f"I have moved to Bristol. {old}", new
    details = memory.say(*told, "Which city do I live in?")
    assert details["episodes"][:3] == ["I have moved to Bristol.", new, old]
    assert old in details["outdated"]


def test_a_hidden_question_keeps_no_fact_from_answering_it(memory):
    address, question = "My delivery address is 9 Oak Lane.", "Where should my parcels go?"
    memory.say(address, question)
    assert memory.amend(question, hidden=True).status_code == 200
    assert memory.recall(question) == [address]


def test_added_texts_are_reviewed_as_turns_are_even_after_a_kill(memory, monkeypatch):
    texts = {"texts": [CODE, "I live in Leeds.", "I moved to York.", "Forget my locker code."]}
    with monkeypatch.context() as killed:
        killed.setattr(review.Reviewer, "review", lambda *_: asyncio.sleep(0, []))
        assert memory.client.ok(f"{memory.path}/episodes", texts)["hidden"] == []
    assert CODE not in memory.recall("What is my locker code?")
    assert memory.listed()["I live in Leeds."]["replaced_by"]
    added = memory.client.ok(f"{memory.path}/episodes", texts)
    assert (added["hidden"], added["episode_count"]) == ([CODE], 4)


def test_that_means_what_came_just_before_it(memory):
    texts = [CODE, "Forget that.", DOG, "Forget that.", "I live in Paris."]
    assert memory.client.ok(f"{memory.path}/episodes", {"texts": texts})["hidden"] == [CODE, DOG]
    details = memory.say("My PIN is 1234. Forget that. Where do I live?")
    assert (details["episodes"], details["hidden"]) == (texts[-1:], ["My PIN is 1234."])


def test_only_an_answer_from_recalled_facts_is_greedy_and_only_by_default(memory):
    def seed(text, **options):
        options |= {"memory_id": memory.name, "update_rule": "none", "max_new_tokens": 1}
        return memory.client.details(user(text), **options)["seed"]

    memory.say(DOG)
    assert seed("What is my dog called?") is None
    assert seed("What is my dog called?", temperature=0.5) is not None
    assert memory.recall("Write a poem about my dog.") == [DOG]
    assert seed("Write a poem about my dog.") is not None


@pytest.mark.slow
def test_nine_in_ten_of_the_benchmarks_stories_come_out_right(client):
    told = stories.load(stories.STORIES)[::3]
    for number, story in enumerate(told):
        client.ok(f"/memories/story{number}/episodes", {"texts": story["said"]})
    results = [stories.ask(client, False, number, story) for number, story in enumerate(told)]
    right = [stories.recalls_rightly(each) and stories.spares_the_rest(each) for each in results]
    assert sum(right) >= 0.9 * len(told)
