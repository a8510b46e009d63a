import sys
from contextlib import contextmanager
from functools import partial

import pytest
import transformers

from tests.backends import neuron_standin
from tests.serving import serve


@contextmanager
def neuron_host(folder):
    """The stand-in as the SDK, with a device file; it works with any version of transformers."""
    (folder / "neuron0").touch()
    neuron_standin.device.compiled.clear()
    neuron_standin.device.may_compile.set()
    neuron_standin.device.fault, neuron_standin.device.cache = None, folder / "compiler"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers_neuronx", neuron_standin)
        patch.setattr("tokenmill.backends.neuron.sdk.DEVICES", folder)
        if not transformers.__version__.startswith("4."):
            patch.setattr("tokenmill.backends.neuron.sdk.TRANSFORMERS", "4.48.3")
        yield {"backend": "neuron", "neuron_cache_dir": folder / "graphs"}


@pytest.fixture
def start(checkpoint, tmp_path):
    """Starts a server on such a host."""
    with neuron_host(tmp_path) as options:
        yield partial(serve, model=checkpoint("mistral"), **options)
