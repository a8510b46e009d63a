import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import accuracy, peers, trials, workloads
from tests.benchmarks import small
from tests.benchmarks.forks import forking_popen


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    small.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="module")
def variables(models):
    return {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "HF_HUB_OFFLINE": "1",
        "DEVICE": "cpu",
        "THREADS": "1",
        "MEMORY_EMBEDDER": small.EMBEDDER,
        "MEMORY_JUDGE": "none",
        "SSL_CERT_DIR": str(models),  # or each of the many clients would load all certificates
    }


@pytest.fixture(scope="module")
def popen(models, variables):
    with forking_popen(small.__name__, cwd=models, env=os.environ | variables) as forking:
        yield forking


@pytest.fixture
def run(models, variables, popen, monkeypatch, capsys):
    """What a benchmark's `main` prints, with these constants and one trial after the warm-up."""
    monkeypatch.chdir(models)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, workload in small.WORKLOADS.items():
        monkeypatch.setitem(workloads.WORKLOADS, name, workload)
    for module in (accuracy, peers):
        monkeypatch.setattr(module, "CACHE", models / small.GGUF_FILES)
    monkeypatch.setattr(trials, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(subprocess, "Popen", popen)

    def main(module, *arguments, **constants):
        if hasattr(module, "interleaved"):
            constants["interleaved"] = lambda contestants, _: trials.interleaved(contestants, 1)
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(sys, "argv", [module.__file__, *map(str, arguments)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    workloads.tokenizer_of.cache_clear()  # other tests mean the real models by these names
    yield main
    workloads.tokenizer_of.cache_clear()
