"""Languages, lengths and truncation of translators, against transformers."""

import shutil

import pytest
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer

from tests import oracle, tiny
from tests.serving import serve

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
    assert client.tokens(TEXT, truncate=5, **GREEDY, **languages) == client.tokens(
        kept, tgt_lang=target, **GREEDY
    )
    assert "No `src_lang` was given" in client.details(TEXT, tgt_lang=target)["warnings"][0]
    assert target in client.refusal(TEXT, tgt_lang="deutsch")


def test_marian_takes_its_target_before_the_source(shared, translator):
    client = shared(translator("marian"), quantize="none")
    assert client.tokens(TEXT, src_lang="en", tgt_lang="deu") == client.tokens(f">>deu<< {TEXT}")
    assert "no language codes" in shared(translator("t5"), quantize="none").refusal(
        "a", tgt_lang="de"
    )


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
