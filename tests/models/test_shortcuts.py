"""What a start leaves unimported, and that transformers is none the worse for it."""

import json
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
