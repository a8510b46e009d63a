"""What a start leaves unimported, and that transformers is none the worse for it."""

import json
import os
import subprocess
import sys

import pytest
import transformers.models
from transformers.activations import ACT2FN

PROGRAM = """
import json, sys
import tokenmill.models.hub
before_download = [*sys.modules]
tokenmill.LLM(sys.argv[1], threads=1).generate("a", max_new_tokens=1)
when_ready = [*sys.modules]

import transformers.models
from transformers.utils import import_utils, type_validators
print(json.dumps([
    before_download,
    when_ready,
    import_utils.create_import_structure_from_path.__module__,
    [*type_validators.ACT2FN],
    sorted(transformers.models.__all__),
    transformers.activations.get_activation("relu").__class__.__name__,
]))
"""


@pytest.mark.slow
def test_a_start_imports_only_what_it_uses(checkpoint):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, checkpoint("mistral")])
    before_download, when_ready, *given = json.loads(output)
    assert not {"torch", "transformers"} & {*before_download}
    unused = {"transformers.activations", "torch._dynamo", "sympy", "gguf", "fastapi"}
    assert not unused & {*when_ready}
    assert given == [
        "transformers.utils.import_utils",
        [*ACT2FN],
        sorted(transformers.models.__all__),
        "ReLU",
    ]


@pytest.mark.slow
def test_transformers_names_are_kept_and_a_damaged_file_is_replaced(tmp_path):
    program = """
from tokenmill.models.shortcuts import import_transformers
import_transformers()
import transformers.models
print(transformers.utils.import_utils.create_import_structure_from_path.cache_info().misses > 99)
print(sorted(transformers.__all__), sorted(transformers.models.__all__))
"""

    def start():
        variables = os.environ | {"HF_ASSETS_CACHE": str(tmp_path)}
        command = [sys.executable, "-c", program]
        scanned, names = subprocess.check_output(command, env=variables, text=True).splitlines()
        assert names == f"{sorted(transformers.__all__)} {sorted(transformers.models.__all__)}"
        return scanned

    assert start() == "True"
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes().replace(b"LlamaConfig", b"AlamoConfig"))
    assert [start(), start()] == ["True", "False"]
