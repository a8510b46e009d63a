"""Real models' shapes on pretend cards of real sizes: launches, transfers, memory and compiling."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests import tiny
from tests.serving import body, serve, together, wait_until
from tokenmill.backends.devices import step_bounds
from tokenmill.contracts import Beams, Constraints, Failed, Request, Sampling
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine
from tokenmill.errors import StartupError
from tokenmill.models.checkpoint import Checkpoint
from tokenmill.models.sources import Weights

pytestmark = pytest.mark.pretend
# What is free for a process on each, in gigabytes.
T4, A10G = {"capability": (7, 5), "gigabytes": 15.3}, {"capability": (8, 6), "gigabytes": 23.2}
MISTRAL = transformers.MistralConfig(max_position_embeddings=32768, sliding_window=None)
QWEN = transformers.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
QWEN3 = transformers.Qwen3Config(
    num_hidden_layers=1, num_key_value_heads=8, intermediate_size=12288
)
QWEN3_MOE = transformers.Qwen3MoeConfig(num_hidden_layers=2, head_dim=128, norm_topk_prob=True)
GLM = transformers.Glm4MoeConfig(
    head_dim=128, n_routed_experts=16, n_group=4, topk_group=2, first_k_dense_replace=0
)
GEMMA = transformers.Gemma2Config(num_hidden_layers=1)
GEMMA3_WITH_EYES = transformers.Gemma3Config(
    text_config={"num_hidden_layers": 1}, vision_config={"num_hidden_layers": 1}
)


def of_type(model_type, *layer_types, **sizes):
    layers = {"layer_types": [*layer_types], "num_hidden_layers": len(layer_types)}
    return transformers.AutoConfig.for_model(model_type, **layers, **sizes)


QWEN3_5 = of_type("qwen3_5_text", "linear_attention", "full_attention")
GRANITE4 = of_type("granitemoehybrid", "mamba", "attention", mamba_d_state=128, num_local_experts=0)
GPT_OSS = of_type("gpt_oss", "sliding_attention", "full_attention", num_local_experts=8)
GEMMA4_E = of_type(
    "gemma4_text", *["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2
)
GEMMA4_31B = of_type(
    "gemma4_text",
    *(["sliding_attention"] * 5 + ["full_attention"]) * 10,
    hidden_size=5376,
    intermediate_size=21504,
    num_attention_heads=32,
    num_key_value_heads=16,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    sliding_window=1024,
    hidden_size_per_layer_input=0,
    max_position_embeddings=262144,
)
T5 = transformers.T5Config(num_layers=1, decoder_start_token_id=0)
BART = transformers.BartConfig(encoder_layers=1, decoder_layers=1)
SHARED_BYTES = {(7, 5): 64 << 10, (8, 6): 99 << 10, (9, 0): 227 << 10}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serves a config, with weights that have shapes alone."""

    @contextmanager
    def start(config, **settings):
        with torch.device("meta"):
            tensors = tiny.model_class(config).from_config(config).bfloat16().state_dict()
        tensors |= {name: torch.ones(1) for name in tensors if "layer_scalar" in name}  # are read
        readers = {name: (each.shape, each.detach) for name, each in tensors.items()}
        monkeypatch.setattr(Checkpoint, "open_weights", lambda _: Weights(readers))
        config.save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").touch()
        with serve(tmp_path, device="cuda", **settings) as client:
            client.backend = client.llm.model.backend
            assert "Triton" in client.backend.description
            yield client

    return start


@pytest.fixture
def few_graphs(monkeypatch):
    """One for each size of blocks. They compile and hold what all would, in far less time."""
    monkeypatch.setattr("tokenmill.kernels.cuda.steps.SIZES", (1, 64, 512))


def assert_kernels_fit(device):
    """They spill no registers, and overflow no shared memory."""
    from tests.cuda.pretend.kernels import spilled_bytes

    kernels = device.compiled.values()
    assert len({kernel.name for kernel in kernels}) >= 5
    assert [(kernel.name, size) for kernel in kernels if (size := spilled_bytes(kernel))] == []
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_BYTES[device.capability]


class AnyText:
    """A grammar that allows the token which a card without values always chooses."""

    def __init__(self, vocabulary):
        self.allowed = partial(np.ones, vocabulary, np.bool_)

    def after(self, token):
        return self


def costly(limits, length, **changes):
    fields = {
        "search": Sampling(0, 0.7, top_k=limits.vocabulary - 1, top_p=0.9, typical_p=0.9),
        "constraints": Constraints({5: 1.0}, 1.2, 0.1, 0.1, 3, 2, [7], [8], [[9, 9]], {1: 1}),
        "grammar": AnyText(limits.vocabulary),
        "logprobs": "raw",
        "top_n_tokens": 20,
        "keep_hidden": True,
    }
    return Request(np.random.permutation(30_000)[:length].tolist(), 3, **fields | changes)


def steps_of(backend, device, requests, overlap=False):
    """Each step's tokens and counts, which with `overlap` are in part those of the next.

    The server is idle, so its backend is free to use.
    """
    engine, events, steps = Engine(backend), [], []
    for request in requests:
        engine.add(Job(request, events.append))
    while not engine.idle:
        before = device.counts.copy()
        report = engine.step(may_launch_next=overlap)
        assert not report.failed_batches
        assert report.tokens <= step_bounds(backend.limits).rows
        steps += [(report.tokens, device.counts - before)] * bool(report.jobs)
    assert not [event for event in events if isinstance(event, Failed)]
    return steps


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_every_step_of_mistral_is_lean(card, served, request, quantize):
    device = card(computes=False, **A10G)
    if quantize == "none":  # only a quantized product's blocks and parts depend on the size
        request.getfixturevalue("few_graphs")
    with served(MISTRAL, quantize=quantize) as client:
        limits, steps = client.backend.limits, []
        vectors = np.zeros((1, 4096), np.float32)
        for requests in (
            *([Request([length] * length, 2)] for length in (1, 3, 17, 129, 511, 512, 513, 4096)),
            [Request([1] * 30, 20)],  # drafts
            [Request([2, i], 3) for i in range(256)],
            [costly(limits, 5 + 7 * i, prompt_logprobs=True) for i in range(9)]
            + [Request([3] * 40, 4, vectors), Request([4], 4, search=Beams(8))],
        ):
            steps += steps_of(client.backend, device, requests)
    # Each of a layer's four int8 products may have parts to add up, or a matrix to expand.
    most = 11 + 4 * (quantize == "int8")
    for tokens, counts in steps:
        assert set(counts) <= {"eager", "graphed", "replays", "uploads", "read-backs"}
        assert counts["uploads"] <= 2
        assert counts["replays"] == (tokens <= 512)
        assert counts["read-backs"] <= 1
        assert counts["graphed"] <= most * 32 + 1
    assert max(counts["eager"] for tokens, counts in steps if tokens > 512) <= most * 32 + 10


@pytest.mark.parametrize(
    ("config", "quantize"),
    [(QWEN3_MOE, "none"), (QWEN3_MOE, "int8"), (QWEN3_5, "none"), (GEMMA4_E, "none")],
    ids=["experts", "experts in int8", "recurrent layers", "windows and shared keys"],
)
def test_a_step_is_one_graph_and_reads_back_only_its_tokens(
    card, served, few_graphs, config, quantize
):
    device = card(computes=False, **A10G)
    with served(config, quantize=quantize) as client:
        requests = [Request([2, i] * (1 + i), 3) for i in range(20)]
        steps = steps_of(client.backend, device, requests)
        steps += steps_of(client.backend, device, [Request([7], 3)])
        beyond_graphs = steps_of(client.backend, device, [Request([5] * 3000, 2)])
        chat = {"search": Sampling(0, 0.7, top_p=0.9), "constraints": Constraints({}, 1.1)}
        requests = [Request([3, i] * (1 + i), 2 + i, **chat) for i in range(5)]
        overlapped = steps_of(client.backend, device, requests, overlap=True)
    # Neither a copy that waits nor a compilation keeps the host from running ahead.
    assert overlapped[0][1]["replays"] == 2
    assert {name for _, counts in overlapped for name in counts} == set(steps[0][1])
    assert not any(
        counts["compilations"] or counts["read-backs"] > 1 for _, counts in beyond_graphs
    )
    for _, counts in steps:
        assert set(counts) == {"eager", "graphed", "replays", "uploads", "read-backs"}
        assert (counts["replays"], counts["read-backs"], counts["uploads"] <= 2) == (1, 1, True)


def test_the_encoder_is_a_graph_too(card, served, few_graphs):
    device = card(computes=False, **A10G)
    with served(BART) as client:
        requests = [Request([2], 3, source=[5] * size, search=Beams(5)) for size in (9, 200)]
        (_, first), *_ = steps = steps_of(client.backend, device, requests)
    assert (first["replays"], first["uploads"], first["read-backs"]) == (2, 1, 1)
    assert not sum((counts for _, counts in steps), Counter())["compilations"]


@pytest.mark.parametrize(
    ("config", "kind", "quantize", "least_cells"),
    [
        (MISTRAL, A10G, "none", 50_000),
        (MISTRAL, A10G, "int8", 100_000),
        (QWEN, A10G, "none", 100_000),
        (MISTRAL, T4, "int8", 45_000),
        (MISTRAL, T4, "int4", 60_000),
    ],
    ids=["mistral", "mistral in int8", "qwen", "mistral in int8 on a T4", "and in int4"],
)
def test_the_worst_step_fits_beside_a_useful_pool(
    card, served, few_graphs, config, kind, quantize, least_cells
):
    device = card(computes=False, **kind)
    with served(config, quantize=quantize) as client:
        limits = client.backend.limits
        print("tokens in the pool:", limits.cells)
        assert limits.cells > least_cells
        scored = [costly(limits, length, prompt_logprobs=True) for length in (9000, 1700)]
        crowd = [costly(limits, 1, sequences=127, grammar=None) for _ in range(2)]
        steps = steps_of(client.backend, device, [*scored, *crowd], overlap=True)
        assert max(tokens for tokens, _ in steps) > 2700
        steps_of(client.backend, device, [costly(limits, 8000, sequences=64) for _ in range(4)])
        alone = [costly(limits, 1 + 2000 * (n > 250)) for n in range(256)]
        steps_of(client.backend, device, alone, overlap=True)


def test_gemma_4_31b_holds_little_kv_at_32k_tokens(card, served, few_graphs):
    device = card(computes=False, capability=(9, 0), gigabytes=84)
    with served(GEMMA4_31B) as client:
        backend, events, most = client.backend, [], 0
        engine, costs = Engine(backend), backend.limits.costs
        engine.add(Job(Request([*range(32768)], 3), events.append))

        def measured(*arguments, launch=backend.launch):
            nonlocal most
            cells, windows = backend.cell_usage()[0], backend.bounded_usage()["window_cells"][0]
            most = max(most, cells * costs.cell + windows * costs.window_cell)
            return launch(*arguments)

        backend.launch = measured
        while not engine.idle:
            engine.step()
    print("bytes of KV at the peak:", most, backend.limits)
    assert len(events[-1].completions[0].tokens) == 3
    assert (costs.cell, costs.window_cell) == (10 * 4 * 512 * 4, 50 * 16 * 256 * 4)
    assert 3.5e9 < most < 4.5e9
    assert_kernels_fit(device)


def test_a_model_that_leaves_no_room_for_a_step_says_what_to_change(card, served, few_graphs):
    card(computes=False, capability=(8, 6), gigabytes=14.6)
    with pytest.raises(StartupError, match="QUANTIZE=int8"), served(MISTRAL):
        pass


# Ampere gets all the shapes, and Turing enough for every kernel. Hopper multiplies with other
# instructions and blocks, so it gets the products here, and wide heads with Gemma 4 31B.
TURING, AMPERE, HOPPER = (7, 5), (8, 6), (9, 0)
COMPILED = {
    "mistral in int8": (MISTRAL, {"quantize": "int8"}, [TURING, AMPERE, HOPPER]),
    "gemma in int4": (GEMMA, {"quantize": "int4"}, [TURING, AMPERE]),
    "qwen3 in float32": (QWEN3, {"dtype": "float32"}, [AMPERE]),
    "experts in int4": (QWEN3_MOE, {"quantize": "int4"}, [TURING, AMPERE, HOPPER]),
    "glm": (GLM, {}, [AMPERE]),
    "qwen3.5": (QWEN3_5, {}, [TURING, AMPERE]),
    "granite 4": (GRANITE4, {}, [AMPERE]),
    "gemma 4": (GEMMA4_E, {}, [AMPERE]),
    "gemma 3 with eyes": (GEMMA3_WITH_EYES, {}, [AMPERE]),
    "gpt-oss": (GPT_OSS, {}, [AMPERE]),
    "t5": (T5, {}, [AMPERE]),
}


@pytest.mark.parametrize(
    ("config", "settings", "capability"),
    [
        pytest.param(config, settings, (major, minor), id=f"{name}-sm_{major}{minor}")
        for name, (config, settings, capabilities) in COMPILED.items()
        for major, minor in capabilities
    ],
)
def test_no_kernel_spills(card, served, few_graphs, capability, config, settings):
    device = card(computes=False, capability=capability, gigabytes=24)
    config = config.from_dict(config.to_dict())
    if len(set(getattr(config, "layer_types", None) or ())) <= 1:
        config.num_hidden_layers = 1
    with served(config, **settings):
        assert_kernels_fit(device)
    if capability >= AMPERE and settings.get("dtype") != "float32":
        attending = [x for x in device.compiled.values() if x.name == "attention_kernel"]
        assert {"mma" in kernel.asm["ptx"] for kernel in attending} == {True}


def test_a_dead_device_fails_liveness(card, served, few_graphs):
    device = card(computes=False, **A10G)
    with served(QWEN3) as client:
        assert client.get("/live").status_code == 200
        device.dead = True
        replies = together(*[partial(client.post, "/generate", json=body("a"))] * 2)
        assert all(reply.is_error for reply in replies)
        wait_until(lambda: client.get("/live").status_code == 503)


def test_a_failed_capture_stops_the_start_and_names_the_way_round(card, served, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    device = card(computes=False, **A10G)
    monkeypatch.setattr(torch.cuda, "graph", broken)
    with pytest.raises(StartupError, match="ENFORCE_EAGER"), served(QWEN3):
        pass
    with served(QWEN3, enforce_eager=True) as client:
        device.counts.clear()
        client.ids([5] * 77)
    assert not device.counts["compilations"]
