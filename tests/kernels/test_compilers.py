"""Kernels that other processes compile: they only ever save time."""

import inspect
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import numba
import psutil
import pytest

from tests.serving import wait_until
from tokenmill import cli, launcher
from tokenmill.kernels import cpu
from tokenmill.kernels.cpu.caching import Native
from tokenmill.kernels.cpu.catalog import EVERYTHING
from tokenmill.kernels.cpu.executor import OPERATION

# A script without `if __name__ == "__main__"`, which says whether each kernel came from the cache.
SCRIPT = """
import sys
from tokenmill.kernels.cpu import compilers, rows
from tokenmill.kernels.cpu.catalog import EVERYTHING, function_of

with open(sys.argv[1], "a") as runs:
    runs.write("once")
compilers.ROOM = 1
few = [function_of(each) for each in (rows.gather, rows.concatenate, rows.quantize)]
{}
print(*(each.load().cache_hits for each in few))
"""


def start(folder, lines, **options):
    (script := folder / "script.py").write_text(SCRIPT.format(lines))
    variables = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache"), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, script, folder / "runs"]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, **options)


def test_the_catalog_has_every_operation_under_a_name_of_its_own():
    modules = [
        import_module(f"{cpu.__name__}.{x.name}") for x in pkgutil.iter_modules(cpu.__path__)
    ]
    operations = {
        function.__qualname__
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if [*inspect.signature(function).parameters][:2] == ["op", "frame"]
    }
    names = [each.name for each in EVERYTHING]
    assert {"attend", "recur"} <= operations <= set(names)
    natives = {x.name for module in modules for x in vars(module).values() if isinstance(x, Native)}
    assert natives <= set(names)
    assert len(names) == len(set(names))


def of_another_family(op, frame, task):
    pass


@pytest.mark.parametrize(("quantize", "files"), [("auto", 1), ("none", 0)])
def test_the_command_compiles_other_models_kernels(
    checkpoint, tmp_path, monkeypatch, quantize, files
):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    with monkeypatch.context() as patch:  # for this one alone
        patch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
        other = Native(of_another_family, OPERATION)
        assert other.is_missing
    monkeypatch.setattr("tokenmill.kernels.cpu.catalog.EVERYTHING", [other])
    flags = [f"--model-id={checkpoint('mistral')}", f"--quantize={quantize}", "--threads=1"]
    assert cli.run(["compile", *flags]) == 0
    assert len([*tmp_path.rglob("*.nbc")]) == files


@pytest.mark.slow
def test_another_process_fills_the_cache_and_runs_no_script_again(tmp_path):
    with start(tmp_path, "(other,) = compilers.compile_beside(few, 2)\nother.wait()") as process:
        assert process.stdout.read().split() == ["1", "1", "1"]
    assert (tmp_path / "runs").read_text() == "once"
    assert len([*tmp_path.rglob("*.nbi")]) == 3


@pytest.mark.slow
def test_what_a_killed_process_had_claimed_is_compiled_here(tmp_path):
    lines = """
(other,) = compilers.compile_beside(few, 2)
def is_free():
    with few[0]._claim(0) as free:
        return free
import os, time
while not os.listdir(few[0]._cache.cache_path) or is_free():
    time.sleep(0.01)
other.kill()
sys.executable = "/nowhere"
compilers.compile_all(few, 4)"""
    with start(tmp_path, lines) as process:
        assert process.stdout.read().split() == ["0", "0", "0"]


@pytest.mark.slow
def test_the_processes_end_with_their_parent(tmp_path):
    lines = "print(compilers.compile_beside(EVERYTHING, 2)[0].pid)\ninput()"
    with start(tmp_path, lines, stdin=subprocess.PIPE) as process:
        other = psutil.Process(int(process.stdout.readline()))
        process.kill()

    def has_ended():
        try:
            return other.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)
    assert not [*tmp_path.rglob("*.nbi")]
