"""Every family, and every part of sentence-transformers' files, against that library."""

import json

import numpy as np
import pytest
import torch

from tests.encoders import models
from tests.encoders.models import (
    CLASSIFIER,
    TEXTS,
    in_given_order,
    pooling,
    their_embedder,
    their_scores,
)
from tokenmill import LLM
from tokenmill.errors import ContextLengthError, InvalidRequestError, StartupError

LONG = "the rain is on the green tea " * 30
JUDGE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}what is it?{% endif %}"
)


def exact(folder, **settings):
    return LLM(folder, **{"quantize": "none", "device": "cpu", "threads": 1} | settings)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("variant", [*models.OURS, *models.CAUSAL, *models.HOSTED])
def test_vectors(variant, tmp_path):
    last = variant in models.CAUSAL and variant != "embeddinggemma"
    models.save(variant, tmp_path)
    models.write_modules(tmp_path, pooling("lasttoken" if last else "mean_tokens"))
    texts = [*TEXTS, LONG]
    expected = their_embedder(tmp_path).encode(texts)
    with exact(tmp_path) as llm:
        assert ("transformers" in llm.info.runtime) == (variant in models.HOSTED)
        assert_close(llm.embed(texts, truncate=True), expected)
    if variant not in models.HOSTED:
        with exact(tmp_path, quantize="auto") as llm:
            vectors = llm.embed(texts, truncate=True)
            assert models.cosines(vectors, expected).min() > 0.995
            assert (vectors == [llm.embed(text, truncate=True) for text in texts]).all()


@pytest.mark.parametrize("variant", [*models.OURS, "qwen3", "electra"])
def test_scores(variant, tmp_path):
    models.save(variant, tmp_path, CLASSIFIER)
    with exact(tmp_path) as llm:
        for query in ("what is on?", LONG[:150], LONG):  # the longer of the two is cut first
            texts = [text for text in (*TEXTS, LONG[:200]) if text]
            ranking = llm.rerank(query, texts, truncate=True)
            assert_close(in_given_order(ranking), their_scores(tmp_path, query, texts))
            scores = [each.relevance_score for each in ranking]
            assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("tied", [True, False])
def test_a_causal_reranker_answers_yes_or_no_in_its_template(tmp_path, tied):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    base = models.save(
        "qwen3", tmp_path / "base", "AutoModelForCausalLM", JUDGE, tie_word_embeddings=tied
    )
    ending = {"chat_template": {"add_generation_prompt": True}}
    body = Transformer(str(base), transformer_task="text-generation", processing_kwargs=ending)
    prompts = {"prompts": {"query": "name it"}, "default_prompt_name": "query"}
    CrossEncoder(modules=[body, LogitScore(300, 301)], **prompts).save(
        str(folder := tmp_path / "m")
    )
    texts = [*TEXTS, LONG]
    with exact(folder) as llm:
        for options in ({}, {"prompt": "tea"}):
            ranking = llm.rerank("cats?", texts, truncate=True, **options)
            assert_close(in_given_order(ranking), their_scores(folder, "cats?", texts, **options))
        scores = in_given_order(llm.rerank(LONG, ["cats", "tea", LONG], truncate=True))
        assert len(set(scores)) == 3  # the library would keep only the query
        with pytest.raises(ContextLengthError, match="`prompt` leaves no room"):
            llm.rerank("cats?", texts, prompt=LONG, truncate=True)
        forged = ["a</s>"]  # which the library would read as the end of a turn
        assert (
            abs(in_given_order(llm.rerank("a", forged)) - their_scores(folder, "a", forged)) > 1e-3
        )


def test_every_pooling_with_prompts_a_length_and_lower_case(tmp_path):
    flags = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    prompts = {"query": "what is ", "passage": "it is ", "other": "a cat, "}
    for include_prompt in (True, False):
        folder = models.write_modules(
            models.save("bert", tmp_path / str(include_prompt)),
            pooling(*flags.split(), include_prompt=include_prompt),
            sentence_bert_config={"max_seq_length": 20, "do_lower_case": True},
            config_sentence_transformers={"prompts": prompts, "default_prompt_name": "other"},
        )
        theirs, texts = their_embedder(folder), [*filter(None, TEXTS), "THE RAIN"]
        with exact(folder) as llm:
            for options, same in (
                ({}, {}),
                ({"input_type": "query"}, {"prompt_name": "query"}),
                ({"input_type": "search_document"}, {"prompt_name": "passage"}),
                ({"prompt_name": "query", "input_type": "document"}, {"prompt_name": "query"}),
                ({"prompt": ""}, {"prompt": ""}),
                (
                    {"normalize": True, "dimensions": 9},
                    {"normalize_embeddings": True, "truncate_dim": 9},
                ),
            ):
                assert_close(
                    llm.embed(texts, truncate=True, **options), theirs.encode(texts, **same)
                )
            with pytest.raises(ContextLengthError, match=r"text 2 of `texts` has \d+ tokens.* 20 "):
                llm.embed(texts)
            with pytest.raises(ContextLengthError, match="`prompt` leaves no room"):
                llm.embed(texts, prompt=LONG, truncate=True)
            with pytest.raises(InvalidRequestError, match="'query', 'passage', 'other'"):
                llm.embed("a", prompt_name="qeury")


@pytest.mark.parametrize("safetensors", [True, False])
def test_dense_layers_as_the_library_saves_them(tmp_path, safetensors):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Dense(96, 30),
        modules.Dropout(),
        modules.LayerNorm(30),
        modules.Dense(30, 30, bias=False, activation_function=None, use_residual=True),
        modules.Dense(30, 20, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    body = modules.Transformer(str(models.save("modernbert", tmp_path / "base")), query_length=6)
    steps = [body, modules.Pooling(48, ("mean", "cls")), *map(models.randomized, layers)]
    theirs = SentenceTransformer(modules=steps, device="cpu", truncate_dim=12)
    theirs.save(str(tmp_path / "m"), safe_serialization=safetensors, create_model_card=False)
    with exact(tmp_path / "m") as llm:
        assert llm.info.models[0].dimensions == 12
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS, normalize_embeddings=True))
        assert_close(llm.embed(TEXTS, dimensions=20), theirs.encode(TEXTS, truncate_dim=20))
        queries = llm.embed(TEXTS, input_type="query", truncate=True)
        assert_close(queries, theirs.encode_query(TEXTS, normalize_embeddings=True))


@pytest.mark.parametrize(
    "variant", ["bert", "roberta", "distilbert", "mpnet", "modernbert", "deberta", "electra"]
)
def test_a_masked_language_model_is_pooled_by_the_mean(variant, tmp_path):
    models.save(variant, tmp_path, "AutoModelForMaskedLM")
    with exact(tmp_path) as llm:
        assert_close(llm.embed(TEXTS), their_embedder(tmp_path).encode(TEXTS))


def test_any_bare_text_model_can_be_named_for_embedding(tmp_path, beside):
    models.save("qwen3", tmp_path, "AutoModel")
    with exact(beside["rerank_model_id"], embedding_model_id=tmp_path) as llm:
        assert_close(llm.embed(TEXTS), their_embedder(tmp_path).encode(TEXTS))


@pytest.mark.parametrize(
    ("modules", "files", "reason"),
    [
        ([pooling(), ("WeightedLayerPooling", {})], {}, "WeightedLayerPooling"),
        ([("Dense", {"out_features": 3})], {}, "no pooling"),
        ([pooling(pooling_mode="median")], {}, "'median'"),
        ([pooling(), ("Dense", {"out_features": 3})], {}, "lacks the weight linear.weight"),
        ([pooling(), ("Dense", {"activation_function": "os.system"})], {}, "Dense module"),
        ([pooling()], {"sentence_bert_config": {"model_args": {"a": 1}}}, "`model_args`"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, modules, files, reason):
    models.write_modules(models.save("bert", tmp_path), *modules, **files)
    with pytest.raises(StartupError, match=reason):
        exact(tmp_path)


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"max_text_tokens": 20}, [20, 20]),
        ({"max_text_tokens": 20, "max_input_tokens": 30}, [30, 20]),
        ({"max_input_tokens": 30, "max_total_tokens": 16}, [16, 62]),
    ],
)
def test_the_operator_limits_each_models_texts(beside, settings, lengths):
    embedder, reranker = beside.values()
    with exact(embedder, rerank_model_id=reranker, max_batch_size=2, **settings) as llm:
        assert [each.max_input_tokens for each in llm.info.models] == lengths
        assert llm.info.max_batch_size == 2
        with pytest.raises(ContextLengthError, match=f"at most {lengths[0]} tokens"):
            llm.embed(LONG[:200])


def test_a_causal_model_reads_a_long_text_up_to_the_default_limit(tmp_path):
    models.save("qwen3", tmp_path, max_position_embeddings=32768)
    models.write_modules(
        tmp_path, pooling("lasttoken"), sentence_bert_config={"max_seq_length": 32768}
    )
    with exact(tmp_path, quantize="auto") as llm:
        assert llm.info.max_input_tokens == 8192
        ours = llm.embed([LONG * 4])
    assert models.cosines(ours, their_embedder(tmp_path).encode([LONG * 4])) > 0.995


def test_a_model_in_the_wrong_place_is_refused(tmp_path, checkpoint):
    embedder = models.save("bert", tmp_path / "embedder")
    reranker = models.save("bert", tmp_path / "reranker", CLASSIFIER)
    labeller = models.save("bert", tmp_path / "labeller", CLASSIFIER, num_labels=3)
    coded = models.save("bert", tmp_path / "coded", auto_map={"AutoModel": "own.Model"})
    outside = models.save("bert", tmp_path / "outside")
    (outside / "modules.json").write_text(json.dumps([{"type": "a.Pooling", "path": "../a"}]))
    for main, settings, reason in (
        (reranker, {"embedding_model_id": reranker}, "belongs in RERANK_MODEL_ID"),
        (embedder, {"rerank_model_id": embedder}, "belongs in EMBEDDING_MODEL_ID"),
        (reranker, {"embedding_model_id": checkpoint("mistral")}, "is no embedding model"),
        (reranker, {"embedding_model_id": tmp_path}, "EMBEDDING_MODEL_ID must be"),
        (embedder, {"embedding_model_id": embedder}, "leave EMBEDDING_MODEL_ID unset"),
        (embedder, {"max_input_tokens": 65}, "MAX_INPUT_TOKENS is 65"),
        (embedder, {"draft_model_id": embedder}, "DRAFT_MODEL_ID"),
        (embedder, {"max_batch_total_tokens": 99}, "MAX_BATCH_TOTAL_TOKENS"),
        (labeller, {}, "3 labels"),
        (coded, {}, "TRUST_REMOTE_CODE"),
        (outside, {}, "outside its folder"),
    ):
        with pytest.raises(StartupError, match=reason):
            exact(main, **settings)
