"""Placeholders, `format` and `glossary`, over HTTP."""

import re

import pytest

from tests.serving import joined, user

GERMAN = {"src_lang": "en", "tgt_lang": "de", "max_new_tokens": None}
MESSAGE = "Hello %(name)s, you have {count} new messages."
PAGE = (
    '<p>Press <a href="/a?b=1&amp;c">the <i>red</i> button</a> for <code>%s</code>, %s and %d.</p>'
)


@pytest.fixture
def t5(shared):
    return shared("google-t5/t5-small", quantize="none")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (MESSAGE, {}, "Hallo %(name)s, Sie haben {count} neue Nachrichten."),
        ("The file %s has %d errors.", {}, "Die Datei %s hat %d Fehler."),
        ("Name: ", {}, "Name: "),
        (r"Don\'t delete this file.", {}, "Löschen Sie diese Datei nicht."),
        ("🚀 We live in 東京.", {}, "🚀 Wir leben in 東京."),
        ("It is 10\xa0km away.", {}, "Es ist 10\xa0km entfernt."),
        ("# The house {#house}\n", {"format": "markdown"}, "# Das Haus {#house}\n"),
        (
            "The house. {% if a %} The door. {% endif %} The cat.",
            {"format": "markdown"},
            "Das Haus. {% if a %} Die Tür. {% endif %} Die Katze.",
        ),
        (
            "It is cold. It rains.\n\n```\nThe code.\n```\n\n- The door is open.\n",
            {"split": "chunks"},
            "Es ist kalt, es regnet.\n\n```\nThe code.\n```\n\n- Die Tür ist offen.\n",
        ),
        ("Changes are not allowed.", {}, "Veränderungen sind nicht erlaubt."),
        (
            "- Read [the guide](docs/the_house.md) before you run `make tea`.\n",
            {},
            "- Lesen Sie [die Anleitung](docs/the_house.md), bevor Sie `make tea` ausführen.\n",
        ),
        (
            "I have **read** the [old book](a 'The title').\n\n```\nThe code.\n```\n",
            {"format": "markdown"},
            "Ich habe das [alte Buch](a 'The title') **gelesen**.\n\n```\nThe code.\n```\n",
        ),
        (
            '<p id="cat">It is <em>cold. We</em> drink &lt;b&gt; tea<sup>1</sup> today.</p>',
            {"format": "html"},
            '<p id="cat">Es ist <em>kalt. Wir</em> trinken heute &lt;b&gt; Tee<sup>1</sup>.</p>',
        ),
        (
            "The shopping cart is empty.",
            {"glossary": {"shopping cart": "Einkaufsbeutel"}},
            "Der Einkaufsbeutel ist leer.",
        ),
        ("The door is open.", {"glossary": {"door": "Öffnung"}}, "Der Öffnung ist offen."),
    ],
)
def test_a_real_translator(t5, text, options, expected):
    assert t5.generate(text, **GERMAN, **options) == {"generated_text": expected}
    assert joined(t5.frames(text, **GERMAN, **options)) == expected


@pytest.mark.parametrize("split", ["sentences", "chunks", "none"])
@pytest.mark.parametrize(
    "kept", ["{n, plural,\n  one {# cat}\n  other {# cats}}", "{% if cat and\n dog %}"]
)
def test_a_template_over_several_lines_is_kept(t5, kept, split):
    assert kept in t5.text(f"You have {kept} in the house.", split=split, format="text", **GERMAN)


@pytest.mark.parametrize("blank", ["  ", "\n"])
def test_nothing_is_made_up_for_a_blank_text(t5, blank):
    assert "cannot be empty" in t5.refusal(blank, **GERMAN)


@pytest.mark.parametrize("options", [{}, {"split": "chunks"}, {"split": "none", "format": "text"}])
@pytest.mark.parametrize("escape", ["\\'", "''"])
def test_a_text_that_escapes_its_apostrophes_gets_them_escaped(t5, escape, options):
    text = "Don't open the application for {0}."
    french = t5.text(text, **GERMAN | {"tgt_lang": "fr"})
    assert "l'application" in french
    escaped = t5.text(text.replace("'", escape), **GERMAN | {"tgt_lang": "fr"}, **options)
    assert escaped == french.replace("'", escape)


@pytest.mark.parametrize("text", ["{0} / {1}", "{}: {}%", "👍"])
def test_placeholders_alone_are_copied(t5, text):
    assert t5.text(text, **GERMAN) == text


@pytest.mark.parametrize(
    ("kind", "link"),
    [("html", '<a href="{}">{}</a>'), ("text", '<a href="{}">{}</a>'), ("markdown", "[{1}]({0})")],
)
def test_a_link_does_not_take_its_placeholder_past_another(t5, kind, link):
    def filled(address):
        text = f"You must {link.format(address, 'confirm')} the account %s."
        output = t5.text(text, format=kind, **GERMAN)
        return output % ("URL", "NAME") if address == "%s" else output % "NAME"

    assert re.search("Konto NAME.*URL", filled("URL"))  # the verb would go last
    assert re.search(r'(href="|\]\()URL.*NAME', filled("%s"))


def test_a_chunk_has_room_for_its_terms(t5):
    options = GERMAN | {"split": "chunks", "truncate": 40, "glossary": {"cat": "Hauskatzenjunges"}}
    reply = t5.generate("The cat sleeps. " * 6, **options)
    assert (reply["generated_text"].count("Hauskatzenjunges"), "warnings" in reply) == (6, False)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("The house is nice 🙂 and the car 🚗 is red. " * 5, {"truncate": 64}),
        ("Good work 🙂. " * 120, {}),
        ("Open the dashboard now. " * 100, {"glossary": {"dashboard": '"A/B"-Test (C++)'}}),
        ("Click **Save** or *Open* now. " * 51, {}),
    ],
)
def test_a_chunk_fits_as_the_model_reads_it(t5, text, options):
    details = t5.details(text, split="chunks", **GERMAN | {"max_new_tokens": 1}, **options)
    assert 1 < len(details["parts"]) <= text.count(".") / 1.5
    assert not any("prompt was cut" in each for each in details["warnings"])


def test_a_chunk_has_room_to_run_again_with_its_tags_pinned(t5):
    text = 'We have <a href="%s">sent</a> %s today. ' * 2
    reply = t5.generate(text, split="chunks", truncate=32, **GERMAN)
    assert (reply["generated_text"].count("%s"), reply.get("warnings")) == (4, None)


def test_every_way_to_ask_keeps_placeholders(t5):
    task, expected = "translate English to German: ", t5.text(MESSAGE, **GERMAN)
    assert t5.text(task + MESSAGE, max_new_tokens=None) == expected
    assert t5.ok("/v1/completions", {"prompt": task + MESSAGE})["choices"][0]["text"] == expected
    assert t5.text(MESSAGE, split="chunks", **GERMAN) == expected
    assert t5.text(MESSAGE, split="none", format="text", **GERMAN) == expected
    assert "{count}" not in t5.text(MESSAGE, split="none", **GERMAN)
    asked = {"q": "<b>Good</b> tea.", "source": "en", "target": "de", "format": "html"}
    reply = t5.ok("/translate", asked | {"glossary": {"tea": "Chai"}})
    assert reply == {"translatedText": "<b>Gutes</b> Chai."}


def test_a_clause_that_the_model_would_drop_is_forced(t5):
    form = (
        "We suggest that implementors may also interpret {} as being equivalent to {}, for users "
        "who wish to avoid a runtime dependency on the {} package."
    )
    assert "X2" not in t5.text(form.format("X1", "X2", "X3"), **GERMAN)
    reply = t5.generate(form.format("`a`", "`b`", "`c`"), **GERMAN)
    assert "`a` auch als `b`" in reply["generated_text"]
    assert "warnings" not in reply


def test_parts_have_their_places_in_the_source(t5):
    said = ["It is cold in the whole **town** today, and\n> it rains.", "Fill the cart {n}."]
    text = "> {} {}\n".format(*said)
    parts = t5.details(text, glossary={"cart": "Korb"}, **GERMAN)["parts"]
    assert [text[part["start"] : part["end"]] for part in parts] == said
    (passage,) = t5.details(text, format="markdown", **GERMAN)["parts"]
    assert passage["source"] == " ".join(said)


def test_what_cannot_be_kept_or_read_is_told(t5):
    several = t5.generate(MESSAGE, num_return_sequences=2, **GERMAN)
    assert "may change the text's placeholders" in several["warnings"][0]
    cut = t5.generate(MESSAGE, **GERMAN | {"max_new_tokens": 2})
    assert cut["generated_text"].endswith(" %(name)s {count}")
    assert "left out '{count}'" in cut["warnings"][-1]


@pytest.mark.parametrize("search", [{"num_beams": 1}, {"num_beams": 3}, {"temperature": 1.0}])
@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("kind", ["nllb", "mistral"])
def test_a_random_model_loses_nothing(shared, translator, checkpoint, kind, backend, search):
    options = {} if backend == "auto" else {"backend": backend}
    client = shared(translator(kind) if kind == "nllb" else checkpoint(kind), **options)
    asked = {"src_lang": "fr", "tgt_lang": "de", "format": "html", "glossary": {"for": "FÜR"}}
    output = client.text(PAGE, **asked, **search)
    assert [tag for tag in re.findall("<[^>]*>", output) if "code" not in tag] == [
        tag for tag in re.findall("<[^>]*>", PAGE) if "code" not in tag
    ]
    assert re.findall("%[sd]", output) == ["%s", "%s", "%d"]
    assert ("<code>%s</code>" in output, "FÜR" in output) == (True, True)


def test_a_chat_model_is_asked_in_words(real):
    french = {"src_lang": "en", "tgt_lang": "fr", "max_new_tokens": None}
    asked = (
        "Translate the following text from English into French. Reply with the translation "
        "alone.\nEnglish: The cat is black.\nFrench:"
    )
    expected = real.text(user(asked), do_sample=False, max_new_tokens=None)
    assert real.text("The cat is black.", **french) == expected
    assert real.text(user("The cat is black."), **french) == expected
    reply = real.ok("/translate", {"q": "Open <b>{name}</b> now.", "source": "en", "target": "fr"})
    assert reply["translatedText"].count("<b>{name}</b>") == 1


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("summarize: Tea.", {"format": "html"}, "`format` is for a text to translate"),
        (user("Tea."), GERMAN | {"format": "html"}, "chat template"),
        ("a " * 3000, GERMAN | {"glossary": {"a": "b" * 200}}, "MAX_DOCUMENT_CHARACTERS"),
        ([5, 6], {"glossary": {"a": "b"}}, "`glossary` is for a text to translate"),
        ("Tea.", GERMAN | {"format": "pdf"}, "format`: should be"),
        ("Tea.", GERMAN | {"glossary": {" ": "b"}}, "glossary"),
        ("Tea.", GERMAN | {"format": "html", "split": "chunks"}, '`split` cannot be "chunks"'),
        ("Tea.", GERMAN | {"format": "html", "num_return_sequences": 2}, "with `format`"),
        ("a" + "<b>" * 150 + "b" + "</b>" * 150 + "c", GERMAN | {"format": "html"}, "at most 200"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(t5, text, options, words):
    assert words in t5.refusal(text, **options)
