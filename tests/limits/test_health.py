"""Failures of the device, the kernels' cache and a batch's row, in a real process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.caching import UserProvidedCacheLocator

from tests import faulty
from tests.limits.conftest import served
from tests.serving import body, wait_until
from tokenmill.kernels import cpu

pytestmark = pytest.mark.slow


def test_a_dead_device_fails_the_probes(checkpoint):
    with served(checkpoint("mistral"), backend=faulty.NAME) as server:
        client = server.client
        assert client.post("/generate", json=body([faulty.BREAKS_THE_DEVICE])).status_code == 424
        wait_until(lambda: client.get("/live").status_code == 503)
        assert client.get("/health").status_code == 503
        assert client.post("/generate", json=body([5])).status_code == 503
        assert "the backend fails on every request" in server.server.log


def test_a_damaged_kernel_cache_heals(checkpoint, tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    # It starts from what other tests have compiled, if anything, so that only healing compiles.
    (cache := tmp_path / UserProvidedCacheLocator.get_suitable_cache_subpath(cpu.__file__)).mkdir()
    for compiled in Path(cpu.__file__).parent.glob("__pycache__/*.nb[ic]"):
        shutil.copy(compiled, cache)
    with served(checkpoint("mistral"), environment=variables) as server:
        expected = server.client.tokens("the rain")
    for index in cache.glob("executor*.nbi"):
        index.write_bytes(b"")
    for data in (*cache.glob("rows.norm-*.nbc"), *cache.glob("matmul*.nbc")):
        data.write_bytes(data.read_bytes()[:1000])
    for warnings in (3, 0):  # the executor, and the two operations
        with served(checkpoint("mistral"), environment=variables) as server:
            assert server.client.tokens("the rain") == expected
            log = server.server.log
            assert (log.count("Compiling again"), "Traceback" in log) == (warnings, False)


def test_half_a_surrogate_pair_fails_its_row_alone_and_again_on_resuming(checkpoint, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": "b \\ud83d"}\n{"text": "c"}\n')
    command = [sys.executable, "-m", "tokenmill", "batch", "in.jsonl", "out.jsonl"]
    command += ["--model-id", checkpoint("mistral"), "--parameters", '{"max_new_tokens": 2}']
    for kept in (2, 3):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        lines = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)
        errors = [json.loads(line).get("error") for line in lines]
        assert errors == [None, "the input has half a surrogate pair", None]
        (tmp_path / "out.jsonl").write_text("".join(lines[:kept]))
