"""Languages, lengths and truncation of translators, against transformers."""

import shutil

import pytest
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART50
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB

from tests import oracle, tiny, translators
from tests.serving import serve
from tokenmill.text.codes import COMMON, closest, language_name, plain_code, two_letters
from tokenmill.translation.detection import detect
from tokenmill.translation.languages import Languages

TEXT = "le chat dort sur le mur."
GREEDY = {"num_beams": 1, "max_new_tokens": 6}


@pytest.mark.parametrize("kind", tiny.LANGUAGES)
def test_languages_are_marked_as_the_tokenizer_marks_them(shared, translator, kind):
    folder, (source, target) = translator(kind), tiny.LANGUAGES[kind]
    client, tokenizer = shared(folder, quantize="none"), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer._build_translation_inputs(
        TEXT, return_tensors=None, src_lang=source, tgt_lang=target
    )
    ids, code = inputs["input_ids"], inputs["forced_bos_token_id"]
    option = "decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id"
    ((expected, _),) = oracle.generate(folder, ids, **GREEDY, **{option: code})
    languages = {"src_lang": source, "tgt_lang": target}
    reply = client.generate(TEXT, details=True, **GREEDY, **languages)
    assert [token["id"] for token in reply["details"]["tokens"]] == expected
    assert target not in reply["generated_text"].split()[:1]
    assert [
        t["id"] for t in client.ok("/tokenize", {"inputs": TEXT, "parameters": languages})
    ] == ids
    tokenizer.truncation_side = "left"
    kept = tokenizer(TEXT, truncation=True, max_length=5).input_ids
    assert client.text(TEXT, truncate=5, **GREEDY, **languages) == client.text(
        kept, tgt_lang=target, **GREEDY
    )
    assert target in client.refusal(TEXT, src_lang=source, tgt_lang="deutsch")
    plain = client.tokens(TEXT, src_lang="FR", tgt_lang="de-AT", **GREEDY)
    assert plain == client.tokens(TEXT, **GREEDY, **languages)


@pytest.mark.parametrize("kind", tiny.LANGUAGES)
def test_no_language_is_assumed(shared, translator, kind):
    client, (source, target) = shared(translator(kind), quantize="none"), tiny.LANGUAGES[kind]
    assert "`src_lang` must say" in client.refusal(TEXT, tgt_lang=target)
    assert "`src_lang` must say" in client.post("/tokenize", json={"inputs": TEXT}).text
    asked = {"prompt": TEXT, "tgt_lang": target}
    assert client.post("/v1/completions", json=asked).json()["error"]["param"] == "src_lang"
    if kind != "mbart":  # whose config starts the decoder with a language
        assert "`tgt_lang` must say" in client.refusal(TEXT, src_lang=source)
    if kind == "nllb":
        assert client.text(TEXT, src_lang=source, forced_bos_token=target) == client.text(
            TEXT, src_lang=source, tgt_lang=target
        )


@pytest.mark.parametrize("kind", ["nllb", "marian"])
def test_the_examples_of_docs_name_their_languages(shared, translator, kind):
    client = shared(translator(kind), quantize="none")
    paths = client.get("/openapi.json").json()["paths"]
    for path in ("/generate", "/v1/completions"):
        examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
        assert client.ok(path, examples["A prompt"]["value"])


@pytest.mark.parametrize("stated_by", ["operator", "tokenizer", "task"])
def test_a_stated_source_language_is_taken(shared, translator, tmp_path, stated_by):
    folder, settings = shutil.copytree(translator("nllb"), tmp_path / "copy"), {}
    source = "eng_Latn" if stated_by == "task" else "fra_Latn"
    if stated_by == "operator":
        settings["generation_defaults"] = {"src_lang": source}
    elif stated_by == "tokenizer":
        tiny.edit_json(folder / "tokenizer_config.json", src_lang=source)
    else:
        tiny.edit_json(folder / "config.json", task_specific_params={"translation_en_to_de": {}})
    told = shared(translator("nllb"), quantize="none")
    with serve(folder, quantize="none", **settings) as client:
        assert client.tokens(TEXT, tgt_lang="deu_Latn") == told.tokens(
            TEXT, src_lang=source, tgt_lang="deu_Latn"
        )


@pytest.mark.parametrize("kind", [*tiny.LANGUAGES, "marian"])
def test_a_translator_splits_by_default(shared, translator, kind):
    client, said = shared(translator(kind), quantize="none"), [TEXT, "the tea is red."]
    source, target = tiny.LANGUAGES.get(kind, ("en", "deu"))
    options, text = GREEDY | {"src_lang": source, "tgt_lang": target}, "\n\n".join(said)
    expected = "\n\n".join(client.text(each, **options).strip() or each for each in said)
    assert client.text(text, **options) == expected
    assert "parts" not in client.details(text, split="none", **options)
    if kind == "marian":
        assert client.text(f">>deu<< {text}", **GREEDY) == expected
    else:  # into its own language, it summarizes or corrects
        assert "parts" not in client.details(text, **options | {"tgt_lang": "fr"})


def test_marian_takes_its_target_before_the_source(shared, translator):
    client = shared(translator("marian"), quantize="none")
    assert client.tokens(TEXT, src_lang="en", tgt_lang="deu") == client.tokens(f">>deu<< {TEXT}")
    assert client.tokens(TEXT, src_lang="eng", tgt_lang="fr") == client.tokens(f">>fra<< {TEXT}")
    assert "`src_lang` must be" in client.refusal(TEXT, src_lang="fr", tgt_lang="de")
    assert "no language codes" in shared(translator("t5"), quantize="none").refusal(
        "a", tgt_lang="de"
    )


@pytest.mark.parametrize(("target", "needed"), [("ROMANCE", True), ("mul", True), ("deu", False)])
def test_marian_needs_a_target_if_it_has_a_group_of_them(shared, tmp_path, target, needed):
    translators.save("marian", tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", target_lang=target)
    client = shared(tmp_path, quantize="none")
    reply = client.post("/generate", json={"inputs": TEXT, "parameters": GREEDY})
    assert (reply.status_code, "`tgt_lang`" in reply.text) == (422 if needed else 200, needed)
    assert client.tokens(TEXT, tgt_lang="fr") == client.tokens(f">>fra<< {TEXT}")


@pytest.mark.parametrize(
    ("code", "nllb", "mbart50", "m2m100"),
    [
        ("ar", "arb_Arab", "ar_AR", "ar"),
        ("fa", "pes_Arab", "fa_IR", "fa"),
        ("fa-AF", "prs_Arab", "fa_IR", "fa"),
        ("zh", "zho_Hans", "zh_CN", "zh"),
        *((code, "zho_Hant", None, None) for code in ("zt", "zh-hant", "zh_TW")),
        *((code, "por_Latn", "pt_XX", "pt") for code in ("pb", "pt-BR", "PT_pt")),
        *((code, "nob_Latn", None, "no") for code in ("no", "nb")),
        *((code, "tgl_Latn", "tl_XX", "tl") for code in ("tl", "fil")),
        ("ko", "kor_Hang", "ko_KR", "ko"),
        ("ps", "pbt_Arab", "ps_AF", "ps"),
        ("tw", "twi_Latn", None, None),
        ("sr-Latn", None, None, None),
        ("german", None, None, None),
    ],
)
def test_a_plain_code_stands_for_each_familys_own(code, nllb, mbart50, m2m100):
    found = [closest(code, known) for known in (NLLB, MBART50, M2M100["m2m100"])]
    assert found == [nllb, mbart50, m2m100]


@pytest.mark.parametrize("known", [NLLB, MBART50, M2M100["m2m100"], COMMON])
def test_every_language_has_a_plain_code_that_leads_back_to_it(known):
    plain = [plain_code(own, known) for own in known]
    assert [closest(code, known) for code in plain] == [*known]
    assert {"de", "en", "fa", "ko", "zh"} <= {*plain}
    assert not [code for code in plain if "_" in code]


def test_tags_and_single_pairs_take_plain_codes():
    tagged = Languages(target_tags=dict.fromkeys(["cmn_Hant", "cmn_Hans", "fr_CA", "fr", "pob"], 0))
    asked = ["zh", "zt", "fr-FR", "fr-ca", "pt", "de"]
    assert [*map(tagged.own_target, asked)] == ["cmn_Hans", "cmn_Hant", "fr", "fr_CA", "pob", None]
    pair = Languages(source="zho", target="eng", bilingual=True)
    assert pair.directions() == {"zh": ["en"]}
    assert [*map(pair.own_source, ["zt", "fr"])] == ["zho", None]
    group = Languages(source="mul", target="eng", bilingual=True)
    assert [*map(group.own_source, ["fr", "xx"])] == ["fr", None]


def test_the_names_of_codes_and_the_codes_of_names():
    names = {"deu_Latn": "German", "en_XX": "English", "pb": "Brazilian Portuguese"}
    names |= {"zh-TW": "Traditional Chinese", "sr_Latn": "Serbian (Latin)", "xx": "xx"}
    assert {code: language_name(code) for code in names} == names
    assert [*map(two_letters, ["spa_Latn", "pt-BR", "german", "Dutch"])] == ["es", "pt", "de", "nl"]


def test_a_short_text_is_taken_for_an_expected_language_and_a_long_one_is_not():
    assert detect("Internal server error", ["en"]).language == "en"
    assert detect("Open file", ["dan_Latn"]).language == "da"
    marked = f'<a class="the-first-thing" href="https://example.org/about-the-weather">{TEXT}</a>'
    assert detect(marked, ["en"]).language == "fr"


def test_on_t5_the_languages_stand_for_the_task(shared):
    client, text = shared("google-t5/t5-small", quantize="none"), "Good morning. Thank you."
    assert client.text(text, tgt_lang="de") == "Guten Morgen. Vielen Dank."
    french = {"inputs": text, "parameters": {"src_lang": "en-GB", "tgt_lang": "FR"}}
    worded = {"inputs": f"translate English to French: {text}"}
    assert client.ok("/tokenize", french) == client.ok("/tokenize", worded)
    (part,) = client.details(worded["inputs"][:42], tgt_lang="de", split="sentences")["parts"]
    assert part["source"] == "translate English to French: Good morning."
    for asked, said in (
        ({"tgt_lang": "es"}, "`tgt_lang` is 'es', but this model translates only English to G"),
        ({"src_lang": "fr", "tgt_lang": "de"}, "`src_lang` is 'fr', but"),
        ({"src_lang": "en"}, "`src_lang` needs `tgt_lang`"),
        ({"tgt_lang": "de", "prefix": "summarize: "}, "drop one"),
    ):
        assert said in client.refusal(text, **asked)
    assert client.get("/info").json()["languages"] == ["de", "fr", "ro"]


@pytest.mark.parametrize("default", [{"prefix": "the red "}, {"src_lang": "en", "tgt_lang": "fr"}])
def test_on_flan_t5_the_callers_task_beats_the_operators(translator, tmp_path, default):
    folder, task = tmp_path / "flan-t5", "translate Spanish to Brazilian Portuguese: "
    with serve(shutil.copytree(translator("t5"), folder), generation_defaults=default) as client:
        by_code = client.details(TEXT, src_lang="es", tgt_lang="pb", **GREEDY)
        in_words = client.details(TEXT, prefix=task, **GREEDY)
        assert [t["logprob"] for t in by_code["tokens"]] == [
            t["logprob"] for t in in_words["tokens"]
        ]
        assert "must differ" in client.refusal(TEXT, src_lang="de", tgt_lang="deu")
        assert "got 'xx'" in client.refusal(TEXT, tgt_lang="xx")


def test_the_checkpoints_length_raises_the_default_and_a_cut_is_warned_about(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("m2m_100"), tmp_path / "long")
    changes = {"max_length": 200, "min_length": 200, "encoder_no_repeat_ngram_size": 3}
    tiny.edit_json(folder / "generation_config.json", **changes)
    with serve(folder) as client:
        details = client.details("a", num_beams=1, max_new_tokens=None)
    assert details["generated_tokens"] == 199
    assert details["warnings"] == [
        "The checkpoint's `encoder_no_repeat_ngram_size` is not supported.",
        "The output was cut at its limit of 199 tokens, and may be incomplete.",
    ]


def test_the_task_calls_of_inference_client(shared, translator):
    served = shared("google-t5/t5-small", quantize="none")
    client, text = (
        InferenceClient(served.url, token="none"),
        "translate English to German: Good morning.",
    )
    assert client.translation(text).translation_text == "Guten Morgen."
    assert "lacks some characters" in served.details("summarize: 雨")["warnings"][0]
    long = "summarize: " + "The bridge was shut on Monday. " * 200
    reply = client.summarization(
        long, truncation="longest_first", generate_parameters={"max_length": 9}
    )
    kept = AutoTokenizer.from_pretrained("google-t5/t5-small")(long, truncation=True).input_ids
    assert reply.summary_text == served.text(kept, max_new_tokens=8)
    nllb, languages = (
        shared(translator("nllb"), quantize="none"),
        {"src_lang": "fra_Latn", "tgt_lang": "deu_Latn"},
    )
    reply = InferenceClient(nllb.url, token="none").translation(TEXT, **languages)
    assert reply.translation_text == nllb.text(TEXT, max_new_tokens=None, **languages)
