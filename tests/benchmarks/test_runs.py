"""Each benchmark's `main`, on small random models. The figures mean nothing, but must be there.

The tests are in one file since they share the process that forks the servers.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Queue
from types import SimpleNamespace

import pytest
import transformers

from benchmarks import (
    accuracy,
    agents,
    bandwidth,
    compare,
    documents,
    drafts,
    embeddings,
    fairness,
    features,
    footprint,
    formats,
    locomo,
    memory,
    overheads,
    pictures,
    random_hybrid,
    random_models,
    replicas,
    sampling,
    soak,
    stories,
    tools,
    trials,
    workloads,
)
from benchmarks.server import server_process
from benchmarks.workloads import DECODER
from tests import tiny
from tests.benchmarks import small
from tests.serving import Client, user, wait_until
from tests.tools.models import tool
from tokenmill import LLM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]


def table(printed, labels=1, goals=False):
    """The figures of each row by its labels. Each is checked to be a number, and finite."""
    lines = [line for line in printed.splitlines() if line.startswith("|")]
    rows, width = {}, 0
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if following.startswith("|---"):
            width = len(cells)
        elif not line.startswith("|---"):
            figures = [cell for cell in cells[labels : -1 if goals else None] if cell]
            assert len(cells) == width, line
            assert figures, line
            assert all(re.search(r"\d", each) for each in figures), line
            assert not re.search(r"\b(nan|inf)\b", " ".join(figures)), line
            rows.setdefault(", ".join(filter(None, cells[:labels])), []).extend(figures)
    return rows


def assert_reports(printed, *subjects):
    """That the table of `trials.report` has a row on each subject, in order, and no other."""
    rows = table(printed, goals=True)
    assert len(rows) == len(subjects), printed
    for label, subject in zip(rows, subjects, strict=True):
        assert subject in label, printed


def json_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def cases(tmp_path):
    """With one tool and one value for it, a model that must call is right."""
    lamp = tool("lamp", ["state"], state={"enum": ["on"]})
    case = {"tools": [lamp], "name": "lamp", "messages": user("Light, please.")}
    rows = [case | {"accepted": {"state": [state]}} for state in ("On", "off")]
    return json_lines(tmp_path / "cases.jsonl", rows)


@pytest.fixture
def few_stories(tmp_path):
    """The first of each kind in English."""
    english = [each for each in stories.load(stories.STORIES) if each["language"] == "en"]
    kinds = {each["kind"]: each | {"voice": ""} for each in reversed(english)}
    return json_lines(tmp_path / "stories.jsonl", kinds.values())


def test_accuracy(run):
    short = partial(accuracy.divergences, tokens=64, length=32)
    (figures,) = table(run(accuracy, "135M", TOKENS=64, divergences=short)).values()
    assert len(figures) == len(accuracy.COLUMNS) + 2
    assert all(0 <= float(each) < 1 for each in figures)


def test_agents(run):
    forced = '{"tool_choice": "required", "parallel_tool_calls": false, "temperature": 0}'
    arguments = "--runs=1", "--sampling={}", f"--sampling={forced}"
    printed = run(agents, *arguments, MOST_TURNS=2)
    rows = re.findall(r"(?m)^   [01]  (\S.*)", printed)
    assert rows == [*agents.AGENTS, "No tool is needed"] * 2
    assert "still calling after 2 turns" in printed


def test_bandwidth(run):
    sizes = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}

    def shrunk(kind, **more):
        return lambda **given: kind(**given | sizes | more)

    printed = run(
        bandwidth,
        PROBE_BYTES=1 << 20,
        LlamaConfig=shrunk(transformers.LlamaConfig),
        MistralConfig=shrunk(transformers.MistralConfig),
        Qwen3MoeConfig=shrunk(transformers.Qwen3MoeConfig, num_experts=8, moe_intermediate_size=32),
    )
    assert_reports(printed, "Llama-3.2-1B", "Mistral-7B", "Qwen3-30B-A3B")


def test_compare_and_peers(run, monkeypatch):
    """transformers is the one other engine that the tests have."""
    monkeypatch.setattr(workloads.Workload, "peers", ["transformers"])
    names = ["crowd", "translate", "single-Q4_K_M"]
    rows = table(run(compare, "--peers", sys.executable, *names))
    assert {name: len(row) for name, row in rows.items()} == {f"`{name}`": 3 for name in names}


def test_documents(run):
    brief = {"max_new_tokens": 4}
    printed = run(documents, WORDS=150, TASK=documents.TASK | brief, SPLIT=documents.SPLIT | brief)
    assert_reports(printed, "150 words", "30 words", "A short request")


def test_drafts(run, cases):
    printed = run(drafts, cases, "--choice=required", WRITING=drafts.WRITING[:2])
    assert_reports(printed, "2 tool calls", "Free writing")


def test_embeddings_and_embedding_peers(run):
    """Of sentence-transformers' forms, the tests have only what float32 needs."""
    arguments = "--peers", sys.executable, "--texts=40", small.EMBEDDER
    rows = table(run(embeddings, *arguments, FORMS=["float32"], CHAT_TOKENS=8), labels=2)
    names = "float32", "tokenmill", "tokenmill, 32 a request", "each alone", "together"
    assert list(rows) == [f"{small.EMBEDDER}, {name}" for name in names]
    assert float(rows[f"{small.EMBEDDER}, tokenmill"][-1]) > 0.9  # the worst cosine


def test_fairness(run):
    masks = {"mask_tokens": [*range(300, tiny.VOCABULARY)]}
    hogs = {
        name: (prompts, {key: masks.get(key, value) for key, value in parameters.items()})
        for name, (prompts, parameters) in fairness.HOGS.items()
    }
    printed = run(fairness, HOGS=hogs, TRIALS=1, HEAD_START=0.1, SECONDS=0.2, MARGIN=0.1)
    assert_reports(printed, *hogs, *hogs)


def test_features(run):
    """The stream must span a prefill on any machine, so it is long and its start is awaited."""
    streaming = Queue()

    def send(url, bodies, **options):
        if bodies[0].get("stream"):
            streaming.put(url)
        return trials.send(url, bodies, **options)

    def until_it_streams(seconds):
        with Client(streaming.get(timeout=120)) as client:
            wait_until(lambda: client.metric("tokenmill_generated_tokens_total") > 200)

    printed = run(
        features,
        TRIALS=1,
        RESTARTS=2,
        CHATS=features.CHATS[:1],
        TOPICS=features.TOPICS[:1],
        STREAM=features.STREAM | {"max_tokens": 2500, "ignore_eos": True},
        send=send,
        time=SimpleNamespace(sleep=until_it_streams),
    )
    assert_reports(
        printed,
        *("tokens cached", "share", "in the page cache", "read from the disk"),
        *("copying", "free writing", "`crowd`", "greedy", "sampled", "`crowd-1.7B`", "wait"),
    )


def test_footprint(run, monkeypatch):
    """A forked server has its kernels already, so the start without any compiles none."""
    for name, count in {"single": 256, "crowd": 64}.items():  # its clocks tick slowly
        longer = replace(small.WORKLOADS[name], new_tokens=count)
        monkeypatch.setitem(workloads.WORKLOADS, name, longer)
    printed = run(footprint, IDLE_SECONDS=0.1, FEW_ROWS=2, MANY_ROWS=20)
    assert_reports(
        printed,
        *("Ready", "first token", "no kernels", "Idle memory", "Idle CPU", "contended"),
        *("80 clients", "4,000 tokens", "`tokenmill batch`", "2 and 20 rows"),
    )


def test_formats(run):
    assert_reports(run(formats, FILE_TYPES=["Q4_K_M"]), "Q4_K_M", "adapters", "`transformers`")


def test_host_and_crowd():
    pretend = sys.executable, "-m", "tests.cuda.pretend", "--shapes", "--step-ms=8", "--tokens=400"
    command = [*pretend, "tests.benchmarks.small_host"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert list(table(result.stdout, labels=3)) == [
        "2, `/generate_stream`, no",
        "32, `/v1/chat/completions`, yes",
        "64, `/v1/chat/completions`, yes",
    ]
    assert re.search(r"device busy: 32 streams [\d.]+%, 64 streams [\d.]+%", result.stdout)


def test_locomo(run, tmp_path):
    said = "My kettle is red.", "The cats sleep at night.", "It rains in Leeds.", "I like tea."
    conversation = {
        "turns": [{"id": f"D1:{number}", "text": text} for number, text in enumerate(said)],
        "questions": [{"question": "Is my kettle red?", "evidence": ["D1:0"]}],
    }
    printed = run(locomo, json_lines(tmp_path / "talks.jsonl", [conversation]), LEARNED=2)
    assert_reports(
        printed,
        *("Evidence", "words alone", "reranker", "by itself", "six together", "learned", "manual"),
        *("greedy texts", "sampled texts", "greedy chats", "sampled chats"),
    )
    assert "words alone | 100.0% and 100.0%" in printed


def test_memory(run, few_stories):
    turns = "tells a fact", "asks for one", "corrects one", "wishes one forgotten"
    printed = run(memory, STORIES=few_stories, EPISODES=20, SLOT_LETTERS=200)
    assert_reports(printed, *turns, *turns, "from the cache", "slots", "20 episodes", "Recall")


def test_overheads_and_timed_telemetry(run):
    assert_reports(
        run(overheads),
        *("greedy, `single`", "greedy, `crowd`", "engine, `single`", "engine, `crowd`"),
        *("traces", "`latency_ms`"),
    )


def test_pictures(run):
    assert_reports(
        run(pictures, HUGE=(12_000, 12_000)),
        *("a new picture", "second question", "alone", "beside", "That picture's", "Refusing"),
    )


def test_replicas(run):
    """One plain server stands in for the cluster, which `tests/deploy/test_ray.py` starts."""
    urls = {}

    @contextmanager
    def no_ray(counts, model_id, **settings):
        with server_process(model_id, **settings) as server:
            urls.update({replicas.URL + prefix: server.url for prefix in counts})
            yield

    def time_workload(url, *arguments):
        return trials.time_workload(urls[url], *arguments)

    printed = run(replicas, is_isolated=lambda: True, ray_serve=no_ray, time_workload=time_workload)
    assert_reports(printed, "Replicas: 1", "Replicas: 2", "Two against one")


def test_sampling(run):
    facts = {"Any reply will do.": "", "What is the password?": "tulip88"}
    rows = table(run(sampling, "--model-id", DECODER, "--samples=2", FACTS=facts))
    assert [row[:2] for row in rows.values()] == [["2 of 2", "1 of 1"]] * len(sampling.SAMPLINGS)


def test_stories(run, few_stories, monkeypatch):
    monkeypatch.setenv("GENERATION_DEFAULTS", '{"max_new_tokens": 4}')
    printed = run(stories, few_stories, "--answers", "--failures")
    rows = table(printed, labels=2)
    assert rows["Recalled rightly"][0].endswith(f" of {len(stories.load(few_stories))}")
    assert {"The corrected fact is called outdated", "Answered rightly: fact"} < set(rows)
    assert json.loads(printed.splitlines()[0])["failed"]


def test_to_gguf(run, tmp_path, monkeypatch):
    """llama.cpp would round the file. Here it stays as it was written, and must load."""
    unrounded = SimpleNamespace(
        llama_model_quantize_default_params=SimpleNamespace,
        llama_model_quantize=lambda source, target, _: shutil.copyfile(source, target) and 0,
    )
    monkeypatch.setitem(sys.modules, "llama_cpp", unrounded)
    from benchmarks import to_gguf

    for name, size in {"LAYERS": 2, "INTERVAL": 2, "VOCABULARY": 400}.items():
        monkeypatch.setattr(random_hybrid, name, size)
    config = transformers.AutoConfig.from_pretrained(DECODER)
    folder = random_models.save_random(config, tmp_path / "llama")
    # As the hub's files have them.
    core = json.loads((folder / "tokenizer.json").read_text())["model"]
    core["vocab"]["Ġw"], core["merges"] = core["vocab"].pop("Ġw399"), ["Ġ w"]
    tiny.edit_json(folder / "tokenizer.json", model=core)
    tiny.edit_json(folder / "config.json", rope_theta=1e4)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    for number, model in enumerate((folder, workloads.HYBRID)):
        file = tmp_path / f"{number}.gguf"
        with pytest.raises(SystemExit, match="0"):
            run(to_gguf, model, "Q8_0", file, snapshot_download=lambda path, **_: path)
        with LLM(str(file), max_total_tokens=64) as llm:
            reply = llm.generate([5, 6], max_new_tokens=2, ignore_eos=True, details=True)
        assert reply.details.generated_tokens == 2


def test_soak_and_live_memory(run, monkeypatch):
    monkeypatch.setenv("AUTO_TRUNCATE", "true")
    encoders = {"embedding_model_id": small.EMBEDDER, "rerank_model_id": locomo.RERANKER}
    hybrid = soak.HYBRID | {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64}
    sizes = {"DISTINCT": 12, "CLIENTS": 4, "PATIENCE": 0.02, "METHODS": soak.METHODS[:-1]}
    # So short a run is all warm-up, and the costly requests have their own tests.
    spared = {"MOST_GROWTH": 1e9, "COSTLY_SHARE": 0, "STALLED_SHARE": 0, "ROUNDS": 3}
    printed = run(soak, 30, ENCODERS=encoders, HYBRID=hybrid, **sizes, **spared)
    assert len(re.findall(r"30 requests .*'equal to solo'", printed)) == 2
    assert printed.count("'states_used': 0") == 1


def test_tools(run, cases):
    printed = run(tools, cases, TIMED_CASES=1, MOST_TOKENS=120)
    assert re.match(r"Speed under the grammar: \d+%", printed)
    rows = table(printed)
    assert list(rows) == ["`required`", "`auto`"]
    assert rows["`required`"] == ["2", "0", "2 of 2", "2", "1"]


def test_translation(run, tmp_path):
    from benchmarks import translation  # the quick tests' environment has no sacrebleu

    files = {
        "a.md": "The **red** kettle is in [the rain](https://example.com/rain).",
        "a.html": "<p>The <b>green</b> tea is in the <code>pot</code> now.</p>",
        "a.po": 'msgid "The tea is in %(place)s at night."\nmsgstr ""',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    rows = table(run(translation, *(tmp_path / name for name in files)))
    assert {kind: row[0] for kind, row in rows.items()} == {
        "html": "1",
        "markdown": "1",
        "text": "1",
    }
