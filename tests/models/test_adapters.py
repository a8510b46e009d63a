"""LoRA adapters, against PEFT."""

import shutil
from functools import partial

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import adapters, oracle, packed_files, tiny
from tests.models.logits import PROMPT, assert_refused, assert_same_logprobs, served
from tests.serving import serve, together, user
from tokenmill.errors import StartupError
from tokenmill.settings import GivenSettings, read_settings

_PATTERNS = {"rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.up_proj": 1}, "use_rslora": True}
_PATTERNS["alpha_pattern"] = {"k_proj": 20, r"^model\.layers\.0\.self_attn\.q_proj": 1}
KINDS = {
    "all": {},
    "patterns": _PATTERNS,
    "few": {"r": 70, "lora_alpha": 20, "target_modules": ["v_proj"], "layers_to_transform": [1]},
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory):
    """The folder with an adapter of each kind for the small Mistral, and PEFT's model of each."""
    folder, base = tmp_path_factory.mktemp("adapters"), checkpoint("mistral")
    return folder, {name: adapters.save(base, folder / name, **c) for name, c in KINDS.items()}


@pytest.fixture
def listed(tuned):
    return ",".join(f"{name}={tuned[0] / name}" for name in KINDS)


@pytest.fixture
def copy(tuned, tmp_path):
    return shutil.copytree(tuned[0] / "all", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"quantize": "none"}, 2e-4), ({}, 0.5), ({"backend": "transformers"}, 2e-4)],
    ids=["float32", "int8", "transformers"],
)
def test_adapters_and_the_base_match_peft_side_by_side(
    checkpoint, tuned, listed, options, tolerance
):
    oracles = tuned[1] | {None: oracle.reference(checkpoint("mistral"))}
    with served(checkpoint("mistral"), lora_adapters=listed, **options) as client:
        check = partial(assert_same_logprobs, client)
        together(*(partial(check, model, tolerance, name) for name, model in oracles.items()))
        scored = client.details(PROMPT, decoder_input_details=True, adapter_id="ends")["prefill"]
    expected = oracle.logprobs(oracles["ends"], PROMPT[:1], PROMPT[1:])[range(41), PROMPT[1:]]
    assert [t["logprob"] for t in scored[1:]] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        *[(name, "all-linear") for name in ("t5-gated", "bart", "phi3", "gpt2", "gpt_neo")],
        *[(name, "all-linear") for name in ("gemma3-with-vision", "blenderbot")],
        *[(name, ["embed_tokens", "lm_head"]) for name in ("gemma2", "mbart", "gemma")],
        ("gpt2", ["wte", "lm_head"]),
    ],
)
def test_other_families_match_peft(checkpoint, tmp_path, variant, targets):
    model = adapters.save(checkpoint(variant), tmp_path, target_modules=targets)
    with served(tmp_path, quantize="none") as client:
        assert_same_logprobs(client, model, 3e-4)
        oracle.assert_same_beams(client, model, PROMPT, num_beams=3)


@pytest.mark.parametrize(("variant", "quantize"), [("mistral", "int4"), ("t5", "int8")])
def test_each_in_a_crowd_is_bit_identical_to_itself_alone(checkpoint, tmp_path, variant, quantize):
    layers = ["v_proj", "o_proj", "q", "wo", "embed_tokens", "lm_head"]
    for seed in range(3):
        adapters.save(checkpoint(variant), tmp_path / str(seed), seed, target_modules=layers)
    named = {str(seed): tmp_path / str(seed) for seed in range(3)}
    options = {"lora_adapters": named, "quantize": quantize, "prefix_cache_tokens": 0}
    with serve(checkpoint(variant), threads=2, **options) as client:
        calls = [
            partial(client.tokens, [*range(5, 5 + length)], adapter_id=name)
            for length in (3, 50, 150)
            for name in (None, *named)
        ]
        alone = [call() for call in calls]
        assert together(*calls) == alone
    assert len({str(tokens) for tokens in alone}) == len(calls)


def test_an_adapter_goes_over_gptq_weights_in_another_order(tmp_path):
    source = tiny.save(
        "llama", tmp_path / "source", changes={"hidden_size": 64, "intermediate_size": 96}
    )
    floats = packed_files.write(source, tmp_path / "model", desc_act=True)
    model = adapters.save(floats, tmp_path / "adapter")
    with served(tmp_path / "model", lora_adapters=f"a={tmp_path / 'adapter'}") as client:
        assert_same_logprobs(client, model, 0.5, "a")


def test_adapters_share_no_cached_keys(shared, checkpoint, listed):
    client, prompt = shared(checkpoint("mistral"), lora_adapters=listed), [*range(100, 160)]
    hits = partial(client.metric, "tokenmill_prefix_hit_tokens_total")
    before = hits()
    first = [client.tokens(prompt, adapter_id=name) for name in (None, "all", "few")]
    assert hits() == before
    assert client.tokens(prompt, adapter_id="all") == first[1]
    assert hits() == before + 59


def test_openai_clients_list_and_name_adapters(shared, checkpoint, listed):
    client = shared(checkpoint("mistral"), lora_adapters=listed)
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="-")
    base, *others = api.models.list().data
    assert [(each.id, each.parent) for each in others] == [(name, base.id) for name in KINDS]
    assert api.models.retrieve("few").id == "few"
    expected = client.text(user("tea"), adapter_id="all", max_new_tokens=16)
    assert expected != client.text(user("tea"), max_new_tokens=16)
    chat = api.chat.completions.create(
        model="all", messages=user("tea"), max_tokens=16, temperature=0
    )
    response = api.responses.create(model="all", input="tea", max_output_tokens=16, temperature=0)
    assert (chat.model, chat.choices[0].message.content) == ("all", expected)
    assert (response.model, response.output_text) == ("all", expected)
    with pytest.raises(openai.NotFoundError, match="'few'"):
        api.chat.completions.create(model="fwe", messages=user("tea"))
    assert "(all, patterns, few, ends), got 'fwe'" in client.refusal("tea", adapter_id="fwe")


@pytest.mark.parametrize("backend", ["decoder", "transformers"])
def test_an_adapter_beside_the_weights_is_applied_once(checkpoint, tuned, copy, backend):
    shutil.copytree(checkpoint("mistral"), copy, dirs_exist_ok=True)
    tiny.edit_json(copy / "adapter_config.json", base_model_name_or_path="/elsewhere")
    other = {"few": tuned[0] / "few"}
    with served(copy, quantize="none", backend=backend, lora_adapters=other) as client:
        assert_same_logprobs(client, tuned[1]["all"], 2e-4)
        assert_same_logprobs(client, tuned[1]["few"], 2e-4, "few")


def test_an_adapter_brings_its_own_chat_template_and_may_be_a_bin_file(tuned, copy):
    tiny.tokenizer().save_pretrained(copy)
    (copy / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    torch.save(load_file(copy / "adapter_model.safetensors"), copy / "adapter_model.bin")
    (copy / "adapter_model.safetensors").unlink()
    with served(copy, quantize="none") as client:
        assert client.ok("/chat_tokenize", {"messages": user("tea")})["templated_text"] == "Q: tea"
        assert_same_logprobs(client, tuned[1]["all"], 2e-4)


def test_a_memory_and_a_draft_model_leave_an_adapter_as_it_is(shared, checkpoint, listed, tmp_path):
    folder = checkpoint("mistral")
    options = {"backend": "memory", "data_dir": tmp_path, "draft_model_id": str(folder)}
    with serve(folder, lora_adapters=listed, **options) as client:
        got = client.ids("tea", adapter_id="all", do_sample=False, use_memory=False)
    assert got == shared(folder, lora_adapters=listed).ids("tea", adapter_id="all")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, r"use_dora=true \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias="all"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights="pissa"'),
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"some_later_variant": {"on": 1}}, "some_later_variant"),
        *[
            ({"lora_alpha": alpha}, "no usable lora_alpha")
            for alpha in (None, float("nan"), float("inf"), 1e60, 10**400, [4])
        ],
        ({"alpha_pattern": {"q_proj": float("nan")}}, "no usable lora_alpha"),
        ({"alpha_pattern": ["q_proj"]}, "no usable alpha_pattern"),
        ({"use_rslora": "false"}, "no usable use_rslora"),
        ({"base_model_name_or_path": ["a"]}, "no usable base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such.gguf"}, "is for the model /no/such.gguf"),
    ],
)
def test_what_is_not_plain_lora_is_named(copy, config, message):
    tiny.edit_json(copy / "adapter_config.json", **config)
    assert_refused(copy, message)


_LAYER = "base_model.model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("backend", ["decoder", "transformers"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {}, "no LoRA weights"),
        (lambda w: {k: v for k, v in w.items() if "lora_B" not in k}, "no matching A and B"),
        (
            lambda w: {k.replace("layers.1", "layers.9"): v for k, v in w.items()},
            "changes layers.9",
        ),
        (lambda w: w | {f"{_LAYER}.lora_A.weight": torch.ones(4, 9)}, "for another model"),
        (lambda w: w | {f"{_LAYER}.lora_A.weight": torch.ones(4, 48) / 0}, "not finite"),
        (lambda w: {k: v[:0] if "_A" in k else v[:, :0].clone() for k, v in w.items()}, "is empty"),
        (lambda w: {k: v.to(torch.float8_e4m3fn) for k, v in w.items()}, "should be floats"),
        (lambda w: {k: v.int() for k, v in w.items()}, "should be floats"),
        (lambda w: w | {f"{_LAYER}.lora_magnitude_vector": torch.ones(70)}, "plain LoRA lacks"),
        (lambda w: w | {"base_model.model.lm_head.weight": torch.ones(400, 48)}, "lm_head of its"),
    ],
)
def test_weights_that_do_not_fit_are_named(copy, change, message, backend):
    path = copy / "adapter_model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)
    assert_refused(copy, message, backend=backend)


def test_a_bad_list_or_backend_is_named(checkpoint, copy):
    refused = partial(assert_refused, checkpoint("mistral"))
    refused("not an adapter's folder", lora_adapters="a=/no/such")
    refused("no adapter_config.json", lora_adapters=f"a={copy.parent}")
    refused("the model's own name", lora_adapters=f"a={copy}", served_model_name="a")
    plain = "examples.plain_backend:PlainBackend"
    refused("takes no LoRA adapters", lora_adapters=f"a={copy}", backend=plain)
    (copy / "adapter_model.safetensors").write_bytes(b"cut")
    refused("adapter_model.safetensors.*download again", lora_adapters=f"a={copy}")


def test_the_list_is_read_as_tgi_reads_it():
    named = GivenSettings(lora_adapters="org/one, two=/a b/c,org/three@v2,").lora_adapters
    assert named == {"org/one": "org/one", "two": "/a b/c", "org/three": "org/three@v2"}
    with pytest.raises(StartupError, match=r"LORA_ADAPTERS.*a name is repeated"):
        read_settings(GivenSettings, {"lora_adapters": "a=x,a=y"})
