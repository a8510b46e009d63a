"""The wheels for a GPU host cover what its own packages do not."""

import re
from importlib.metadata import requires
from pathlib import Path


def needs(package):
    lines = [line for line in requires(package) if "extra ==" not in line]
    return {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in lines}


def test_every_dependency_is_on_the_host_or_among_the_wheels():
    wheels = (Path(__file__).parents[2] / "benchmarks/gpu/wheels.txt").read_text().splitlines()
    host = {"torch", "transformers", "numba"}
    assert needs("tokenmill") <= {*wheels, *host}.union(*map(needs, host))
