import sys
from contextlib import contextmanager

import pytest
import transformers

from tests.backends import neuron_standin


@contextmanager
def neuron_host(folder):
    """The stand-in as the SDK, with a device file; it works with any version of transformers."""
    (folder / "neuron0").touch()
    neuron_standin.device.compiled.clear()
    neuron_standin.device.may_compile.set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers_neuronx", neuron_standin)
        patch.setattr("tokenmill.backends.neuron_sdk.DEVICES", folder)
        if not transformers.__version__.startswith("4."):
            patch.setattr("tokenmill.backends.neuron_sdk.TRANSFORMERS", "4.48.3")
        yield {"backend": "neuron", "neuron_cache_dir": folder / "graphs"}
