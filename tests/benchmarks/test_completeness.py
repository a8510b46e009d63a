"""No benchmark goes untested.

A test here, or its file, is named for the modules that it runs, as `test_host_and_crowd` is.
`make test-cuda` rehearses those for a GPU.
"""

import re
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def test_each_benchmark_has_a_test_that_runs_it():
    folder = ROOT / "benchmarks"
    runnable = {path.stem for path in folder.glob("*.py") if "__main__" in path.read_text()}
    runnable |= {path.parent.name for path in folder.glob("*/__main__.py")}
    tested = set(re.findall(r"benchmarks\.(\w+).*--rehearse", (ROOT / "Makefile").read_text()))
    for path in HERE.glob("test_*.py"):
        for name in (path.stem, *re.findall(r"(?m)^def (test_\w+)", path.read_text())):
            tested.update(name.removeprefix("test_").split("_and_"))
    assert runnable
    assert runnable - tested == set()
