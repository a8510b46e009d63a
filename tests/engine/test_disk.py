"""The prefix cache on disk, under the real engine. A second backend stands for a restart."""

import errno
import os
import random
import shutil
import stat
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from tests import adapters, gguf_files, tiny
from tests.engine import test_hybrids as hybrids
from tests.engine.test_hybrids import backend_of, cached, cramped, finish, random_request, run, step
from tokenmill.contracts import Failed, Finished, Request
from tokenmill.engine.job import Job
from tokenmill.engine.loop import Engine
from tokenmill.errors import StartupError, UnavailableError
from tokenmill.runtime.folder import Folder
from tokenmill.settings import Settings

PROMPT = [*range(100, 200)]
KINDS = ["qwen3", "qwen3_5", "gemma4_e"]  # cells alone, with states, and with windows


@pytest.fixture(autouse=True)
def _short_spans():
    with patch("tokenmill.runtime.disk.LONGEST_SPAN", 16):
        yield


@pytest.fixture
def start(checkpoint, tmp_path):
    def backend(variant="qwen3", **settings):
        folder = checkpoint(variant) if isinstance(variant, str) else variant
        return backend_of(folder, prefix_cache_dir=tmp_path / "kv", **settings)

    return backend


def files(tmp_path):
    return sorted(tmp_path.glob("kv/*/*.kv"))


def settle(backend):
    backend.disk._writer.submit(int).result()


def evict(backend):
    """Empty the prefix cache, and spoil the pools, where a restore might find its old bytes."""
    settle(backend)
    backend.cache.pool.give_back(backend.cache.take(backend.limits.cells))
    network = backend.network
    for tensor in (*network.caches(False), *network.caches(True)):
        tensor[:, :2000] = 77
    for tensor in network.states(backend.limits.draft_tokens):
        tensor[:100] = 77


def ask(backend, prompt=PROMPT, **fields):
    """The tokens that were skipped, and the result with every log-probability."""
    (events,) = run(backend, Request(prompt, 5, logprobs="raw", **fields))
    assert isinstance(events[-1], Finished)
    settle(backend)
    return cached(events), events[-1]


def ids_of(finished):
    return [token.id for token in finished.completions[0].tokens]


@contextmanager
def held_up(method):
    """The disk hangs in this method of `Folder`, until the block ends."""
    entered, freed, real = threading.Event(), threading.Event(), getattr(Folder, method)

    def slow(*arguments):
        entered.set()
        freed.wait()
        return real(*arguments)

    with patch.object(Folder, method, slow):
        try:
            yield entered
        finally:
            freed.set()


@patch.multiple("tokenmill.runtime.paged", STRIDE=8, PLENTY=hybrids.CELLS // 2, LEAST_TOKENS=4)
@patch.multiple("tokenmill.runtime.stored", LEAST_TOKENS=4, READ_AHEAD=3)
@pytest.mark.parametrize("variant", [*KINDS, "granite4", "phi3-longrope"])
def test_no_restored_prefix_changes_a_bit_and_nothing_stays_held(
    checkpoint, tmp_path, variant, caplog
):
    folder, seen, earlier = checkpoint(variant), Counter(), []
    plain = backend_of(folder, prefix_cache_tokens=0, speculate=0, max_batch_prefill_tokens=500)
    backend = cramped(folder, prefix_cache_dir=tmp_path / "kv", prefix_cache_tokens=40)
    real_read = Folder.read

    def read(self, name):
        contents = real_read(self, name)
        seen["restored"] += bool(contents) and "reader" in threading.current_thread().name
        return contents

    for seed in range(3):
        dice, jobs, engine = random.Random(seed), {}, Engine(backend)
        with hybrids.failing_now_and_then(backend, dice), patch.object(Folder, "read", read):
            for _ in range(14):
                request = random_request(dice, earlier)
                ((*_, expected),) = run(plain, request)
                earlier.append([*request.prompt, *ids_of(expected)])
                engine.add(job := Job(request, (events := []).append))
                jobs[job] = expected, events
                for _ in range(dice.choice([0, 1, 3, 40, 80])):
                    step(engine, seen)
                if dice.random() < 0.15:
                    job.cancel()
                    del jobs[job]
                if dice.random() < 0.3 and (stored := files(tmp_path)):
                    damage(stored[dice.getrandbits(16) % len(stored)], dice.choice(DAMAGES))
            finish(engine, seen)
        for expected, events in jobs.values():
            assert not [event.error for event in events if isinstance(event, Failed)]
            assert events[-1] == expected
        assert backend.cell_usage()[0] == 0
        if backend.bounded:
            hybrids.assert_nothing_is_held(backend)
        evict(backend)
    assert seen["restored"] > 10
    assert not [record for record in caplog.records if "runtime" in record.name]


@pytest.mark.parametrize("quantize", ["auto", "none"])
@pytest.mark.parametrize("variant", [*KINDS, "mistral-window"])
def test_a_chat_goes_on_after_a_restart_and_adds_only_its_new_tokens(
    start, tmp_path, variant, quantize
):
    first = start(variant, quantize=quantize)
    chat = [*PROMPT, *ids_of(ask(first)[1]), *range(200, 240)]
    first.flush()
    before = {path: (path.stat().st_ino, path.stat().st_size) for path in files(tmp_path)}
    skipped, restored = ask(start(variant, quantize=quantize), chat)
    assert skipped == len(PROMPT) + 4
    assert {path: (path.stat().st_ino, path.stat().st_size) for path in before} == before
    if variant == "qwen3":
        added = sum(path.stat().st_size for path in files(tmp_path) if path not in before)
        assert 45 <= added / first.limits.costs.cell < 50
    assert run(first, Request(chat, 5, logprobs="raw"))[0][-1] == restored  # from RAM


def test_prompts_that_part_anywhere_are_restored_to_the_token(start):
    backend, prompts = start(), [[*PROMPT[:n], *[n] * 40] for n in (70, 37, 48, 38, 3)]
    for prompt in prompts:
        ask(backend, prompt)
    for prompt in prompts:
        evict(backend)
        assert ask(backend, [*prompt[:-3], 4, 4])[0] == len(prompt) - 3


@pytest.mark.parametrize("variant", KINDS)
def test_jobs_that_arrive_together_compute_or_read_their_common_start_once(start, variant):
    backend = start(variant, max_batch_prefill_tokens=32)
    requests = [Request([*range(100, 300), *[ending] * 40], 2) for ending in range(5, 10)]
    assert sorted(map(cached, run(backend, *requests))) == [0, 200, 200, 200, 200]
    evict(backend)
    with patch.object(Folder, "read", autospec=True, side_effect=Folder.read) as read:
        backend.disk.save = lambda *_: True  # a writer reads too
        assert min(map(cached, run(backend, *requests))) == 239
    names = Counter(call.args[1] for call in read.call_args_list)
    assert names.total() < 1.5 * len(names)


def test_only_the_same_owner_adapter_and_vectors_find_a_prefix(start, checkpoint, tmp_path):
    adapters.save(checkpoint("qwen3"), adapter := tmp_path / "adapter")
    backend = start(lora_adapters={"x": adapter})
    vectors = np.ones((1, tiny.WIDTH), np.float32)
    cases = [{}, {"owner": "bob"}, {"variant": "x"}, {"embeddings": vectors}]
    cases.append({"embeddings": 2 * vectors})
    expected = [ask(backend, **case) for case in cases]
    assert [skipped for skipped, _ in expected] == [0] * 5
    again = start(lora_adapters={"x": adapter})
    for case, (_, result) in zip(cases, expected, strict=True):
        assert ask(again, **case) == (99 + ("embeddings" in case), result)
    adapters.save(checkpoint("qwen3"), adapter, seed=1)
    assert ask(start(lora_adapters={"x": adapter}), variant="x")[0] == 0


def test_another_model_at_the_same_path_finds_nothing(start, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    assert [ask(start(folder, **more))[0] for more in ({}, {"speculate": 0})] == [0, 99]
    assert [ask(start(folder, quantize=kind))[0] for kind in ("none", "int4")] == [0, 0]
    weights, earlier = folder / "model.safetensors", (folder / "model.safetensors").stat()
    with weights.open("r+b") as file:  # one bit of one weight, with the same size and time
        file.seek(-4, os.SEEK_END)
        file.write(bytes([weights.read_bytes()[-4] ^ 1]))
    os.utime(weights, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    assert ask(start(folder))[0] == 0
    tiny.edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert [ask(start(folder))[0] for _ in range(2)] == [0, 99]


def test_a_gguf_file_is_known_by_itself_and_not_by_its_folder(start, checkpoint, tmp_path):
    paths = [tmp_path / name for name in ("a.gguf", "b.gguf")]
    gguf_files.write(checkpoint("qwen3"), paths[0])
    assert ask(start(paths[0]))[0] == 0
    gguf_files.write(tiny.save("qwen3", tmp_path / "other", seed=1), paths[1])
    assert [ask(start(path))[0] for path in paths] == [99, 0]


def test_a_model_that_transformers_runs_is_restored_too(start):
    _, expected = ask(start(backend="transformers"))
    skipped, result = ask(start(backend="transformers"))
    assert (skipped, ids_of(result)) == (99, ids_of(expected))
    assert result.completions[0].score == pytest.approx(expected.completions[0].score, abs=1e-5)
    assert ask(start(quantize="none"))[0] == 0


DAMAGES = ["missing", "empty", "header", "cut", "longer", "count", "token", "bit", "noise", "moved"]


def damage(path, how):
    data = bytearray(path.read_bytes().ljust(16, b"\0"))
    if (place := {"count": 7, "token": 12, "bit": -1}.get(how)) is not None:
        data[place] ^= 0x40
    others = (each.read_bytes() for each in path.parent.glob("*.kv"))
    other = next((each for each in others if each != data), b"")
    changed = {"empty": b"", "header": data[:6], "cut": data[:-1], "longer": data + b"\0"}
    changed |= {"noise": random.Random(0).randbytes(len(data)), "moved": other}
    path.unlink() if how == "missing" else path.write_bytes(changed.get(how, data))


@pytest.mark.parametrize("variant", KINDS)
def test_damage_costs_one_recompute(start, tmp_path, variant, caplog):
    backend = start(variant)
    _, expected = ask(backend)
    for how in DAMAGES:
        for some in (slice(None), slice(1, None, 3)):
            for path in files(tmp_path)[some]:
                damage(path, how)
            evict(backend)
            skipped, result = ask(backend)
            assert result == expected
            assert skipped == 0 or some.start
            evict(backend)
            assert ask(backend) == (99, expected), how
    assert "ERROR" not in caplog.text


def test_the_least_recently_used_go_first_whatever_their_model_and_nothing_else_goes(
    start, tmp_path
):
    ask(start(quantize="int4"))
    old, folder = files(tmp_path), files(tmp_path)[0].parent
    size = sum(path.stat().st_size for path in old)
    foreign = [tmp_path / "kv" / old[0].name, folder / "notes.kv", folder / "a.tmp"]
    for path in (*foreign, folder / "writing.tmp"):
        path.write_bytes(bytes(size))
        os.utime(path, (0, 0))
    backend = start(prefix_cache_dir_gb=2.6 * size / 1e9)
    settle(backend)
    assert not (folder / "writing.tmp").exists()
    for first in (5, 6, 5, 7):
        ask(backend, [first, *PROMPT[1:]])
        assert sum(p.stat().st_size for p in {*files(tmp_path)} - {*foreign}) <= 2.6 * size
    assert [path.exists() for path in (*foreign, *old)] == [True] * 3 + [False] * len(old)
    evict(backend)
    backend.disk.save = lambda *_: True
    hits = [ask(backend, [first, *PROMPT[1:]])[0] for first in (5, 6, 7)]
    assert hits[0] == hits[2] == 99
    assert 0 < hits[1] < 64  # its end went first


def test_files_are_private_and_their_names_tell_nothing(start, tmp_path):
    ask(start(), owner="alice")
    (folder,) = (tmp_path / "kv").iterdir()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
    assert "alice" not in str([*folder.iterdir()])


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_costs_one_warning(start, tmp_path, caplog, number):
    _, expected = ask(backend := start())
    evict(backend)
    before = [*tmp_path.glob("kv/*/*")]
    with patch("pathlib.Path.replace", side_effect=OSError(number, os.strerror(number))):
        assert ask(backend) == (99, expected)
        assert ask(backend, PROMPT[::-1])[0] == 0
    assert caplog.text.count(os.strerror(number)) == 1
    assert {*tmp_path.glob("kv/*/*")} == {*before}
    with patch("pathlib.Path.unlink", side_effect=OSError(number, os.strerror(number))):
        backend.erase_prefixes("one who has no files")
        with pytest.raises(UnavailableError, match="not erased"):
            backend.erase_prefixes("")


def test_a_file_in_place_of_the_folder_does_no_harm(start, tmp_path, caplog):
    (tmp_path / "kv").mkdir()
    (file := tmp_path / "kv" / "tokenmill-prefixes").write_text("mine")
    backend = start()
    assert ask(backend)[0] == 0
    backend.erase_prefixes("")
    assert ("not being saved" in caplog.text, file.read_text()) == (True, "mine")


@pytest.mark.parametrize("variant", KINDS)
def test_others_go_on_beside_a_slow_read_and_cancelling_it_frees_all(start, variant):
    ask(backend := start(variant))
    evict(backend)
    engine, events = Engine(backend), []
    with held_up("read") as entered:
        engine.add(job := Job(Request(PROMPT, 5), lambda _: None))
        while not entered.is_set():
            engine.step()
        engine.add(other := Job(Request([5, 6], 3), events.append))
        while not other.over:
            engine.step()
        assert (isinstance(events[-1], Finished), job.generated) == (True, 0)
        job.cancel()
        engine.step()
        assert backend.cell_usage()[0] == 0
        with patch("tokenmill.runtime.disk.STALLED_SECONDS", 0):
            assert cached(*run(backend, Request(PROMPT, 1))) == 0


def test_a_full_queue_puts_writes_off_and_a_flush_finishes_them(start, tmp_path):
    backend = start()
    with patch("tokenmill.runtime.disk.QUEUED_BYTES", 40 * backend.limits.costs.cell):
        with held_up("write"):
            run(backend, Request(PROMPT, 5))
        settle(backend)
    assert len(files(tmp_path)) == 3
    run(backend, Request(PROMPT, 50))  # from RAM, which has what the disk lacks
    backend.flush()
    assert ask(start())[0] == 99


@pytest.mark.parametrize("eraser", ["itself", "another process"])
def test_an_erasure_covers_every_model_and_all_that_is_under_way(start, tmp_path, eraser):
    backend, other = start("qwen3_5"), start()
    ask(backend, owner="bob")
    kept = files(tmp_path)
    ask(other)
    engine, waiting = Engine(backend), Request(PROMPT[::-1], 5)
    with held_up("write") as entered:
        engine.add(Job(Request(PROMPT, 60), lambda _: None))
        while not entered.is_set():
            engine.step()
        (backend if eraser == "itself" else other).erase_prefixes("")
    engine.add(Job(replace(waiting), lambda _: None))
    finish(engine, Counter())
    settle(backend)
    assert files(tmp_path) == kept
    if eraser == "itself":
        assert [ask(backend, each)[0] for each in (PROMPT, PROMPT[::-1])] == [0, 0]
        assert ask(start("qwen3_5"))[0] == ask(backend, owner="bob")[0] == 99


def test_a_draft_model_writes_nothing(start, checkpoint):
    assert start(draft_model_id=str(checkpoint("qwen3"))).draft_model.disk is None


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("bart", {}), ("qwen3", {"prefix_cache_tokens": 0}), (next(iter(tiny.IN_TURN)), {})],
)
def test_it_is_refused_where_there_is_no_prefix_cache(start, tmp_path, variant, settings):
    with pytest.raises(StartupError, match="PREFIX_CACHE_DIR"):
        start(variant, **settings)
    assert not (tmp_path / "kv").exists()


def test_an_empty_path_is_no_folder_and_a_wrong_one_is_refused():
    assert Settings(prefix_cache_dir="").prefix_cache_dir is None
    for path, cause in [(__file__, "a file"), ("~nobody-at-all/kv", "home folder")]:
        with pytest.raises(ValueError, match=cause):
            Settings(prefix_cache_dir=path)
